//! Gives a task to each op that runs for every microbatch, and makes the zero-bubble split.
//!
//! An op's stage and phase say where it belongs: to that stage's forward task, or to its backward task.
//!
//! # The zero-bubble split
//!
//! The backward pass of a layer `y = x @ w` is two products:
//!
//! ```text
//! dx = dy @ transpose(w)      the input gradient: the layer or stage before waits for it
//! dw = transpose(x) @ dy      the weight gradient: nothing waits for it until the update
//! ```
//!
//! A zero-bubble schedule (Qi et al., "Zero bubble pipeline parallelism", 2024) runs a stage's input
//! gradients first and sends `dx` on at once. It *defers* the weight gradients to a time when the rank
//! would otherwise wait. The paper calls the halves B and W. Here they are [`Kind::InputGradient`] and
//! [`Kind::WeightGradient`], or I and W, and B is the whole.
//!
//! Differentiation does not label the halves, so they are found by one walk from the last op to the
//! first. The sum of a gradient over the microbatches is deferred. So is any backward op whose results
//! only deferred ops of its own stage read. The walk stops at the first contraction on each path.
//! With `h = tanh(x @ w1)` and `y = h @ w2`:
//!
//! ```text
//! dh  = dy @ transpose(w2)    I   dz reads it
//! dw2 = transpose(h) @ dy     W   only its sum reads it
//! dz  = dh * (1 - h * h)      I   a contraction reads it
//! dx  = dz @ transpose(w1)    I   another stage reads it
//! dw1 = transpose(x) @ dz     W   only its sum reads it
//! sum2 += dw2,  sum1 += dw1   W
//! ```
//!
//! The stop matters in the first stage, which has no `dx`. Nobody waits for any of its backward pass,
//! so all of it would end in W. But the schedules count on halves that take about equally long.
//!
//! What W reads (`h`, `dy`, `x` and `dz` above) stays in memory until W runs. Recomputed ops are in I.

use meshloom_ir::{Graph, Op, Phase, ValueTable, flops};

use super::assign::{TaskKey, When};
use crate::{Kind, Timetable};

/// For each node, its task if it has a stage and is not `repeated`.
pub(super) fn assign(
    graph: &Graph,
    repeated: &[bool],
    timetable: &Timetable,
) -> Vec<Option<TaskKey>> {
    let mut actions = timetable.actions().iter().flatten();
    let splits_backward = actions.any(|action| action.kind == Kind::WeightGradient);
    let deferred = splits_backward.then(|| deferred_nodes(graph));

    let mut tasks = vec![None; graph.nodes().len()];
    for (at, node) in graph.nodes().iter().enumerate() {
        let Some(stage) = node.origin.stage.map(usize::from) else { continue };
        if repeated[at] {
            continue;
        }
        let kind = match &deferred {
            _ if !node.origin.is_backward() => Kind::Forward,
            None => Kind::Backward,
            Some(deferred) if deferred[at] => Kind::WeightGradient,
            Some(_) => Kind::InputGradient,
        };
        let when = When::EachMicrobatch { stage, kind };
        tasks[at] = Some(TaskKey { when, rank: timetable.rank_of(stage) });
    }
    tasks
}

/// What the readers of a value, as far as the walk has met them, allow its producer.
#[derive(Clone, Copy)]
enum Consumers {
    /// No op of any stage reads it.
    None,
    /// All are deferred, are in this stage, and are no contractions.
    DeferredIn(u16),
    /// The value belongs to the input gradient.
    Urgent,
}

impl Consumers {
    fn can_wait_in(self, stage: u16) -> bool {
        match self {
            Self::None => true,
            Self::DeferredIn(other) => other == stage,
            Self::Urgent => false,
        }
    }
}

/// For each node, whether it belongs to the weight gradient.
fn deferred_nodes(graph: &Graph) -> Vec<bool> {
    let mut consumers = ValueTable::new(graph, Consumers::None);
    let mut deferred = vec![false; graph.nodes().len()];
    for (at, node) in graph.nodes().iter().enumerate().rev() {
        let Some(stage) = node.origin.stage else { continue };
        let results_can_wait = node.results.iter().all(|&y| consumers[y].can_wait_in(stage));
        deferred[at] =
            node.origin.phase == Phase::Backward && (node.op == Op::Accumulate || results_can_wait);

        // W holds one contraction on each path, so whatever feeds that is part of I.
        let operands_can_wait = deferred[at] && flops(graph, node) == 0.0;
        for &operand in &node.operands {
            consumers[operand] = if operands_can_wait && consumers[operand].can_wait_in(stage) {
                Consumers::DeferredIn(stage)
            } else {
                Consumers::Urgent
            };
        }
    }
    deferred
}
