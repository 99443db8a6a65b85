//! `cargo xtask memcheck`.

use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{self, cargo};

/// Runs the tests of the crates that have `unsafe` code under valgrind. It takes several minutes.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Further arguments for `cargo nextest run`, such as part of a test's name.
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    nextest: Vec<String>,
}

/// The crates with `unsafe` code, and the tests that give the CPU backend the oddest programs.
/// valgrind 3.19 takes NaN as unequal to zero in an ordered comparison, which fails the test of `sign`.
const TESTS: &str = "(package(meshloom-kernels) + package(meshloom-backend-cpu) \
    + package(meshloom-pjrt) + package(meshloom-mpi) + package(meshloom-checkpoint) \
    + test(extreme_strides) + test(sixteen_bit_floats)) - test(every_unary_op_on_every_type)";

/// Leaks are not looked for: plugins, and the environment that is made for them, stay on purpose.
const RUNNER: &str = "target.'cfg(all())'.runner = \
    ['valgrind', '--quiet', '--error-exitcode=99', '--leak-check=no', '--fair-sched=yes']";

pub(crate) fn run(args: &Args) -> Result<()> {
    shell::output(Command::new("valgrind").arg("--version")).context("install valgrind first")?;
    let mut tests = cargo("nextest run --workspace --no-fail-fast");
    shell::run(tests.args(["--config", RUNNER, "--filterset", TESTS]).args(&args.nextest))
}
