//! Splits the per-device program of a pipelined step into tasks, and lists each rank's steps.
//!
//! All ranks have the same axes and the program was partitioned as a whole, so a value that crosses
//! stages only moves from each device to the one at the same position of another rank.

mod assign;
mod steps;
mod tasks;

use meshloom_ir::Value;
use meshloom_sharding::{Placement, Sharding};
use meshloom_spmd::Partitioned;

use self::assign::{Assignment, Home};
use self::steps::Sequencer;
use crate::stage_mesh::StageMesh;
use crate::{Lowered, Port, Rank, Result, Timetable};

pub(crate) fn split(
    program: &Partitioned,
    aliases: &[(usize, usize)],
    timetable: &Timetable,
    stages: &StageMesh<'_>,
) -> Result<Lowered> {
    let graph = &program.graph;
    let assignment = Assignment::new(graph, aliases, timetable);
    let pieces = tasks::extract(graph, &assignment, aliases)?;
    let mut sequencer = Sequencer::new(graph, &assignment, &pieces, timetable);

    let meshes: Vec<_> = (0..stages.ranks()).map(|rank| stages.of_rank(rank)).collect();
    let port = |value: Value, home: Home, sharding: &Sharding, slots| {
        let mesh = if let Home::Rank(rank) = home { &meshes[rank] } else { stages.whole };
        Port {
            placement: Placement::new(mesh, sharding.clone()),
            shard_bytes: graph.ty(value).bytes() as u64,
            slots,
        }
    };
    let given: &[Value] = &graph.inputs()[..program.inputs.len() - 1];
    let output = |(index, sharding): (usize, _)| {
        port(graph.outputs()[index], assignment.outputs[index], sharding, sequencer.deliver(index))
    };
    let outputs: Vec<_> = program.outputs.iter().enumerate().map(output).collect();
    let input = |(&value, sharding)| {
        port(value, assignment.home(value), sharding, sequencer.slots_of(value))
    };
    let inputs = given.iter().zip(&program.inputs).map(input).collect();
    let ranks = sequencer.finish(&outputs).into_iter().zip(&meshes);
    Ok(Lowered {
        mesh: stages.whole.clone(),
        ranks: ranks
            .map(|((slots, steps), mesh)| Rank { mesh: mesh.clone(), slots, steps })
            .collect(),
        tasks: pieces.into_iter().map(|piece| piece.task).collect(),
        inputs,
        outputs,
        timetable: Some(timetable.clone()),
        cuts: Vec::new(),
    })
}
