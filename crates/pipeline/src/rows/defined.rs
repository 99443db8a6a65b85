//! Microbatches through an op whose definition has no factor rule to follow.
//!
//! Its decomposition is split instead. If it has a gradient of its own, that is split too, and the
//! two become a new op, so that differentiation still finds the gradient.

use std::sync::Arc;

use meshloom_ir::{
    Builder, CustomOp, DType, Extension, Graph, Node, Op, Type, Value, WithGradient,
};

use super::regions::Region;
use super::{
    Batch, MIXES_ROWS, NEEDS_STATISTIC, Part, Piece, Splitter, refuse, values_of, with_parts,
};
use crate::Result;

impl Splitter<'_> {
    pub(super) fn through_definition(
        &mut self,
        node: &Node,
        op: &dyn CustomOp,
        operands: &[Piece],
    ) -> Result<Vec<Piece>> {
        let types = self.graph.types(&node.operands);
        let Some(both) = WithGradient::of(op, &types)? else {
            let body = as_part_of(node, &op.decompose(&types)?)?;
            return Splitter::run(&body, self.b, self.batch, operands)
                .map_err(|error| blame(node, error));
        };
        let split = || {
            let forward = self.region(&as_part_of(node, both.forward())?, operands)?;
            let backward = self.backward(node, both.backward(), &forward, operands)?;
            Ok((forward, backward))
        };
        let (forward, backward) = split().map_err(|error| blame(node, error))?;
        let op = WithGradient::new(op.name(), forward.graph, backward)?;
        let mut values = values_of(operands);
        values.push(self.batch.index);
        let results = self.b.node(Op::Custom(Extension(Arc::new(op))), &values, Vec::new());
        Ok(with_parts(results, forward.outputs))
    }

    /// The backward pass for one microbatch, given its `forward` pass.
    fn backward(
        &self,
        node: &Node,
        whole: &Graph,
        forward: &Region,
        operands: &[Piece],
    ) -> Result<Graph> {
        let mut b = Builder::at(node.origin.clone());
        let results = forward.graph.types(forward.graph.outputs());
        let mut inputs = Vec::new();
        for (ty, &part) in results.iter().zip(&forward.outputs) {
            inputs.push(Piece { value: b.input(ty.clone()), part });
        }
        for (ty, &part) in results.iter().zip(&forward.outputs) {
            inputs.push(Piece { value: b.input(ty.clone()), part: part.of_cotangent() });
        }
        for operand in operands {
            inputs.push(Piece { value: b.input(self.b.ty(operand.value).clone()), ..*operand });
        }
        let batch = Batch { index: b.input(Type::scalar(DType::I32)), ..self.batch };

        let found = Splitter::run(&as_part_of(node, whole)?, &mut b, batch, &inputs)?;
        let mut cotangents = Vec::new();
        for (found, operand) in found.into_iter().zip(operands) {
            cotangents.push(convert(&mut b, batch, node, found, operand.part.of_cotangent())?);
        }
        // The microbatch's number is an operand too.
        cotangents.push(b.full_like(batch.index, 0));
        Ok(b.finish(cotangents)?)
    }
}

impl Part {
    /// What a microbatch has of a value's cotangent. Each contributes to the gradient of a value
    /// that all share, and each term of a sum gets the sum's whole cotangent.
    fn of_cotangent(self) -> Self {
        match self {
            Self::Whole => Self::PartialSum,
            Self::PartialSum => Self::Whole,
            Self::Rows(rows) => Self::Rows(rows),
        }
    }
}

/// Makes a cotangent the part that its operand needs.
fn convert(
    b: &mut Builder,
    batch: Batch,
    node: &Node,
    found: Piece,
    wanted: Part,
) -> Result<Value> {
    let value = match (found.part, wanted) {
        (given, wanted) if given == wanted => found.value,
        (Part::Whole, Part::PartialSum) => batch.once(b, found.value),
        (Part::Whole, Part::Rows(rows)) => batch.take(b, found.value, rows),
        (Part::Rows(_), _) => return Err(refuse(node, MIXES_ROWS)),
        _ => return Err(refuse(node, NEEDS_STATISTIC)),
    };
    // The rows past the batch's end are copies, which must pass no gradient on.
    Ok(if let Part::Rows(rows) = wanted { batch.mask(b, value, rows, 0.into()) } else { value })
}

/// A copy of `graph` whose ops have the line and the stage of `node`.
fn as_part_of(node: &Node, graph: &Graph) -> Result<Graph> {
    Ok(Graph::build(&graph.types(graph.inputs()), |b, inputs| {
        b.origin = node.origin.clone();
        b.inline_here(graph, inputs).into_vec()
    })?)
}

/// Names the op that the user wrote in a refusal of one of its parts.
fn blame(node: &Node, error: crate::Error) -> crate::Error {
    match error {
        crate::Error::Microbatch { why, .. } => refuse(node, why),
        other => other,
    }
}
