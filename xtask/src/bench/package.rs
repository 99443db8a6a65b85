//! What the PyTorch package adds to a step's time and memory.

use anyhow::{Context, Result, ensure};

use super::runners::{Run, Runner};
use super::{Layout, STACKED, median, name};

/// How far the two programs' losses may be apart.
const TOLERANCE: f64 = 2e-3;

pub(super) fn run(runner: &Runner<'_>) -> Result<()> {
    let args = runner.args;
    let python = args.python.clone().map_or_else(|| crate::python::install(false), Ok)?;
    println!(
        "| Model | Layout | Step (s) | The command's (s) | Ratio | Peak (MiB) | The command's (MiB) | Ratio |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|--:|");
    for model in args.models.iter().filter(|model| *model != STACKED) {
        for &layout in args.layouts.iter().filter(|&&layout| layout != Layout::Tensor) {
            let mut package = Vec::new();
            let mut command = Vec::new();
            for _ in 0..args.rounds {
                package.push(runner.run_package(&python, model, layout)?);
                command.push(
                    runner.run(model, layout, None)?.context("the command has every layout")?,
                );
            }
            for (found, expected) in package[0].losses.iter().zip(&command[0].losses) {
                ensure!((found - expected).abs() < TOLERANCE, "a loss is {found}, not {expected}");
            }
            let compare = |figure: fn(&Run) -> f64, digits: usize| {
                let [ours, theirs] =
                    [&package, &command].map(|runs| median(runs.iter().map(figure)));
                format!("{ours:.digits$} | {theirs:.digits$} | {:.2}", ours / theirs)
            };
            let time = compare(|run| run.step_seconds, 2);
            let memory = compare(|run| run.peak_rss_mb, 0);
            println!("| {model} | {} | {time} | {memory} |", name(layout));
        }
    }
    Ok(())
}
