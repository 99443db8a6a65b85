//! `meshloom schedule`: a pipeline schedule's timeline.

use anyhow::Result;
use meshloom::pipeline::{Action, Durations, Timetable, schedule_named};
use serde_json::{Value, json};

use crate::exit::print;

/// Draw the timeline of a pipeline schedule
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  meshloom schedule --schedule zero-bubble --ranks 4 --microbatches 8"
)]
pub(crate) struct Args {
    /// `gpipe`, `1f1b`, `interleaved`, `zero-bubble`, `zero-bubble-v` or `forward`
    #[arg(long, value_name = "NAME", default_value = "1f1b")]
    schedule: String,
    /// The groups of devices that run the stages
    #[arg(long, value_name = "P", default_value_t = 4)]
    ranks: usize,
    /// The microbatches of a step
    #[arg(long, value_name = "M", default_value_t = 8)]
    microbatches: usize,
}

pub(crate) fn run(args: &Args, json: bool) -> Result<()> {
    let timetable =
        Timetable::new(&*schedule_named(&args.schedule)?, args.ranks, args.microbatches)?;
    let simulation = timetable.simulate(Durations::default());
    if json {
        let mut actions: Vec<Vec<_>> = Vec::new();
        for rank in timetable.actions() {
            actions.push(rank.iter().map(action_json).collect());
        }
        return print(json!({
            "actions": actions,
            "bubble": simulation.bubble,
            "peak_microbatches": simulation.peak_microbatches,
        }));
    }
    let held = simulation.peak_microbatches.iter().copied().fold(0.0, f64::max);
    print(format_args!(
        "{simulation}\nF forward, B backward, I input gradient, W weight gradient; lower case for a rank's second stage.\n\
         The ranks wait {:.1}% of the time, and the most microbatches whose activations one holds is {held}.",
        100.0 * simulation.bubble
    ))
}

fn action_json(action: &Action) -> Value {
    json!({"kind": action.kind.letter(), "stage": action.stage, "microbatch": action.microbatch})
}
