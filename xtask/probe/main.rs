//! What `cargo xtask bench` times beside the `meshloom` command: a StableHLO program that is called
//! again and again, and the machine's limits.
//!
//! Like every program of the benchmark, it prints a line of JSON after each step. A step repeats
//! the work for about a quarter of a second, and its line says how often.

mod limits;
mod program;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Parser, Subcommand};
use serde_json::json;

/// Long enough that stopping and continuing the process is lost in it.
const STEP: Duration = Duration::from_millis(250);

#[derive(Parser)]
struct Args {
    /// How many steps to run, the first included.
    #[arg(long, global = true, default_value_t = 10)]
    steps: usize,
    #[command(subcommand)]
    work: Work,
}

#[derive(Subcommand)]
enum Work {
    /// Calls `main` of a StableHLO program on one CPU device.
    Program { path: PathBuf },
    /// Does this many floating-point operations, as fused multiply-adds on registers.
    Multiply { flops: f64 },
    /// Reads this many bytes from memory.
    Read { bytes: f64 },
}

fn main() -> Result<()> {
    let args = Args::parse();
    match args.work {
        Work::Program { path } => program::run(&path, args.steps),
        Work::Multiply { flops } => limits::multiply(flops, args.steps),
        Work::Read { bytes } => limits::read(bytes, args.steps),
    }
}

/// Runs the steps. `call` returns how many times it did the work, which may be a fraction. The
/// first line has the `checksum` in the place of a loss.
fn repeat(
    steps: usize,
    checksum: Option<f64>,
    mut call: impl FnMut() -> Result<f64>,
) -> Result<()> {
    // Only the first step may look at the clock, which runs on while the process is stopped.
    let start = Instant::now();
    let mut calls = 0;
    let mut repeats = 0.0;
    while start.elapsed() < STEP {
        repeats += call()?;
        calls += 1;
    }
    println!("{}", json!({ "step": 1, "repeats": repeats, "loss": checksum }));
    for step in 2..=steps {
        let mut repeats = 0.0;
        for _ in 0..calls {
            repeats += call()?;
        }
        println!("{}", json!({ "step": step, "repeats": repeats }));
    }
    Ok(())
}
