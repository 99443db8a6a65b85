//! The table of results, in Markdown.

use std::fmt;

use anyhow::{Result, ensure};

use super::runners::Run;
use super::{Layout, Peer, median, name};

/// Runs are compared over this many steps, after which rounding has been amplified too far.
const COMPARED_STEPS: usize = 5;
/// The relative error that another order of summation in `f32` may cause within those steps.
const TOLERANCE: f64 = 2e-4;

#[derive(Default)]
pub(super) struct Report(Vec<Row>);

/// The rounds of one program on one model in one layout.
struct Row {
    model: String,
    layout: Layout,
    peer: Option<Peer>,
    runs: Vec<Run>,
}

impl Report {
    pub(super) fn add(&mut self, model: &str, layout: Layout, peer: Option<Peer>, run: Run) {
        let is_its_row =
            |row: &&mut Row| row.model == model && row.layout == layout && row.peer == peer;
        match self.0.iter_mut().find(is_its_row) {
            Some(row) => row.runs.push(run),
            None => self.0.push(Row { model: model.into(), layout, peer, runs: vec![run] }),
        }
    }

    /// Checks that all runs of each model did the same work.
    pub(super) fn check_losses(&self) -> Result<()> {
        let mut worst: f64 = 0.0;
        for rows in self.0.chunk_by(|a, b| a.model == b.model) {
            let expected = &rows[0].runs[0].losses;
            for row in rows {
                worst = worst.max(row.check_losses(expected)?);
            }
        }
        println!(
            "\nThe first {COMPARED_STEPS} losses of each model's runs agree within {worst:.1e} of their size."
        );
        Ok(())
    }
}

impl Row {
    /// The largest relative error of any run's first losses, which must be within the tolerance.
    fn check_losses(&self, expected: &[f64]) -> Result<f64> {
        let mut worst: f64 = 0.0;
        for run in &self.runs {
            for (step, (got, expected)) in (1..=COMPARED_STEPS).zip(run.losses.iter().zip(expected))
            {
                let error = (got / expected - 1.0).abs();
                ensure!(
                    error <= TOLERANCE,
                    "{}, {}, {}: loss {step} is {got}, not {expected}",
                    self.model,
                    name(self.layout),
                    self.who()
                );
                worst = worst.max(error);
            }
        }
        Ok(worst)
    }

    fn who(&self) -> String {
        self.peer.map_or("meshloom".into(), name)
    }

    fn median(&self, figure: fn(&Run) -> f64) -> f64 {
        median(self.runs.iter().map(figure))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "| Model | Layout | Program | Step (s) | Spread | First step (s) | Compile (s) | Peak (MiB) | Time ratio | Memory ratio |"
        )?;
        writeln!(f, "|---|---|---|--:|--:|--:|--:|--:|--:|--:|")?;
        let step: fn(&Run) -> f64 = |run| run.step_seconds;
        let first: fn(&Run) -> f64 = |run| run.first_step_seconds;
        let memory: fn(&Run) -> f64 = |run| run.peak_rss_mb;
        for rows in self.0.chunk_by(|a, b| a.model == b.model && a.layout == b.layout) {
            for row in rows {
                // Meshloom against the best of its peers.
                let ratio = |figure| {
                    if row.peer.is_some() {
                        return String::new();
                    }
                    let peers = rows.iter().filter(|other| other.peer.is_some());
                    let best = peers.map(|other| other.median(figure)).min_by(f64::total_cmp);
                    best.map_or(String::new(), |best| format!("{:.2}", row.median(figure) / best))
                };
                let compile = row.runs[0]
                    .compile_seconds
                    .map(|_| row.median(|run| run.compile_seconds.unwrap_or(0.0)));
                let steps = || row.runs.iter().map(step);
                let spread = steps().fold(0.0, f64::max) - steps().fold(f64::INFINITY, f64::min);
                let cells = [
                    row.model.clone(),
                    name(row.layout),
                    row.who(),
                    format!("{:.4}", row.median(step)),
                    format!("{:.0}%", 100.0 * spread / row.median(step)),
                    format!("{:.2}", row.median(first)),
                    compile.map_or(String::new(), |seconds| format!("{seconds:.2}")),
                    format!("{:.0}", row.median(memory)),
                    ratio(step),
                    ratio(memory),
                ];
                writeln!(f, "| {} |", cells.join(" | "))?;
            }
        }
        Ok(())
    }
}
