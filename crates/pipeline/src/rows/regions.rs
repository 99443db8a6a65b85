//! Microbatches through loops, branches and recomputed regions.
//!
//! A region sees only its inputs, so it gets the microbatch's number as a last one.

use std::sync::Arc;

use meshloom_ir::{Builder, DType, Graph, Node, Op, Type};

use super::{Batch, Part, Piece, Splitter, refuse, values_of, with_parts};
use crate::Result;

/// A region, rewritten for one microbatch.
pub(super) struct Region {
    pub(super) graph: Graph,
    /// What each output is.
    pub(super) outputs: Vec<Part>,
}

impl Splitter<'_> {
    pub(super) fn control(&mut self, node: &Node, mut operands: Vec<Piece>) -> Result<Vec<Piece>> {
        let regions = match node.op {
            Op::While => self.loop_regions(node, &mut operands)?,
            Op::Case => self.branches(node, &operands)?,
            Op::Remat => vec![self.region(&node.regions[0], &operands)?],
            _ => Vec::new(),
        };
        // A barrier has no region, and gives what it takes.
        let parts = match regions.last() {
            Some(last) => last.outputs.clone(),
            None => operands.iter().map(|operand| operand.part).collect(),
        };
        let mut values = values_of(&operands);
        values.push(self.batch.index);
        let regions = regions.into_iter().map(|region| Arc::new(region.graph)).collect();
        Ok(with_parts(self.b.node(node.op.clone(), &values, regions), parts))
    }

    fn branches(&self, node: &Node, operands: &[Piece]) -> Result<Vec<Region>> {
        let (choice, arguments) = operands.split_first().expect("a case has an index");
        let mut branches = Vec::new();
        for branch in &node.regions {
            branches.push(self.region(branch, arguments)?);
        }
        let agree = branches.iter().all(|branch| branch.outputs == branches[0].outputs);
        if choice.part != Part::Whole || !agree {
            let why =
                "its choice depends on the batch, or its branches treat the batch differently";
            return Err(refuse(node, why));
        }
        Ok(branches)
    }

    /// The condition and the body. A loop's state must be the same part in every iteration, so a
    /// whole value that the body turns into rows or a partial sum starts as such.
    fn loop_regions(&mut self, node: &Node, state: &mut [Piece]) -> Result<Vec<Region>> {
        let mut body = self.region(&node.regions[1], state)?;
        // Each round settles one whole value for good, so this ends.
        while let Some(at) = (0..state.len()).find(|&at| state[at].part != body.outputs[at]) {
            let part = body.outputs[at];
            let value = match (state[at].part, part) {
                (Part::Whole, Part::Rows(rows)) => self.rows_of_whole(node.operands[at], rows),
                (Part::Whole, Part::PartialSum) => self.batch.once(self.b, state[at].value),
                _ => return Err(refuse(node, "the batch changes its place in the loop's state")),
            };
            state[at] = Piece { value, part };
            body = self.region(&node.regions[1], state)?;
        }
        let condition = self.region(&node.regions[0], state)?;
        if condition.outputs != [Part::Whole] {
            return Err(refuse(node, "its condition depends on the batch"));
        }
        // The microbatch's number is part of the state, so the body hands it on.
        let index = body.graph.inputs()[state.len()];
        body.graph = body.graph.with_outputs([body.graph.outputs(), &[index]].concat());
        Ok(vec![condition, body])
    }

    /// Rewrites a region that takes `arguments`.
    pub(super) fn region(&self, region: &Graph, arguments: &[Piece]) -> Result<Region> {
        let types = self.b.types(&values_of(arguments));
        let parts = arguments.iter().map(|argument| argument.part);
        split_region(region, types.into_iter().zip(parts), self.batch)
    }
}

/// Rewrites a region whose inputs have these types and are these parts.
pub(super) fn split_region(
    region: &Graph,
    inputs: impl Iterator<Item = (Type, Part)>,
    batch: Batch,
) -> Result<Region> {
    let mut b = Builder::new();
    let inputs: Vec<_> = inputs.map(|(ty, part)| Piece { value: b.input(ty), part }).collect();
    let batch = Batch { index: b.input(Type::scalar(DType::I32)), ..batch };
    let outputs = Splitter::run(region, &mut b, batch, &inputs)?;
    let parts = outputs.iter().map(|output| output.part).collect();
    Ok(Region { graph: b.finish(values_of(&outputs))?, outputs: parts })
}
