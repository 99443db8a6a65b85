//! `cargo xtask test`.

use anyhow::Result;

use crate::plugins;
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
    let fetched = plugins::run(&plugins::Args { all: args.all });
    let has_plugin = fetched.is_ok();
    match fetched {
        Err(error) if !args.all => eprintln!("The tests of `xla-cpu` will be skipped: {error:#}"),
        fetched => fetched?,
    }
    let (features, ignored) = if args.all { ("--all-features", "all") } else { ("", "default") };
    let tests = format!("nextest run --workspace {features} --run-ignored {ignored}");
    shell::run(cargo(&tests).args(&args.nextest))?;
    // These are marked as ignored, so that a run without the plugin shows them as skipped.
    if has_plugin && !args.all && args.nextest.is_empty() {
        shell::run(&mut cargo("nextest run --workspace --run-ignored only xla_cpu_"))?;
    }
    if args.nextest.is_empty() {
        shell::run(&mut cargo(&format!("test --doc --workspace {features}")))?;
    }
    Ok(())
}
