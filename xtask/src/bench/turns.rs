//! Keeps several programs alive, and lets them take turns step by step.
//!
//! A program prints a line of JSON after each step, once nothing of that step is in flight. At that
//! line it is stopped with SIGSTOP, and the next program is continued. A turn is timed here, from
//! SIGCONT to SIGSTOP, because the program's own clock runs on while it is stopped.
//!
//! The signal lands a moment into the next step. So a turn lacks the first moment of its own step
//! and has that of the next, which is one whole step. Should further steps end in that moment,
//! they share the turn's time.

use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::group::Group;

/// The turns that are not timed. The first compiles. In the second, DDP rebuilds its buckets, and
/// the PyTorch package compiles again, now that the optimizer has state.
pub(super) const WARM_UP: u32 = 2;

/// A command that prints a line after each step, and then a [`Summary`].
pub(super) struct Program {
    pub name: String,
    pub command: Command,
}

/// What one run of a program measured.
#[derive(Debug, Default)]
pub(super) struct Run {
    /// The time of a step in each turn after the warm-up.
    pub seconds: Vec<f64>,
    pub losses: Vec<f64>,
    pub summary: Summary,
}

/// What a program measures by itself, and stopping it does not disturb.
#[derive(Debug, Default, Deserialize)]
pub(super) struct Summary {
    pub first_step_seconds: Option<f64>,
    pub compile_seconds: Option<f64>,
    pub peak_rss_mb: Option<f64>,
}

/// Runs programs of `steps` steps each. Their runs have the same number of turns, and at least one.
pub(super) fn take_turns(
    programs: &mut [&mut Program],
    steps: u32,
    interrupted: &AtomicBool,
) -> Result<Vec<Run>> {
    // Each starts in its first turn, so that it loads and compiles alone too.
    let mut running = Vec::new();
    for program in programs.iter_mut() {
        let group = Group::start(&mut program.command)?;
        let name = program.name.clone();
        let mut program = Running { name, group, steps_done: 0, run: Run::default() };
        program.run_a_step(Instant::now(), interrupted).with_context(|| program.name.clone())?;
        running.push(program);
    }

    let mut turn = 1;
    while running.iter().all(|program| program.steps_done < steps) {
        turn += 1;
        for program in &mut running {
            let seconds = program.take_turn(interrupted).with_context(|| program.name.clone())?;
            if turn > WARM_UP.min(steps - 1) {
                program.run.seconds.push(seconds);
            }
        }
    }

    let mut runs = Vec::new();
    for mut program in running {
        program.finish(interrupted).with_context(|| program.name.clone())?;
        ensure!(!program.run.seconds.is_empty(), "the steps are too short to time; raise --steps");
        runs.push(program.run);
    }
    Ok(runs)
}

struct Running {
    name: String,
    group: Group,
    steps_done: u32,
    run: Run,
}

#[derive(Deserialize)]
struct StepLine {
    step: u32,
    loss: Option<f64>,
    /// How often the step did the work that is timed, if not once.
    repeats: Option<f64>,
}

impl Running {
    fn take_turn(&mut self, interrupted: &AtomicBool) -> Result<f64> {
        let start = Instant::now();
        self.group.resume()?;
        self.run_a_step(start, interrupted)
    }

    /// Stops the program at its next step's line, and gives the seconds since `start` that doing
    /// the work once took.
    fn run_a_step(&mut self, start: Instant, interrupted: &AtomicBool) -> Result<f64> {
        let mut repeats = 0.0;
        while repeats == 0.0 {
            let Some(line) = self.group.next_line(interrupted)? else {
                self.group.check_exit()?;
                bail!("it ended after {} steps", self.steps_done);
            };
            repeats += self.record(&line);
        }
        let seconds = start.elapsed().as_secs_f64();
        self.group.stop()?;
        for line in self.group.waiting_lines()? {
            repeats += self.record(&line);
        }
        Ok(seconds / repeats)
    }

    fn finish(&mut self, interrupted: &AtomicBool) -> Result<()> {
        self.group.resume()?;
        while let Some(line) = self.group.next_line(interrupted)? {
            self.record(&line);
        }
        self.group.check_exit()
    }

    /// Gives how often the line says that the work was done. Libraries print other lines too.
    fn record(&mut self, line: &str) -> f64 {
        if let Ok(StepLine { step, loss, repeats }) = serde_json::from_str(line) {
            self.steps_done = step;
            self.run.losses.extend(loss);
            return repeats.unwrap_or(1.0);
        }
        // Python spells a number that is not finite in a way that is not JSON.
        if line.starts_with(r#"{"step""#) {
            self.steps_done += 1;
            self.run.losses.push(f64::NAN);
            return 1.0;
        }
        if let Ok(summary) = serde_json::from_str(line) {
            self.run.summary = summary;
        }
        0.0
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests;
