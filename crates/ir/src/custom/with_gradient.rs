//! A function with a gradient of its own, as two graphs.

use xxhash_rust::xxh3::xxh3_128;

use super::{Call, Cotangents, CustomOp};
use crate::{Builder, Error, Graph, Node, Op, Result, Type};

/// An op whose forward and backward passes are given graphs, and so fit one set of types.
///
/// It has no factor rule. Once it has been differentiated, its graphs are divided op by op.
#[derive(Clone, Debug)]
pub struct WithGradient {
    name: String,
    forward: Graph,
    backward: Graph,
    key: Option<String>,
}

impl WithGradient {
    /// `backward` takes the results of `forward`, a cotangent for each, and the operands. It gives
    /// a cotangent for each operand.
    pub fn new(name: impl Into<String>, forward: Graph, backward: Graph) -> Result<Self> {
        let operands = forward.types(forward.inputs());
        let results = forward.types(forward.outputs());
        let takes = [&results[..], &results, &operands].concat();
        if backward.types(backward.inputs()) != takes {
            return Err(Error::Type(format!("the backward pass must take {takes:?}")));
        }
        let gives = backward.types(backward.outputs());
        if !gives.iter().map(|ty| &ty.shape).eq(operands.iter().map(|ty| &ty.shape)) {
            return Err(Error::Type(format!("the gradients are {gives:?}, not {operands:?}")));
        }
        let key = fingerprint(&[&forward, &backward]);
        Ok(Self { name: name.into(), forward, backward, key })
    }

    /// What `op` does with operands of these types, if it has a gradient of its own for them.
    pub fn of(op: &dyn CustomOp, operands: &[Type]) -> Result<Option<Self>> {
        let mut b = Builder::new();
        let types = op.result_types(operands)?;
        let results = b.inputs(types.clone());
        let cotangents: Cotangents = b.inputs(types).into_iter().map(Some).collect();
        let inputs = b.inputs(operands.to_vec());
        let wanted: Vec<_> = operands.iter().map(|ty| ty.dtype.is_float()).collect();
        let call = Call::new(&inputs, &results, &cotangents, &wanted);
        let Some(found) = op.gradient(&mut b, &call)? else { return Ok(None) };
        let mut outputs = Vec::new();
        for (cotangent, input) in found.into_iter().zip(inputs) {
            outputs.push(cotangent.unwrap_or_else(|| b.full_like(input, 0)));
        }
        Self::new(op.name(), op.decompose(operands)?, b.finish(outputs)?).map(Some)
    }

    /// From the operands to the results.
    pub fn forward(&self) -> &Graph {
        &self.forward
    }

    /// From the results, their cotangents and the operands, to the operands' cotangents.
    pub fn backward(&self) -> &Graph {
        &self.backward
    }

    /// A key for `op` that follows from what it computes, forwards and backwards, on these types.
    pub fn derived_key(op: &dyn CustomOp, operands: &[Type]) -> Result<Option<String>> {
        Ok(match Self::of(op, operands)? {
            Some(both) => both.key,
            None => fingerprint(&[&op.decompose(operands)?]),
        })
    }
}

impl CustomOp for WithGradient {
    fn name(&self) -> &str {
        &self.name
    }

    fn decompose(&self, operands: &[Type]) -> Result<Graph> {
        self.result_types(operands).map(|_| self.forward.clone())
    }

    fn result_types(&self, operands: &[Type]) -> Result<Vec<Type>> {
        let takes = self.forward.types(self.forward.inputs());
        if operands != takes {
            return Err(Error::Type(format!("it takes {takes:?}")));
        }
        Ok(self.forward.types(self.forward.outputs()))
    }

    fn gradient(&self, b: &mut Builder, call: &Call<'_>) -> Result<Option<Cotangents>> {
        let cotangents: Vec<_> = (0..call.results.len()).map(|i| call.cotangent(b, i)).collect();
        let arguments = [call.results, &cotangents, call.operands].concat();
        Ok(Some(b.inline_here(&self.backward, &arguments).into_iter().map(Some).collect()))
    }

    fn key(&self) -> Option<String> {
        self.key.clone()
    }
}

/// A hash of the graphs' text. There is none if the text leaves out what some op in them does.
fn fingerprint(graphs: &[&Graph]) -> Option<String> {
    let lacks_key = |node: &Node| matches!(&node.op, Op::Custom(op) if op.0.key().is_none());
    if graphs.iter().any(|graph| graph.any(&lacks_key)) {
        return None;
    }
    let text: String = graphs.iter().map(ToString::to_string).collect();
    Some(format!("{:032x}", xxh3_128(text.as_bytes())))
}
