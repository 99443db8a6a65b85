//! From a graph to a plan. No machine code is made, so this takes milliseconds.

mod comparator;
mod conversions;
mod cumulative;
mod fuse;
mod int64;
mod legalize;
mod loop_order;
mod lower;
mod memory;
mod overlap;
mod schedule;
#[cfg(test)]
mod tests;
mod tile;
mod vectorize;
mod verify;
mod windows;

use meshloom_backend::{Error, Result};
use meshloom_ir::Graph;
use meshloom_mesh::Axes;

pub(crate) use self::lower::gcd;
use crate::plan::{Place, Plan, Task};
use crate::view::{Slot, View};

/// Compiles `graph`. Each alias is an input that may be overwritten, and the output that wants it.
pub(crate) fn compile(graph: &Graph, aliases: &[(usize, usize)]) -> Result<Plan> {
    compile_across(graph, aliases, &[])
}

/// Likewise, where the groups of the `remote` axes span processes.
pub(crate) fn compile_across(
    graph: &Graph,
    aliases: &[(usize, usize)],
    remote: &[Axes],
) -> Result<Plan> {
    let graph = legalize::legalize(graph).and_then(vectorize::vectorize);
    let graph = graph.map_err(|error| Error::Compile(error.to_string()))?;
    let mut draft = lower::lower(&graph, aliases)?;
    loop_order::follow_memory(&mut draft);
    conversions::fold_into_dots(&mut draft);
    draft.drop_unread();
    fuse::add_into_dots(&mut draft);
    fuse::producers_into_consumers(&mut draft);
    schedule::schedule(&mut draft);
    overlap::overlap(&mut draft, remote);
    fuse::neighbours(&mut draft);
    let mut plan = memory::assign(draft)?;
    tile::finish_loops(&mut plan);
    verify::verify(&plan)?;
    Ok(plan)
}

/// A plan whose slots have no addresses yet. A slot is read only after all its writers have run.
#[derive(Debug, Default)]
struct Draft {
    tasks: Vec<Task>,
    /// The arguments come first.
    slots: Vec<Storage>,
    arguments: usize,
    outputs: Vec<Slot>,
}

/// What is known of a slot.
#[derive(Debug, Default)]
struct Storage {
    bytes: usize,
    /// Set from the start for arguments, constants and counters.
    place: Option<Place>,
    /// Whether it is an argument that may be overwritten.
    donated: bool,
    /// Whether it must outlive the run.
    returned: bool,
    /// For an output, the donated argument that it should replace.
    replaces: Option<Slot>,
}

impl Storage {
    /// Whether its memory is free once its last reader has run.
    fn is_reusable(&self) -> bool {
        !self.returned && (self.place.is_none() || self.donated)
    }
}

impl Draft {
    /// For each slot, the tasks that have it among `views`, in order and once each.
    fn users(&self, views: impl Fn(&Task) -> &[View]) -> Vec<Vec<usize>> {
        let mut users = vec![Vec::new(); self.slots.len()];
        for (index, task) in self.tasks.iter().enumerate() {
            for view in views(task) {
                if users[view.slot].last() != Some(&index) {
                    users[view.slot].push(index);
                }
            }
        }
        users
    }

    fn readers(&self) -> Vec<Vec<usize>> {
        self.users(|task| &task.reads)
    }

    fn writers(&self) -> Vec<Vec<usize>> {
        self.users(|task| &task.writes)
    }

    /// Whether `view` is all of its slot, in row-major order.
    fn is_whole(&self, view: &View) -> bool {
        view.offset == 0 && view.is_dense() && view.bytes() == self.slots[view.slot].bytes
    }

    fn is_counter(&self, view: &View) -> bool {
        matches!(self.slots[view.slot].place, Some(Place::Counter))
    }

    /// Drops the loops whose results nothing reads.
    fn drop_unread(&mut self) {
        let mut wanted: Vec<_> = self.slots.iter().map(|storage| storage.returned).collect();
        let mut kept = Vec::new();
        for (index, task) in self.tasks.iter().enumerate().rev() {
            if task.as_loop().is_some() && !wanted[task.writes[0].slot] {
                continue;
            }
            // An update in place reads what its result holds.
            for view in task.views() {
                wanted[view.slot] = true;
            }
            kept.push(index);
        }
        self.reorder(kept.into_iter().rev());
    }

    /// Keeps the listed tasks, in that order.
    fn reorder(&mut self, order: impl IntoIterator<Item = usize>) {
        let mut tasks: Vec<_> = self.tasks.drain(..).map(Some).collect();
        self.tasks = order.into_iter().filter_map(|index| tasks[index].take()).collect();
    }
}
