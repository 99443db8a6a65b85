//! Schedules: for each rank, the order of its work.

mod builtin;
mod simulate;
mod timetable;

use std::fmt;

pub use self::builtin::{schedule_named, schedules};
pub use self::simulate::{Durations, Simulation};
pub use self::timetable::{MAX_ACTIONS, Timetable};

/// A way to order a pipeline's work. A rank is one group of devices, and runs one or more stages.
pub trait Schedule: fmt::Debug + Send + Sync {
    /// Its name. Compiled programs are cached under it, so different schedules need different ones.
    fn name(&self) -> &str;

    /// How many stages each rank runs.
    fn stages_per_rank(&self) -> usize {
        1
    }

    /// For each rank, its actions in order. [`Timetable::new`] checks them.
    fn actions(&self, ranks: usize, microbatches: usize) -> Vec<Vec<Action>>;
}

/// One stage's work of one kind on one microbatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Action {
    /// What is computed.
    pub kind: Kind,
    /// The stage, from 0.
    pub stage: usize,
    /// The microbatch, from 0.
    pub microbatch: usize,
}

/// A part of a training step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// The forward pass.
    Forward,
    /// The whole backward pass.
    Backward,
    /// The half of the backward pass that the stage before waits for.
    InputGradient,
    /// The other half, which nobody waits for until the update.
    WeightGradient,
}

impl Kind {
    /// `F`, `B`, `I` or `W`.
    pub fn letter(self) -> char {
        match self {
            Self::Forward => 'F',
            Self::Backward => 'B',
            Self::InputGradient => 'I',
            Self::WeightGradient => 'W',
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}(stage {}, microbatch {})", self.kind.letter(), self.stage, self.microbatch)
    }
}
