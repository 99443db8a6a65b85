//! Applies a function of scalars to each element of whole tensors.

use std::convert::Infallible;

use meshloom_ir::{Builder, Graph, Op, Value, Values};

/// Whether [`apply_to_tensors`] can take `region`.
pub(crate) fn is_elementwise(region: &Graph) -> bool {
    region.nodes().iter().all(|node| {
        let op = &node.op;
        let is_known = op.is_elementwise() || passes_through(op) || matches!(op, Op::Constant(_));
        is_known && node.results.iter().all(|&result| region.ty(result).rank() == 0)
    })
}

/// Whether `op` returns its operands as they are, if they and its results are scalars.
pub(crate) fn passes_through(op: &Op) -> bool {
    op.is_marker() || matches!(op, Op::Broadcast { .. } | Op::Reshape(_) | Op::Transpose(_))
}

/// Adds the ops of an elementwise `region`, on `arguments` of one shape in place of its scalars.
pub(crate) fn apply_to_tensors(b: &mut Builder, region: &Graph, arguments: &[Value]) -> Vec<Value> {
    let Ok(results) = b.inline_with(region, arguments, |b, node, operands| {
        if passes_through(&node.op) {
            return Ok::<_, Infallible>(Values::from(operands));
        }
        let mut results = b.copy(node, operands);
        if matches!(node.op, Op::Constant(_)) {
            results[0] = b.broadcast_like(results[0], arguments[0], &[]);
        }
        Ok(results)
    });
    results
}
