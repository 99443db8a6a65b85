//! Gives a task to each op that runs once a step, before or after the microbatches.
//!
//! Each op runs as late as it can, so that a weight's whole update is in one task and fuses into one
//! pass over memory. A rank needs several such tasks only where it exchanges values with other ranks,
//! since values travel between tasks and not within one. Clipping by the global norm takes three
//! *levels*:
//!
//! ```text
//! level -2    rank 1 sums the squares of its gradients, and sends that
//! level -1    rank 0 adds its own, takes the root, and sends that
//! level  0    every rank scales its gradients, and updates its weights
//! ```

use meshloom_ir::{Graph, ValueTable};

use super::assign::{TaskKey, When};

/// Fills in the task of each node that has none yet and is not `repeated`.
pub(super) fn assign(
    graph: &Graph,
    repeated: &[bool],
    ranks: &ValueTable<Option<usize>>,
    tasks: &mut [Option<TaskKey>],
) {
    let mut readers = ValueTable::new(graph, None);
    for &output in graph.outputs() {
        readers[output] = Some(Readers { earliest: When::END, only_rank: ranks[output] });
    }
    // From the last node to the first, so that all readers of a node have their tasks.
    for (at, node) in graph.nodes().iter().enumerate().rev() {
        let of_results = node.results.iter().filter_map(|&y| readers[y]).reduce(Readers::union);
        if !repeated[at] && tasks[at].is_none() {
            let rank = node.results.first().and_then(|&result| ranks[result]).unwrap_or(0);
            let when = of_results.map_or(When::END, |readers| readers.latest_time_on(rank));
            tasks[at] = Some(TaskKey { when, rank });
        }
        // A repeated node reads its operands wherever its own results are read.
        let Some(reader) = tasks[at].map(Readers::task).or(of_results) else { continue };
        for &operand in &node.operands {
            readers[operand] = Some(readers[operand].map_or(reader, |others| others.union(reader)));
        }
    }
}

/// The tasks that read a value.
#[derive(Clone, Copy)]
struct Readers {
    earliest: When,
    /// Their rank, if it is the same for all.
    only_rank: Option<usize>,
}

impl Readers {
    fn task(task: TaskKey) -> Self {
        Self { earliest: task.when, only_rank: Some(task.rank) }
    }

    fn union(self, other: Self) -> Self {
        let only_rank = if self.only_rank == other.only_rank { self.only_rank } else { None };
        Self { earliest: self.earliest.min(other.earliest), only_rank }
    }

    /// The last time at which `rank` can make the value.
    fn latest_time_on(self, rank: usize) -> When {
        // What another rank reads is made a level earlier, so that it can be sent in between.
        let lead = if self.only_rank == Some(rank) { 0 } else { 1 };
        match self.earliest {
            When::Before { level } => When::Before { level: level - lead },
            When::Reset | When::EachMicrobatch { .. } => When::Before { level: 0 },
            When::After { level } => When::After { level: level - lead },
        }
    }
}
