//! Lets tensors keep the order that they have in memory, and makes loops follow it.
//!
//! PyTorch has the channels of an image first, and convolutions have them last. The transposes
//! between the two are only views. If an elementwise result were always row-major, each layer would
//! transpose its activations there and back.

use super::Draft;
use crate::view::{Dims, View};

/// A reduction does better with a stride than with shorter runs, such as the taps of a window.
const SHORTEST_RUN: usize = 16;

/// The order in memory for an elementwise result of `operands`, unless that is row-major.
///
/// Only operands that repeat nothing count, and a row-major one among them decides.
pub(super) fn shared_order(operands: &[View]) -> Option<Dims> {
    let full = operands.iter().filter(|view| view.is_full());
    let orders: Vec<_> = full.map(View::memory_order).collect();
    if orders.iter().any(|order| order.is_sorted()) { None } else { orders.into_iter().next() }
}

/// Interchanges the dimensions of each loop, so that it goes through memory in order: that of its
/// result, or for a reduction that of its operand.
pub(super) fn follow_memory(draft: &mut Draft) {
    for task in draft.tasks.iter_mut().filter(|task| task.as_loop().is_some()) {
        let Some(guide) = task.writes.iter().chain(&task.reads).find(|view| view.is_full()) else {
            continue;
        };
        let order = guide.memory_order();
        let is_reduction = !task.writes[0].is_full();
        let run = order.iter().rev().map(|&dim| guide.shape[dim]).find(|&size| size > 1);
        if is_reduction && run.is_none_or(|run| run < SHORTEST_RUN) {
            continue;
        }
        for view in task.reads.iter_mut().chain(&mut task.writes) {
            *view = view.permuted(&order);
        }
    }
}
