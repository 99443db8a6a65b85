//! Checks a finished plan, in every build.
//!
//! Kernels turn views into raw pointers, so their safety rests on what is checked here. A fault in
//! an earlier pass then gives an error, and not a corrupted heap. The checks read only the plan,
//! and none of the tables from which it was made:
//!
//! - [`bounds`]: each slot lies within its memory, and each view within its slot;
//! - [`kernels`]: each task's views have the types and layouts that its kernel assumes;
//! - [`liveness`]: live slots are disjoint, and only the run's own memory is written;
//! - [`background`]: nothing disturbs a collective while it runs in the background.

mod background;
mod bounds;
mod kernels;
mod liveness;
#[cfg(test)]
mod tests;
mod typed;

use meshloom_backend::{Error, Result};

use crate::plan::Plan;

/// The invariant that is broken, in words.
type Checked<T = ()> = Result<T, String>;

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)+));
        }
    };
}
use require;

/// Checks `plan`. The plans of its loops and branches were checked when they were compiled.
pub(super) fn verify(plan: &Plan) -> Result<()> {
    check(plan).map_err(|problem| {
        Error::Compile(format!("the plan is unsound, which is a bug in Meshloom: {problem}"))
    })
}

fn check(plan: &Plan) -> Checked {
    bounds::check_slots(plan)?;
    for (index, task) in plan.tasks.iter().enumerate() {
        let next = plan.tasks.get(index + 1);
        bounds::check_views(plan, task)
            .and_then(|()| kernels::check(plan, task, next))
            .map_err(|problem| format!("task {index}: {problem}"))?;
    }
    background::check(plan)?;
    liveness::check(plan)
}
