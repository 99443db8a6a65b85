//! `meshloom-pipeline` alone.

use meshloom_pipeline::{Durations, Timetable, schedule_named};

fn main() -> Result<(), meshloom_pipeline::Error> {
    let time = |name| {
        Ok::<_, meshloom_pipeline::Error>(
            Timetable::new(&*schedule_named(name)?, 4, 8)?.simulate(Durations::default()).makespan,
        )
    };
    let (plain, zero_bubble) = (time("1f1b")?, time("zero-bubble")?);
    assert!(zero_bubble < plain);
    println!("1F1B takes {plain} units, and zero-bubble {zero_bubble}");
    Ok(())
}
