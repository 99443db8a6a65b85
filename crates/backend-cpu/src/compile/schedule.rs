//! Orders tasks to keep memory low, by greedy list scheduling.
//!
//! Tasks run in the graph's order, except that one which frees as much as it allocates is hoisted:
//! it runs as soon as its operands are ready. A training step lists all gradients and then all
//! updates, so every gradient would be live at once:
//!
//! ```text
//! graph      grad2 grad1 grad0 update2 update1 update0
//! schedule   grad2 update2 grad1 update1 grad0 update0
//! ```
//!
//! An update overwrites its weight and frees its gradient, so it is hoisted. Gathers and
//! recomputation allocate, so they stay where the partitioner put them.

use smallvec::SmallVec;

use super::Draft;
use crate::plan::{Kernel, Task};
use crate::view::{Slot, View};

/// Results this small, such as a gradient's norm, count as taking no memory.
const NEGLIGIBLE_BYTES: usize = 1024;

pub(super) fn schedule(draft: &mut Draft) {
    let order = Scheduler::new(draft).run();
    draft.reorder(order.into_iter().map(|task| task.0));
}

/// A task's place in the graph's order.
#[derive(Clone, Copy, PartialEq)]
struct TaskId(usize);

#[derive(Clone, Default)]
struct TaskState {
    /// The tasks that wait for it, once for each view by which they do.
    successors: Vec<TaskId>,
    /// How many of its own such waits are open.
    unmet_dependencies: usize,
    is_scheduled: bool,
}

struct SlotState {
    readers: Vec<TaskId>,
    unscheduled_readers: usize,
    /// Whether a write adds nothing to the memory in use for long: the slot has been written
    /// before, or is [transient](transient_slots).
    is_paid_for: bool,
}

struct Scheduler<'a> {
    draft: &'a Draft,
    tasks: Vec<TaskState>,
    slots: Vec<SlotState>,
    order: Vec<TaskId>,
    /// Tasks that may have become worth hoisting, in a group for each task that was scheduled. As a
    /// stack, it follows one chain to its end before the next.
    worklist: Vec<Vec<TaskId>>,
}

impl<'a> Scheduler<'a> {
    fn new(draft: &'a Draft) -> Self {
        let mut tasks = vec![TaskState::default(); draft.tasks.len()];
        let mut last_writers: Vec<Option<TaskId>> = vec![None; draft.slots.len()];
        for (index, task) in draft.tasks.iter().enumerate() {
            // The tasks that write parts of one slot keep their order too.
            for writer in task.views().filter_map(|view| last_writers[view.slot]) {
                tasks[writer.0].successors.push(TaskId(index));
                tasks[index].unmet_dependencies += 1;
            }
            for view in &task.writes {
                last_writers[view.slot] = Some(TaskId(index));
            }
        }
        let readers = draft.readers();
        let transient = transient_slots(draft, &readers);
        let mut slots = Vec::new();
        for (readers, is_paid_for) in readers.into_iter().zip(transient) {
            let readers: Vec<_> = readers.into_iter().map(TaskId).collect();
            slots.push(SlotState { unscheduled_readers: readers.len(), readers, is_paid_for });
        }
        let all = (0..tasks.len()).map(TaskId).collect();
        Self { draft, tasks, slots, order: Vec::new(), worklist: vec![all] }
    }

    fn run(mut self) -> Vec<TaskId> {
        for next in (0..self.tasks.len()).map(TaskId) {
            self.hoist_what_pays();
            if !self.tasks[next.0].is_scheduled {
                self.schedule_with_rivals(next);
            }
        }
        self.order
    }

    fn hoist_what_pays(&mut self) {
        while let Some(mut candidates) = self.worklist.pop() {
            // Loops go first, so that they end up next to what they can be fused with.
            candidates.sort_by_key(|&id| self.task(id).as_loop().is_none());
            for id in candidates {
                // Overwriting a weight too early would force a copy of it.
                if self.is_ready(id) && self.frees_enough(id) && self.rivals(id).next().is_none() {
                    self.schedule_with_rivals(id);
                }
            }
        }
    }

