//! An executable as data: SPMD programs on sub-meshes, and the order in which each rank runs them.

use std::sync::Arc;

use meshloom_ir::{Graph, Type};
use meshloom_mesh::Mesh;
use meshloom_sharding::Placement;

use crate::{Kind, Timetable};

/// What the compiler makes of a graph. Without a pipeline it has one rank, which runs one task.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lowered {
    /// All of the devices.
    pub mesh: Mesh,
    /// Where each input must be.
    pub inputs: Vec<Port>,
    /// Where each output ends.
    pub outputs: Vec<Port>,
    /// The per-device programs.
    pub tasks: Vec<Task>,
    /// The groups of devices that run them, all at the same time.
    pub ranks: Vec<Rank>,
    /// The pipeline's schedule, if there is one.
    pub timetable: Option<Timetable>,
    /// For each stage but the last, the path of its last parameter.
    pub cuts: Vec<String>,
}

/// An input or an output.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Port {
    /// Its layout: on one rank's mesh, or on the whole mesh and the same on every rank.
    pub placement: Placement,
    /// The bytes of one device's shard.
    pub shard_bytes: u64,
    /// The ranks that take or give it, each with its slot.
    pub slots: Vec<(usize, usize)>,
}

/// One per-device program.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Task {
    /// The rank that runs it.
    pub rank: usize,
    /// The stage and the part of the step, for a task that runs once for each microbatch.
    pub part: Option<(usize, Kind)>,
    /// The program.
    pub graph: Arc<Graph>,
    /// Pairs of an input and the output that may overwrite it.
    pub aliases: Vec<(usize, usize)>,
}

/// The devices that run some stages. Its slots each hold a buffer for every one of its devices.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rank {
    /// The devices. All ranks have the same axes.
    pub mesh: Mesh,
    /// The number of slots.
    pub slots: usize,
    /// What it does, in order.
    pub steps: Vec<Step>,
}

/// Something that a rank does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Runs a task.
    Run {
        /// Its place in [`Lowered::tasks`].
        task: usize,
        /// What it takes.
        arguments: Vec<Argument>,
        /// The slots that get what it gives.
        results: Vec<usize>,
    },
    /// Offers each device's buffer to the device at the same position of another rank. It never
    /// waits, so two ranks that send to each other cannot block each other.
    Send {
        /// What is sent.
        argument: Argument,
        /// The other rank.
        to: usize,
        /// A number that only this step and its `Receive` have.
        message: usize,
    },
    /// Waits for a `Send`.
    Receive {
        /// The slot that gets the buffers.
        slot: usize,
        /// Their type.
        ty: Type,
        /// The other rank.
        from: usize,
        /// The `Send`'s number.
        message: usize,
    },
}

/// Where a step gets a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argument {
    /// From a slot that is read again later.
    Keep(usize),
    /// From a slot, for the last time, so that it can be freed or overwritten.
    Take(usize),
    /// The number of a microbatch, as an `i32` scalar.
    Microbatch(usize),
}
