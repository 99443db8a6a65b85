//! Which inputs of a graph a gradient reaches.
//!
//! This is a backward sweep like the one of differentiation, with a flag in place of each cotangent.

use meshloom_ir::{Graph, Node, Op};

/// For each input, whether a gradient flows to it from one of the `seeded` outputs. Flags that are
/// left off the end of `seeded` count as false.
pub fn reached_inputs(graph: &Graph, seeded: &[bool]) -> Vec<bool> {
    let mut reached = vec![false; graph.value_count()];
    for (output, &is_seeded) in graph.outputs().iter().zip(seeded) {
        reached[output.index()] |= is_seeded;
    }
    for node in graph.nodes().iter().rev() {
        let results: Vec<_> = node.results.iter().map(|result| reached[result.index()]).collect();
        if !results.contains(&true) {
            continue;
        }
        for (&operand, is_reached) in node.operands.iter().zip(reached_operands(node, results)) {
            reached[operand.index()] |= is_reached && graph.ty(operand).dtype.is_float();
        }
    }
    graph.inputs().iter().map(|input| reached[input.index()]).collect()
}

fn reached_operands(node: &Node, results: Vec<bool>) -> Vec<bool> {
    match node.op {
        Op::StopGradient => vec![false],
        Op::Remat | Op::Manual { .. } | Op::Batched { wrt: 0, .. } => {
            reached_inputs(&node.regions[0], &results)
        }
        Op::Case => {
            // The first operand only chooses the branch.
            let mut operands = vec![false; node.operands.len()];
            for branch in &node.regions {
                include(&mut operands[1..], &reached_inputs(branch, &results));
            }
            operands
        }
        Op::While => {
            // Each round goes back one more iteration, until nothing new is reached.
            let mut state = results;
            loop {
                let earlier = reached_inputs(&node.regions[1], &state);
                if !include(&mut state, &earlier) {
                    return state;
                }
            }
        }
        _ => vec![true; node.operands.len()],
    }
}

/// Sets the flags that `more` has, and says whether any was new.
fn include(flags: &mut [bool], more: &[bool]) -> bool {
    let mut grew = false;
    for (flag, &is_set) in flags.iter_mut().zip(more) {
        grew |= is_set && !*flag;
        *flag |= is_set;
    }
    grew
}