    fn task(&self, id: TaskId) -> &'a Task {
        &self.draft.tasks[id.0]
    }

    fn is_ready(&self, id: TaskId) -> bool {
        let state = &self.tasks[id.0];
        !state.is_scheduled && state.unmet_dependencies == 0
    }

    /// Whether a task frees as much memory as it allocates.
    fn frees_enough(&self, id: TaskId) -> bool {
        let storage = &self.draft.slots;
        let mut freed = 0;
        for slot in distinct_slots(&self.task(id).reads) {
            if self.slots[slot].unscheduled_readers == 1 && storage[slot].is_reusable() {
                freed += storage[slot].bytes;
            }
        }
        let mut allocated = 0;
        for slot in distinct_slots(&self.task(id).writes) {
            if !self.slots[slot].is_paid_for {
                allocated += storage[slot].bytes;
            }
        }
        allocated <= freed + NEGLIGIBLE_BYTES
    }

    /// The other tasks that have yet to read an argument which this one is meant to overwrite.
    fn rivals(&self, id: TaskId) -> impl Iterator<Item = TaskId> {
        let replaced =
            self.task(id).writes.iter().filter_map(|view| self.draft.slots[view.slot].replaces);
        let readers = replaced.flat_map(|argument| self.slots[argument].readers.iter().copied());
        readers.filter(move |&reader| reader != id && !self.tasks[reader.0].is_scheduled)
    }

    /// Schedules a task. A product may be a weight's gradient, so the weight's other readers go before
    /// it. The update can then follow at once, as the product's epilogue.
    fn schedule_with_rivals(&mut self, id: TaskId) {
        if matches!(self.task(id).kernel, Kernel::Dot { .. }) {
            let updates = self.tasks[id.0].successors.iter().chain([&id]);
            let rivals: Vec<_> = updates.flat_map(|&update| self.rivals(update)).collect();
            for rival in rivals {
                if rival != id && self.is_ready(rival) {
                    self.append(rival);
                }
            }
        }
        self.append(id);
    }

    /// Puts a task next in the order, and notes the tasks that may pay now.
    fn append(&mut self, id: TaskId) {
        self.tasks[id.0].is_scheduled = true;
        self.order.push(id);
        for view in &self.task(id).writes {
            self.slots[view.slot].is_paid_for = true;
        }
        let mut candidates = self.tasks[id.0].successors.clone();
        for successor in &candidates {
            self.tasks[successor.0].unmet_dependencies -= 1;
        }
        for slot in distinct_slots(&self.task(id).reads) {
            let slot = &mut self.slots[slot];
            slot.unscheduled_readers -= 1;
            // The one reader that is left would free the slot.
            if slot.unscheduled_readers == 1 {
                candidates.extend(&slot.readers);
            }
        }
        self.worklist.push(candidates);
    }
}

/// For each slot, whether it is only on its way to small results, which need nothing else that is
/// large. Such a slot, like the squares that are summed to a norm, is gone right after it is written.
fn transient_slots(draft: &Draft, readers: &[Vec<usize>]) -> Vec<bool> {
    let is_small = |slot: Slot| draft.slots[slot].bytes <= NEGLIGIBLE_BYTES;
    let writers = draft.writers();
    let mut transient = vec![false; draft.slots.len()];
    // Backwards, so that a slot's readers have been judged before it is.
    for task in draft.tasks.iter().rev() {
        for slot in task.writes.iter().map(|view| view.slot) {
            let finishes_it = |&reader: &usize| {
                let Task { reads, writes, .. } = &draft.tasks[reader];
                reads.iter().all(|view| view.slot == slot || is_small(view.slot))
                    && writes.iter().all(|view| transient[view.slot] || is_small(view.slot))
            };
            // A slot that is written in parts, as by padding, waits for the last of them.
            transient[slot] = !draft.slots[slot].returned
                && writers[slot].len() == 1
                && readers[slot].iter().all(finishes_it);
        }
    }
    transient
}

fn distinct_slots(views: &[View]) -> impl Iterator<Item = Slot> + use<> {
    let mut slots: SmallVec<[Slot; 8]> = views.iter().map(|view| view.slot).collect();
    slots.sort_unstable();
    slots.dedup();
    slots.into_iter()
}
