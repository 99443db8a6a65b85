//! Times Meshloom against its references, and keeps what comes of it.
//!
//! Memory holds only a few training programs. So Meshloom meets its references a few at a time,
//! and is started anew for each such batch.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::Args;
use super::interrupt::Interrupt;
use super::losses::Losses;
use super::results::{self, Comparison, Figures, Reference, Subject};
use super::statistics::median;
use super::turns::{Program, Run, Summary, take_turns};

/// Programs that do one piece of work.
pub(super) struct Case {
    pub subject: Subject,
    pub ours: Program,
    pub references: Vec<Program>,
    /// How many steps each program runs.
    pub steps: u32,
    pub losses: Losses,
}

pub(super) struct Recorder<'a> {
    args: &'a Args,
    interrupt: Interrupt,
    /// Meshloom's first losses for each title and work, which all other layouts must have too.
    first_losses: BTreeMap<String, Vec<f64>>,
    pub comparisons: Vec<Comparison>,
    /// A comparison that fails does not end the benchmark, as the others take long.
    pub failures: Vec<String>,
}

impl<'a> Recorder<'a> {
    pub(super) fn new(args: &'a Args) -> Result<Self> {
        let (first_losses, comparisons, failures) = Default::default();
        Ok(Self { args, interrupt: Interrupt::listen()?, first_losses, comparisons, failures })
    }

    pub(super) fn compare(&mut self, case: Case) -> Result<()> {
        self.record(case.subject.clone(), |recorder| recorder.measure(case))
    }

    /// Keeps the comparison that `measure` makes, or its failure.
    pub(super) fn record(
        &mut self,
        subject: Subject,
        measure: impl FnOnce(&mut Self) -> Result<Comparison>,
    ) -> Result<()> {
        let what = format!("{}: {} {}", subject.part, subject.work, subject.setting);
        eprintln!("{what}");
        match measure(self) {
            Ok(comparison) => {
                if let Some(path) = &self.args.results {
                    results::append(path, &comparison)?;
                }
                self.comparisons.push(comparison);
            }
            Err(error) => {
                ensure!(!self.interrupt.is_received(), "interrupted");
                eprintln!("  failed: {error:#}");
                self.failures.push(what);
            }
        }
        Ok(())
    }

    pub(super) fn take_turns(&self, programs: &mut [&mut Program], steps: u32) -> Result<Vec<Run>> {
        self.interrupt.defer(|interrupted| take_turns(programs, steps, interrupted))
    }

    fn measure(&mut self, mut case: Case) -> Result<Comparison> {
        let mut batches: Vec<&mut [Program]> =
            case.references.chunks_mut(self.args.peers_at_once as usize).collect();
        if batches.is_empty() {
            batches.push(&mut []);
        }
        let mut all_our_runs = Vec::new();
        let mut references = Vec::new();
        for batch in batches {
            let Runs { ours, theirs } = self.run_rounds(&mut case.ours, batch, case.steps)?;
            if matches!(case.losses, Losses::Agree(_)) {
                self.check_losses(&case.subject, case.losses, &ours[0], &ours)
                    .with_context(|| case.ours.name.clone())?;
            }
            for (program, runs) in batch.iter().zip(&theirs) {
                let name = &program.name;
                let reference = Reference::new(name, figures(runs), &turns(&ours), &turns(runs));
                eprintln!("  {:.2} of the time of {name}", reference.ratio.median);
                references.push(reference);
                self.check_losses(&case.subject, case.losses, &ours[0], runs)
                    .with_context(|| name.clone())?;
            }
            all_our_runs.extend(ours);
        }
        Ok(Comparison { subject: case.subject, figures: figures(&all_our_runs), references })
    }

    fn run_rounds(&self, ours: &mut Program, batch: &mut [Program], steps: u32) -> Result<Runs> {
        let theirs = batch.iter().map(|_| Vec::new()).collect();
        let mut runs = Runs { ours: Vec::new(), theirs };
        // In the middle, Meshloom's turn is closest to those of the others.
        let middle = batch.len() / 2;
        let mut programs: Vec<&mut Program> = batch.iter_mut().collect();
        programs.insert(middle, ours);
        for _ in 0..self.args.rounds.unwrap_or(1) {
            let mut round = self.take_turns(&mut programs, steps)?;
            runs.ours.push(round.remove(middle));
            for (theirs, run) in runs.theirs.iter_mut().zip(round) {
                theirs.push(run);
            }
        }
        Ok(runs)
    }

    fn check_losses(
        &mut self,
        subject: &Subject,
        losses: Losses,
        ours: &Run,
        runs: &[Run],
    ) -> Result<()> {
        let mut losses = losses;
        let mut expected = &ours.losses;
        if let Losses::Agree(tolerance) = losses {
            losses = Losses::Agree(self.args.tolerance.unwrap_or(tolerance));
            let key = format!("{}: {}", subject.title, subject.work);
            expected = self.first_losses.entry(key).or_insert_with(|| ours.losses.clone());
        }
        for run in runs {
            losses.check(&run.losses, expected)?;
        }
        Ok(())
    }
}

/// A run for each round, of Meshloom and of each reference in a batch.
struct Runs {
    ours: Vec<Run>,
    theirs: Vec<Vec<Run>>,
}

/// The times of all turns, round after round.
fn turns(runs: &[Run]) -> Vec<f64> {
    runs.iter().flat_map(|run| &run.seconds).copied().collect()
}

fn figures(runs: &[Run]) -> Figures {
    let median_of = |figure: fn(&Summary) -> Option<f64>| {
        let figures: Option<Vec<f64>> = runs.iter().map(|run| figure(&run.summary)).collect();
        figures.map(median)
    };
    Figures {
        seconds: median(turns(runs)),
        first_step_seconds: median_of(|summary| summary.first_step_seconds),
        compile_seconds: median_of(|summary| summary.compile_seconds),
        peak_mib: median_of(|summary| summary.peak_rss_mb),
    }
}
