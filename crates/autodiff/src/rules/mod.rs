//! Each op's derivative: from the cotangents of its results to those of its operands.

mod contraction;
mod control;
mod defined;
mod elementwise;
mod indexing;
mod movement;
mod reduction;

use meshloom_ir::{Builder, Node, Op, Value, Values};

use crate::tape::Cotangents;
use crate::{Error, Result};

/// One node, as the backward sweep meets it. At least one of its results has a cotangent.
pub(crate) struct Visit<'a> {
    pub(crate) node: &'a Node,
    /// The operands and results, in the graph that is being built.
    pub(crate) x: Values,
    pub(crate) y: Values,
    pub(crate) cotangents: Cotangents,
    /// Which operands need a cotangent.
    pub(crate) wanted: Vec<bool>,
}

impl Visit<'_> {
    pub(crate) fn cotangent_or_zero(&self, b: &mut Builder, result: usize) -> Value {
        self.cotangents[result].unwrap_or_else(|| b.full_like(self.y[result], 0))
    }

    /// The cotangent of the first result.
    fn dy(&self, b: &mut Builder) -> Value {
        self.cotangent_or_zero(b, 0)
    }

    /// Runs `rule` for the place of each wanted operand.
    fn each(&self, mut rule: impl FnMut(usize) -> Value) -> Cotangents {
        self.wanted.iter().enumerate().map(|(i, wanted)| wanted.then(|| rule(i))).collect()
    }

    fn no_derivative<T>(&self, op: impl Into<String>) -> Result<T> {
        Err(Error::NoDerivative { place: self.node.origin.source.clone(), op: op.into() })
    }
}

pub(crate) fn pull_back(b: &mut Builder, visit: &Visit) -> Result<Cotangents> {
    let op = &visit.node.op;
    let of_first = match op {
        Op::Constant(_) | Op::Iota { .. } | Op::AxisIndex(_) | Op::Compare(_) => None,
        Op::StopGradient => None,
        Op::Unary(op) => elementwise::unary(b, *op, visit),
        Op::Binary(op) => return Ok(elementwise::binary(b, *op, visit)),
        Op::Select => return Ok(elementwise::select(b, visit)),
        // The sweep converts a cotangent when it is used.
        Op::Convert(_) | Op::Boundary => visit.cotangents[0],
        Op::Barrier => return Ok(visit.cotangents.clone()),
        Op::Constrain(_) | Op::Reverse(_) => visit.cotangents[0].map(|dy| b.op(op.clone(), &[dy])),

        Op::Broadcast { dims, .. } => Some(movement::broadcast(b, dims, visit)),
        Op::Reshape(_) => Some(movement::reshape(b, visit)),
        Op::Transpose(order) => visit.cotangents[0].map(|dy| movement::untranspose(b, dy, order)),
        Op::Slice { start, strides, .. } => Some(movement::slice(b, start, strides, visit)),
        Op::Pad(padding) => return Ok(movement::pad(b, padding, visit)),
        Op::Concat(dim) => return Ok(movement::concat(b, *dim, visit)),

        Op::DynamicSlice(_) => Some(indexing::dynamic_slice(b, visit)),
        Op::DynamicUpdate => return Ok(indexing::dynamic_update(b, visit)),
        Op::Gather(dims) => Some(indexing::gather(b, dims, visit)),
        Op::Scatter { dims, combine } => return indexing::scatter(b, dims, *combine, visit),
        Op::Sort(dim) => return Ok(indexing::sort(b, *dim, visit)?),
        Op::TopK(_) => Some(indexing::top_k(b, visit)),

        Op::Dot { dims, .. } => return Ok(contraction::dot(b, dims, visit)),
        Op::Conv { window, .. } => return Ok(contraction::conv(b, window, visit)),
        Op::Reduce { dims, reducer } => Some(reduction::reduce(b, dims, *reducer, visit)?),
        Op::ReduceWindow { window, reducer } => {
            Some(reduction::window(b, window, *reducer, visit)?)
        }

        Op::Case => return control::case(b, visit),
        Op::Remat => return control::remat(b, visit),
        Op::Manual { .. } => return control::manual(b, visit),
        Op::Collective { axes, kind } => return control::collective(b, axes, kind, visit),
        Op::Composite(op) => return defined::pull_back(b, &*op.definition(), visit),
        Op::Custom(op) => return defined::pull_back(b, &*op.0, visit),
        Op::While => return visit.no_derivative("a loop that does not count up between constants"),
        Op::Bitcast(_) | Op::SelectAndScatter { .. } | Op::Accumulate => {
            return visit.no_derivative(op.name());
        }
        Op::Gradient { .. } | Op::Batched { .. } => {
            unreachable!("{} is replaced before the graph around it is differentiated", op.name())
        }
    };
    Ok(vec![of_first])
}
