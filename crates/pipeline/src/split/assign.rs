//! Decides the task of every node, and the rank of every input and output.

use meshloom_ir::{Graph, Op, Scalars, Value, ValueTable};

use super::{microbatch, once, ranks, repeat};
use crate::{Kind, Timetable};

/// When a task runs on its rank. The variants are in the order of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum When {
    /// Before the microbatches. Levels count up to 0, and ranks exchange values between them.
    Before { level: i32 },
    /// Sets the sums over the microbatches to zero.
    Reset,
    /// For each microbatch, where the schedule has this action.
    EachMicrobatch { stage: usize, kind: Kind },
    /// After the microbatches, in levels likewise.
    After { level: i32 },
}

impl When {
    /// The last task of a step.
    pub(super) const END: Self = Self::After { level: 0 };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TaskKey {
    pub(super) when: When,
    pub(super) rank: usize,
}

/// Where an input or an output is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Home {
    Rank(usize),
    /// Scalars, such as the loss and the step count, are on every rank.
    Everywhere,
}

pub(super) struct Assignment<'a> {
    graph: &'a Graph,
    /// For each node, its task. One without is repeated in every task that reads it.
    pub(super) tasks: Vec<Option<TaskKey>>,
    /// For each value, the rank that makes or holds it; none for what every rank can make.
    ranks: ValueTable<Option<usize>>,
    pub(super) output_homes: Vec<Home>,
}

impl<'a> Assignment<'a> {
    pub(super) fn new(
        graph: &'a Graph,
        aliases: &[(usize, usize)],
        input_ranks: &[Option<usize>],
        timetable: &Timetable,
    ) -> Self {
        // What any rank can make by itself, from constants and the scalar inputs.
        let from_scalars = graph.made_from_scalars(Scalars::Inputs, |node| {
            node.regions.is_empty() && !matches!(node.op, Op::Collective { .. } | Op::Accumulate)
        });
        let repeated = repeat::repeated_nodes(graph, &from_scalars);
        let ranks = ranks::ranks_of_values(graph, &from_scalars, aliases, input_ranks, timetable);
        let mut tasks = microbatch::assign(graph, &repeated, timetable);
        once::assign(graph, &repeated, &ranks, &mut tasks);

        let mut assignment = Self { graph, tasks, ranks, output_homes: Vec::new() };
        for &output in graph.outputs() {
            assignment.output_homes.push(match graph.ty(output).rank() {
                0 => Home::Everywhere,
                _ => Home::Rank(assignment.ranks[output].unwrap_or(0)),
            });
        }
        for &(input, output) in aliases {
            assignment.output_homes[output] = assignment.home(graph.inputs()[input]);
        }
        assignment
    }

    /// Where an input is.
    pub(super) fn home(&self, input: Value) -> Home {
        self.ranks[input].map_or(Home::Everywhere, Home::Rank)
    }

    /// The task that computes an output, unless it is an input.
    pub(super) fn task_of_output(&self, index: usize) -> Option<TaskKey> {
        let output = self.graph.outputs()[index];
        let producer = self.graph.producer_id(output)?;
        // A repeated node has no task of its own, so the last one takes it.
        let rank = match self.output_homes[index] {
            Home::Rank(rank) => rank,
            Home::Everywhere => self.ranks[output].unwrap_or(0),
        };
        Some(self.tasks[producer.index()].unwrap_or(TaskKey { when: When::END, rank }))
    }
}
