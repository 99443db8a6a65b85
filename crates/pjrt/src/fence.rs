//! Keeps XLA's scheduler from undoing what recomputation saves.
//!
//! Nothing waits for a weight's gradient until the update. So the scheduler is free to put all of
//! them off, and to hold every layer's recomputed activations until then.
//!
//! Each recomputed layer's backward pass starts at a barrier, which differentiation has marked. If
//! what one layer leaves behind also passes the barrier of a later one, it must be finished by then.

use std::collections::VecDeque;

use meshloom_ir::{Builder, Graph, Op, Phase, Result, Scalars, Value, ValueMap};

/// How many layers later a gradient must be finished. Its reduction overlaps with those.
const LAG: usize = 1;

/// Passes what a layer's backward pass leaves behind through the barrier of a later layer.
pub(crate) fn fenced(graph: &Graph) -> Result<Graph> {
    let last_uses = graph.last_uses();
    // Masks and the like follow from no tensor, and would only be stored by passing a barrier.
    let from_scalars = graph.made_from_scalars(Scalars::Inputs, |_| true);

    let mut b = Builder::new();
    let mut map = ValueMap::new(graph);
    map.bind(graph.inputs(), &b.inputs(graph.types(graph.inputs())));
    // What the latest layers' backward passes have made. The current layer is the last.
    let mut layers = VecDeque::from(vec![Vec::new(); LAG + 1]);
    for (at, node) in graph.nodes().iter().enumerate() {
        let mut due: Vec<Value> = Vec::new();
        if node.op == Op::Barrier && node.origin.starts_layer {
            layers.push_back(Vec::new());
            due = layers.pop_front().unwrap_or_default();
            due.retain(|&value| last_uses[value] > at);
        }
        b.origin = node.origin.clone();
        let results = b.copy(node, &map.all(&[&node.operands[..], &due].concat()));
        map.bind(&[&node.results[..], &due].concat(), &results);
        if node.origin.phase == Phase::Backward {
            layers[LAG].extend(node.results.iter().filter(|&&result| !from_scalars[result]));
        }
    }
    b.finish(map.all(graph.outputs()))
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    /// The barrier that starts no layer, and the constant, take no part.
    #[test]
    fn a_gradient_is_finished_before_the_layer_after_next() {
        let backward_pass = r#"(%x0: f32[4], %x1: f32[4], %x2: f32[4], %dy: f32[4]) {
            %a2, %d3 = Barrier %x2, %dy  @ phase=backward starts_layer
            %h2 = Unary(Tanh) %a2        @ phase=recompute
            %dw2 = Binary(Mul) %a2, %d3  @ phase=backward
            %d2 = Binary(Mul) %h2, %d3   @ phase=backward
            %one = Constant("f32[] 1.0") @ phase=backward
            %a1, %e2 = Barrier %x1, %d2  @ phase=backward starts_layer
            %dw1 = Binary(Mul) %a1, %e2  @ phase=backward
            %d1 = Barrier %e2            @ phase=backward
            %a0, %e1 = Barrier %x0, %d1  @ phase=backward starts_layer
            %dw0 = Binary(Mul) %a0, %e1  @ phase=backward
            return %dw0, %dw1, %dw2, %one
        }"#;
        expect![[r#"
            (%0: f32[4], %1: f32[4], %2: f32[4], %3: f32[4]) {
              %4, %5 = Barrier %2, %3 : f32[4], f32[4] @ phase=backward starts_layer
              %6 = Unary(Tanh) %4 : f32[4] @ phase=recompute
              %7 = Binary(Mul) %4, %5 : f32[4] @ phase=backward
              %8 = Binary(Mul) %6, %5 : f32[4] @ phase=backward
              %9 = Constant("f32[] 1.0") : f32[] @ phase=backward
              %10, %11 = Barrier %1, %8 : f32[4], f32[4] @ phase=backward starts_layer
              %12 = Binary(Mul) %10, %11 : f32[4] @ phase=backward
              %13 = Barrier %11 : f32[4] @ phase=backward
              %14, %15, %16 = Barrier %0, %13, %7 : f32[4], f32[4], f32[4] @ phase=backward starts_layer
              %17 = Binary(Mul) %14, %15 : f32[4] @ phase=backward
              return %17, %12, %16, %9
            }
        "#]]
            .assert_eq(&super::fenced(&backward_pass.parse().unwrap()).unwrap().to_string());
    }
}
