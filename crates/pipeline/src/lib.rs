//! Cuts a graph into pipeline stages and microbatches, and orders them by a schedule.
//!
//! Schedules are plain data, and useful alone:
//!
//! ```
//! use meshloom_pipeline::{Durations, Timetable, schedule_named};
//!
//! let timetable = Timetable::new(&*schedule_named("1f1b")?, 4, 8)?;
//! let simulation = timetable.simulate(Durations::default());
//! assert_eq!(simulation.makespan, 3.0 * 8.0 + 3.0 * 3.0);
//! assert_eq!(simulation.peak_microbatches, [4.0, 3.0, 2.0, 1.0]);
//! # Ok::<(), meshloom_pipeline::Error>(())
//! ```
//!
//! [`lower`] runs all of the compiler's passes, with or without a pipeline.

mod cut;
mod error;
mod estimate;
mod expand;
mod lower;
mod lowered;
mod rows;
mod schedule;
mod split;
mod stage_mesh;

pub use error::{Error, Result};
pub use estimate::Estimate;
pub use lower::{Expanded, Job, Pipelining, lower};
pub use lowered::{Argument, Lowered, Port, Rank, Step, Task};
pub use schedule::{
    Action, Durations, Kind, MAX_ACTIONS, Schedule, Simulation, Timetable, schedule_named,
    schedules,
};
