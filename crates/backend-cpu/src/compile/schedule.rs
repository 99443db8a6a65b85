//! Orders tasks to keep memory low.
//!
//! Tasks run in the graph's order, except that one which frees as much as it allocates runs as
//! soon as it can. So a weight is updated right after its last use, and its gradient is freed,
//! while gathers and recomputation stay where the partitioner put them.

use smallvec::SmallVec;

use super::Draft;
use crate::plan::Kernel;
use crate::view::{Slot, View};

/// Results this small count as free.
const SLACK_BYTES: usize = 1024;

pub(super) fn schedule(draft: &mut Draft) {
    let order = Scheduler::new(draft).run();
    draft.reorder(order);
}

struct Scheduler<'a> {
    draft: &'a Draft,
    readers: Vec<Vec<usize>>,
    /// For each slot, how many of its readers have yet to run.
    unread: Vec<usize>,
    /// For each slot, whether writing it takes no more memory for long.
    is_free: Vec<bool>,
    /// For each task, the tasks that wait for it, and how many it still waits for.
    followers: Vec<Vec<usize>>,
    waiting: Vec<usize>,
    done: Vec<bool>,
    order: Vec<usize>,
    /// Groups of tasks to consider for running early, the latest group first.
    candidates: Vec<Vec<usize>>,
}

impl<'a> Scheduler<'a> {
    fn new(draft: &'a Draft) -> Self {
        let count = draft.tasks.len();
        let (mut followers, mut waiting) = (vec![Vec::new(); count], vec![0; count]);
        let mut last_writers: Vec<Option<usize>> = vec![None; draft.slots.len()];
        for (index, task) in draft.tasks.iter().enumerate() {
            for writer in
                task.reads.iter().chain(&task.writes).filter_map(|view| last_writers[view.slot])
            {
                followers[writer].push(index);
                waiting[index] += 1;
            }
            task.writes.iter().for_each(|view| last_writers[view.slot] = Some(index));
        }
        let readers = draft.readers();
        Self {
            draft,
            unread: readers.iter().map(Vec::len).collect(),
            is_free: fleeting(draft, &readers),
            readers,
            followers,
            waiting,
            done: vec![false; count],
            order: Vec::with_capacity(count),
            candidates: vec![(0..count).collect()],
        }
    }

    fn run(mut self) -> Vec<usize> {
        for next in 0..self.done.len() {
            while let Some(mut group) = self.candidates.pop() {
                // Loops go first, so that they end up next to what they can be fused with.
                group.sort_by_key(|&task| self.draft.tasks[task].as_loop().is_none());
                for task in group {
                    if self.is_ready(task) && self.pays_for_itself(task) {
                        self.start(task);
                    }
                }
            }
            if !self.done[next] {
                self.start(next);
            }
        }
        self.order
    }

    fn is_ready(&self, task: usize) -> bool {
        !self.done[task] && self.waiting[task] == 0
    }

    fn pays_for_itself(&self, index: usize) -> bool {
        let (task, slots) = (&self.draft.tasks[index], &self.draft.slots);
        let bytes = |slot: Slot| slots[slot].bytes;
        let freed = distinct(&task.reads)
            .filter(|&slot| self.unread[slot] == 1 && slots[slot].is_reusable());
        let taken = distinct(&task.writes).filter(|&slot| !self.is_free[slot]);
        taken.map(bytes).sum::<usize>() <= freed.map(bytes).sum::<usize>() + SLACK_BYTES
            && self.rivals(index).next().is_none()
    }

    /// The tasks that have yet to read an argument that `task` is meant to overwrite.
    fn rivals(&self, task: usize) -> impl Iterator<Item = usize> {
        let writes = self.draft.tasks[task].writes.iter();
        let replaced = writes.filter_map(|view| self.draft.slots[view.slot].replaces);
        let readers = replaced.flat_map(|slot| self.readers[slot].iter().copied());
        readers.filter(move |&other| other != task && !self.done[other])
    }

    /// Runs a task. Before a weight's gradient it runs the weight's other readers, so that the
    /// update can follow at once.
    fn start(&mut self, task: usize) {
        if matches!(self.draft.tasks[task].kernel, Kernel::Dot { .. }) {
            let users = self.followers[task].iter().chain([&task]);
            let rivals: Vec<_> = users.flat_map(|&user| self.rivals(user)).collect();
            for rival in rivals {
                if rival != task && self.is_ready(rival) {
                    self.emit(rival);
                }
            }
        }
        self.emit(task);
    }

    fn emit(&mut self, index: usize) {
        let task = &self.draft.tasks[index];
        self.done[index] = true;
        self.order.push(index);
        task.writes.iter().for_each(|view| self.is_free[view.slot] = true);
        let mut group = self.followers[index].clone();
        group.iter().for_each(|&follower| self.waiting[follower] -= 1);
        for slot in distinct(&task.reads) {
            self.unread[slot] -= 1;
            if self.unread[slot] == 1 {
                group.extend(&self.readers[slot]);
            }
        }
        self.candidates.push(group);
    }
}

/// For each slot, whether it is only on its way to small results, which need nothing else that is
/// large. Such a slot is gone again right after it is written.
fn fleeting(draft: &Draft, readers: &[Vec<usize>]) -> Vec<bool> {
    let is_small = |slot: Slot| draft.slots[slot].bytes <= SLACK_BYTES;
    let mut fleeting = vec![false; draft.slots.len()];
    for slot in draft.tasks.iter().rev().flat_map(|task| &task.writes).map(|view| view.slot) {
        let consumes = |&reader: &usize| {
            let task = &draft.tasks[reader];
            task.reads.iter().all(|view| view.slot == slot || is_small(view.slot))
                && task.writes.iter().all(|view| fleeting[view.slot] || is_small(view.slot))
        };
        fleeting[slot] = !draft.slots[slot].returned && readers[slot].iter().all(consumes);
    }
    fleeting
}

fn distinct(views: &[View]) -> impl Iterator<Item = Slot> + use<> {
    let mut slots: SmallVec<[Slot; 8]> = views.iter().map(|view| view.slot).collect();
    slots.sort_unstable();
    slots.dedup();
    slots.into_iter()
}
