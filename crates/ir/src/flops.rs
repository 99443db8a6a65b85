//! The floating-point operations of contractions. Other arithmetic is bound by memory.

use crate::{Graph, Node, Op};

/// The floating-point operations of a node's contractions, without those in its regions.
pub fn flops(graph: &Graph, node: &Node) -> f64 {
    if let Some(definition) = node.op.definition() {
        return definition.flops(&graph.types(&node.operands));
    }
    // Each element of the result is a sum of this many products.
    let terms: f64 = match &node.op {
        Op::Dot { dims, .. } => {
            let lhs = graph.shape(node.operands[0]);
            dims.contract.iter().map(|&(dim, _)| lhs[dim] as f64).product()
        }
        Op::Conv { window, .. } => {
            let channels = graph.shape(node.operands[0])[window.len() + 2];
            window.iter().map(|dim| dim.size as f64).product::<f64>() * channels as f64
        }
        _ => return 0.0,
    };
    2.0 * terms * graph.ty(node.results[0]).elements() as f64
}

impl Graph {
    /// The [`flops`] of all nodes, with each region counted once.
    pub fn flops(&self) -> f64 {
        let mut total = 0.0;
        for node in self.nodes() {
            total += flops(self, node);
            total += node.regions.iter().map(|region| region.flops()).sum::<f64>();
        }
        total
    }
}
