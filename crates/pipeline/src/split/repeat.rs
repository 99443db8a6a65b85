//! Finds the nodes that are cheaper to repeat than to pass between tasks.
//!
//! What passes between tasks is stored, and cannot be fused with its readers. So a causal mask, a
//! transpose or a weight's cast to bf16 is copied into every task that reads it.

use meshloom_ir::{Graph, Node, Op, Value, ValueTable};

/// For each node, whether it is repeated.
pub(super) fn repeated_nodes(graph: &Graph, from_scalars: &ValueTable<bool>) -> Vec<bool> {
    let mut per_microbatch = ValueTable::new(graph, false);
    let mut repeated = Vec::with_capacity(graph.nodes().len());
    for node in graph.nodes() {
        let is_repeated = node.results.first().is_some_and(|&result| from_scalars[result])
            || matches!(node.op, Op::Reshape(_) | Op::Broadcast { .. } | Op::Transpose(_))
            || is_copy_of_state(graph, node, from_scalars, &per_microbatch);
        // A repeated node belongs to no stage, and varies only if its operands do.
        let varies = if is_repeated {
            node.operands.iter().any(|&operand| per_microbatch[operand])
        } else {
            node.is_per_microbatch()
        };
        per_microbatch.set_all(&node.results, varies);
        repeated.push(is_repeated);
    }
    repeated
}

/// Whether a node is an elementwise function of one tensor that is the same for all microbatches, as
/// a weight's cast or a scaled gradient is. Its result is not worth keeping beside that tensor.
fn is_copy_of_state(
    graph: &Graph,
    node: &Node,
    from_scalars: &ValueTable<bool>,
    per_microbatch: &ValueTable<bool>,
) -> bool {
    if !node.op.is_elementwise() || graph.ty(node.results[0]).rank() == 0 {
        return false;
    }
    let is_broadcast =
        |x: Value| graph.producer(x).is_some_and(|node| matches!(node.op, Op::Broadcast { .. }));
    let tensors = || node.operands.iter().copied().filter(|&operand| !from_scalars[operand]);
    tensors().all(|tensor| !per_microbatch[tensor])
        && tensors().filter(|&tensor| !is_broadcast(tensor)).count() <= 1
}
