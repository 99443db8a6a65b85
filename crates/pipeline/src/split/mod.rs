//! Splits the per-device program of a pipelined step into tasks, and lists each rank's steps.
//!
//! The program is one flat graph. Ops that have a stage run once for each microbatch, and end in
//! `Accumulate` ops that sum the loss and the gradients. The others, such as the optimizer's, run once
//! a step. A *task* is a part of that graph which one rank runs as one executable:
//!
//! ```text
//!           before      reset     for each microbatch, as the schedule says     after
//! rank 0    prepare     zero      forward 0                      backward 0     update
//!           weights     sums            \                         /             weights
//! rank 1    ...         ...              forward 1 ── backward 1                ...
//! ```
//!
//! 1. [`repeat`] picks the cheap ops that are copied into every task that needs them.
//! 2. [`ranks`] gives each weight, with its gradient and optimizer state, a rank.
//! 3. [`microbatch`] gives a task to each op that has a stage. For a zero-bubble schedule it splits the
//!    backward pass in two. [`once`] gives a task to each other op. [`assign`] runs these steps.
//! 4. [`tasks`] writes each task's program.
//! 5. [`steps`] orders each rank's runs, and adds the sends and receives.
//!
//! All ranks have the same axes and the program was partitioned as a whole, so a value that crosses
//! stages only moves from each device to the one at the same position of another rank.

mod assign;
mod microbatch;
mod once;
mod ranks;
mod repeat;
mod steps;
mod tasks;
#[cfg(test)]
mod tests;

use meshloom_ir::Value;
use meshloom_sharding::{Placement, Sharding};
use meshloom_spmd::Partitioned;

use self::assign::{Assignment, Home};
use self::steps::Sequencer;
use crate::stage_mesh::StageMesh;
use crate::{Lowered, Port, Result, Timetable};

/// The program's last input is the number of the microbatch.
pub(crate) fn split(
    program: &Partitioned,
    aliases: &[(usize, usize)],
    input_ranks: &[Option<usize>],
    timetable: &Timetable,
    stages: &StageMesh<'_>,
) -> Result<Lowered> {
    let graph = &program.graph;
    let assignment = Assignment::new(graph, aliases, input_ranks, timetable);
    let pieces = tasks::extract(graph, &assignment, aliases)?;
    let mut sequencer = Sequencer::new(graph, &assignment, &pieces, timetable);

    let meshes: Vec<_> = (0..stages.ranks()).map(|rank| stages.of_rank(rank)).collect();
    let port = |value: Value, home: Home, sharding: &Sharding, slots| {
        let mesh = match home {
            Home::Rank(rank) => &meshes[rank],
            Home::Everywhere => stages.whole,
        };
        let placement = Placement::new(mesh, sharding.clone());
        Port { placement, shard_bytes: graph.ty(value).bytes() as u64, slots }
    };
    let mut outputs = Vec::new();
    for (index, &output) in graph.outputs().iter().enumerate() {
        let home = assignment.output_homes[index];
        outputs.push(port(output, home, &program.outputs[index], sequencer.slots_at(home, output)));
    }
    let mut inputs = Vec::new();
    let given_inputs = &graph.inputs()[..graph.inputs().len() - 1];
    for (&input, sharding) in given_inputs.iter().zip(&program.inputs) {
        let home = assignment.home(input);
        inputs.push(port(input, home, sharding, sequencer.slots_at(home, input)));
    }
    Ok(Lowered {
        mesh: stages.whole.clone(),
        ranks: sequencer.finish(meshes, &outputs),
        tasks: pieces.into_iter().map(|piece| piece.task).collect(),
        inputs,
        outputs,
        timetable: Some(timetable.clone()),
        cuts: Vec::new(),
    })
}
