//! Builds or installs each program when it is first needed, and makes its command.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::peers::{Peer, Script};
use super::statistics::median;
use super::turns::Program;
use super::{Args, Layout};
use crate::shell::{self, cargo};

pub(super) struct Runner<'a> {
    pub(super) args: &'a Args,
    pub(super) target: PathBuf,
    meshloom: OnceCell<PathBuf>,
    probe: OnceCell<PathBuf>,
    peers_python: OnceCell<PathBuf>,
    package_python: OnceCell<PathBuf>,
}

impl<'a> Runner<'a> {
    pub(super) fn new(args: &'a Args) -> Result<Self> {
        let cell = |path: &Option<PathBuf>| path.clone().map_or_else(OnceCell::new, OnceCell::from);
        Ok(Self {
            args,
            target: shell::target_folder()?,
            meshloom: cell(&args.meshloom),
            probe: OnceCell::new(),
            peers_python: cell(&args.python),
            package_python: cell(&args.package_python),
        })
    }

    /// `meshloom` with the words of `arguments`.
    pub(super) fn command(&self, arguments: &str) -> Result<Command> {
        let path = once(&self.meshloom, || {
            shell::run(&mut cargo("build --release --package meshloom-cli"))?;
            Ok(self.target.join("release/meshloom"))
        })?;
        let mut command = Command::new(path);
        command.args(arguments.split_whitespace());
        Ok(command)
    }

    /// `xtask/probe` with the words of `arguments`.
    pub(super) fn probe(&self, name: &str, arguments: &str) -> Result<Program> {
        let path = once(&self.probe, || {
            // With the command among the packages, the crates get the features that it was built
            // with, and are not built again.
            let packages = "--package meshloom-cli --package xtask --features xtask/probe";
            shell::run(&mut cargo(&format!("build --release {packages} --example probe")))?;
            Ok(self.target.join("release/examples/probe"))
        })?;
        let mut command = Command::new(path);
        command.args(arguments.split_whitespace());
        Ok(Program { name: name.into(), command })
    }

    /// The Python that has the peers.
    pub(super) fn python(&self) -> Result<&Path> {
        once(&self.peers_python, || {
            let folder = self.target.join("peers");
            let python = folder.join("bin/python");
            if !python.exists() {
                shell::run(Command::new("python3").args(["-m", "venv"]).arg(folder))?;
            }
            let install = "-m pip install --quiet -r xtask/peers/requirements.txt";
            shell::run(Command::new(&python).args(install.split(' ')))?;
            Ok(python)
        })
    }

    /// The Python that has Meshloom's PyTorch package.
    pub(super) fn package_python(&self) -> Result<&Path> {
        once(&self.package_python, || crate::python::install(false))
    }

    /// Those of `peers` that can do the work, each with the flags `work`.
    pub(super) fn peers(
        &self,
        peers: &[Peer],
        script: Script,
        layout: Layout,
        work: &[String],
    ) -> Result<Vec<Program>> {
        let mut programs = Vec::new();
        for peer in peers.iter().filter(|peer| peer.can_run(script, layout)) {
            let mut program = peer.program(self.python()?, script, layout)?;
            program.command.args(work);
            programs.push(program);
        }
        Ok(programs)
    }

    /// The median step of `train` with each list of flags. Whole runs take turns, in every round.
    pub(super) fn step_seconds<const N: usize>(&self, flags: &[String; N]) -> Result<[f64; N]> {
        let mut times = [const { Vec::new() }; N];
        for _ in 0..self.args.rounds_of_whole_runs() {
            for (flags, times) in flags.iter().zip(&mut times) {
                let mut train = self.command(&format!("train --json {flags}"))?;
                times.push(figure(&mut train, "step_seconds")?);
            }
        }
        Ok(times.map(median))
    }
}

/// A number from the last line of a command's JSON.
pub(super) fn figure(command: &mut Command, key: &str) -> Result<f64> {
    let output = shell::output(command)?;
    let summary: Value = serde_json::from_str(output.lines().last().unwrap_or_default())?;
    summary[key].as_f64().with_context(|| format!("the command printed no `{key}`"))
}

/// `--model` with its value, which may have spaces, and then the words of `flags`.
pub(super) fn model_flags(model: &str, flags: &str) -> Vec<String> {
    ["--model", model].into_iter().chain(flags.split_whitespace()).map(String::from).collect()
}

fn once(cell: &OnceCell<PathBuf>, make: impl FnOnce() -> Result<PathBuf>) -> Result<&Path> {
    if let Some(path) = cell.get() {
        return Ok(path);
    }
    let path = make()?;
    Ok(cell.get_or_init(|| path))
}
