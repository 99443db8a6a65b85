//! Loops, conditionals, barriers and manual regions. Their predicates are scalars, and so replicated.

use std::sync::Arc;

use meshloom_ir::{Node, Op, Values};
use meshloom_sharding::Sharding;

use super::Emitter;
use crate::Result;
use crate::search::NodeId;

impl Emitter<'_> {
    pub(super) fn control(&mut self, index: usize, node: &Node, ids: &[NodeId]) -> Result<()> {
        let layouts: Vec<_> = ids.iter().map(|&id| self.solution.passed_through(id)).collect();
        let taken = &layouts[..node.operands.len()];
        let given = &layouts[layouts.len() - node.results.len()..];
        // A layer starts at the barrier itself, and not at the reshards before it.
        self.b.origin.starts_layer = false;
        let mut operands = Values::new();
        for (&operand, sharding) in node.operands.iter().zip(taken) {
            operands.push(self.shard_of(operand, sharding, Some(node))?);
        }
        self.b.origin.starts_layer = node.origin.starts_layer;
        let region = |at: usize, inputs: &[Sharding], outputs: &[Sharding]| {
            let scope = &self.scope.regions[&index][at];
            Emitter::new(&node.regions[at], scope, self.solution, self.request)
                .run(inputs, outputs)
                .map(Arc::new)
        };
        let regions = match node.op {
            Op::While => {
                vec![region(0, taken, &[Sharding::replicated(0)])?, region(1, taken, given)?]
            }
            Op::Case => (0..node.regions.len())
                .map(|at| region(at, &taken[1..], given))
                .collect::<Result<_>>()?,
            _ => Vec::new(),
        };
        let locals = match node.op {
            Op::Manual { .. } => self.b.inline(&node.regions[0], &operands).into(),
            _ => self.b.try_node(node.op.clone(), &operands, regions)?,
        };
        for ((&result, sharding), local) in node.results.iter().zip(given).zip(locals) {
            self.define(result, sharding.clone(), local);
        }
        Ok(())
    }
}
