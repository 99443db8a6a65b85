//! Keeps XLA's scheduler from undoing what recomputation saves.
//!
//! Nothing waits for a weight's gradient until the update. So the scheduler is free to put all of
//! them off, and to hold every layer's recomputed activations until then.

use std::collections::VecDeque;

use meshloom_ir::{Builder, Graph, Node, Op, Phase, Result, Value, ValueMap};

/// How many layers later a gradient must be finished. Its reduction overlaps with those.
const LAG: usize = 1;

/// Passes what a layer's backward pass leaves behind through the barrier of a later layer's
/// recomputation.
pub(crate) fn fenced(graph: &Graph) -> Result<Graph> {
    let mut last_read = vec![0; graph.value_count()];
    let mut starts_recomputation = vec![false; graph.nodes().len()];
    for (at, node) in graph.nodes().iter().enumerate() {
        for &operand in &node.operands {
            last_read[operand.index()] = at;
            if let Some(id) = graph.producer_id(operand) {
                let source = &graph.nodes()[id.index()];
                starts_recomputation[id.index()] |= source.op == Op::Barrier
                    && (source.origin.phase, node.origin.phase)
                        == (Phase::Backward, Phase::Recompute);
            }
        }
    }
    graph.outputs().iter().for_each(|output| last_read[output.index()] = usize::MAX);

    let (mut b, mut map) = (Builder::new(), ValueMap::new(graph));
    map.bind(graph.inputs(), &b.inputs(graph.types(graph.inputs())));
    // Masks and the like follow from no tensor, and would only be stored by passing a barrier.
    let mut derived = vec![false; graph.value_count()];
    graph.inputs().iter().for_each(|&input| derived[input.index()] = graph.ty(input).rank() > 0);
    let mut layers = VecDeque::from(vec![Vec::new(); LAG + 1]);
    for (at, node) in graph.nodes().iter().enumerate() {
        b.origin = node.origin.clone();
        let mut passing: Vec<Value> = Vec::new();
        if starts_recomputation[at] {
            passing = layers.pop_front().unwrap_or_default();
            passing.retain(|value| last_read[value.index()] > at);
            layers.push_back(Vec::new());
        }
        let Node { operands, results, .. } = node;
        let made = b.copy(node, &map.all(&[&operands[..], &passing].concat()));
        map.bind(&[&results[..], &passing].concat(), &made);
        if operands.iter().any(|operand| derived[operand.index()]) {
            results.iter().for_each(|result| derived[result.index()] = true);
            layers[LAG].extend(results.iter().filter(|_| node.origin.phase == Phase::Backward));
        }
    }
    b.finish(map.all(graph.outputs()))
}

#[cfg(test)]
mod tests {
    use meshloom_ir::{DType, Type};

    use super::*;

    #[test]
    fn a_gradient_is_finished_before_the_layer_after_next() {
        let mut b = Builder::new();
        let (mut dy, mut gradients) = (b.input(Type::new(DType::F32, [4, 4])), Vec::new());
        for x in b.inputs(vec![Type::new(DType::F32, [4, 4]); 4]) {
            b.origin.phase = Phase::Backward;
            let ready = b.node(Op::Barrier, &[x, dy], Vec::new());
            b.origin.phase = Phase::Recompute;
            let activation = b.mul(ready[0], ready[0]);
            b.origin.phase = Phase::Backward;
            gradients.push(b.dot(activation, ready[1], &[], &[(0, 0)]));
            dy = b.mul(activation, ready[1]);
        }
        let graph = fenced(&b.finish(gradients).unwrap()).unwrap();
        let barriers = graph.nodes().iter().filter(|node| node.op == Op::Barrier);
        let passed: Vec<_> = barriers.flat_map(|node| node.results[2..].to_vec()).collect();
        assert_eq!(passed, graph.outputs()[..2]);
    }
}
