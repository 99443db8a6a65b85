//! `cargo xtask python`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell;

/// Builds the PyTorch package into an environment under `target`, and runs its tests.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Build it with MPI, which takes Open MPI and libclang.
    #[arg(long)]
    pub(crate) mpi: bool,
    /// Further arguments for pytest, such as `-k pipeline`.
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    pub(crate) pytest: Vec<String>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let python = install(args.mpi)?;
    let mut pytest = Command::new(python);
    shell::run(
        pytest.current_dir("crates/python").args(["-m", "pytest", "-q", "-rs"]).args(&args.pytest),
    )
}

/// Installs the package as a user would, with what its tests need, and gives that Python.
pub(crate) fn install(with_mpi: bool) -> Result<PathBuf> {
    let folder = shell::target_folder()?.join("python");
    let python = folder.join("bin/python");
    if !python.exists() {
        shell::run(Command::new("python3").args(["-m", "venv"]).arg(&folder))?;
    }
    let pip = |arguments: &str| {
        let mut command = shell::without_package_variables(Command::new(&python));
        command.args(["-m", "pip", "install", "--quiet"]).args(arguments.split(' '));
        command
    };
    shell::run(&mut pip("--requirement crates/python/tests/requirements.txt"))?;
    let features = if with_mpi { "extension,mpi" } else { "extension" };
    let mut build = pip("--no-deps ./crates/python");
    shell::run(build.env("MATURIN_PEP517_ARGS", format!("--features {features}")))?;
    Ok(python)
}
