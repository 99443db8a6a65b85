//! `cargo xtask test`.

use anyhow::Result;

use crate::shell::{self, cargo};

/// Runs the tests and the doctests, and installs nextest first if it is missing.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Also run the tests that need Open MPI, a PJRT plugin or a download.
    #[arg(long)]
    all: bool,
    /// Further arguments for `cargo nextest run`, such as part of a test's name.
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    nextest: Vec<String>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    if shell::output(&mut cargo("nextest --version")).is_err() {
        eprintln!("Installing cargo-nextest; this happens once.");
        shell::run(&mut cargo("install --locked --debug cargo-nextest"))?;
    }
    let (features, ignored) = if args.all { ("--all-features", "all") } else { ("", "default") };
    let tests = format!("nextest run --workspace {features} --run-ignored {ignored}");
    shell::run(cargo(&tests).args(&args.nextest))?;
    if args.nextest.is_empty() {
        shell::run(&mut cargo(&format!("test --doc --workspace {features}")))?;
    }
    Ok(())
}
