//! The project's own chores: `cargo xtask --help`.

mod bench;
mod downstream;
mod hardware;
mod memcheck;
mod plugins;
mod python;
mod shell;
mod test;
mod tidy;

use std::process::ExitCode;

use clap::Parser;

/// The project's own chores.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    Test(test::Args),
    Python(python::Args),
    Bench(Box<bench::Args>),
    Memcheck(memcheck::Args),
    Plugins(plugins::Args),
    Hardware(hardware::Args),
    /// Checks the crates' order against docs/architecture.md, unused dependencies, and the docs' links.
    Tidy,
    /// Uses the crates from outside the checkout: from git (the last commit), as packages, and installed.
    Downstream,
}

fn main() -> ExitCode {
    let result = run().inspect_err(|error| eprintln!("error: {error:#}"));
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run() -> anyhow::Result<()> {
    std::env::set_current_dir(shell::root())?;
    match Task::parse() {
        Task::Plugins(args) => plugins::run(&args),
        Task::Bench(args) => bench::run(&args),
        Task::Hardware(args) => hardware::run(&args),
        Task::Test(args) => test::run(&args),
        Task::Python(args) => python::run(&args),
        Task::Memcheck(args) => memcheck::run(&args),
        Task::Tidy => tidy::run(),
        Task::Downstream => downstream::run(),
    }
}
