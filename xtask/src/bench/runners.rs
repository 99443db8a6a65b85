//! Starts Meshloom and its peers on the same work.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Args, Layout, Peer, STACKED, median, name};
use crate::shell::{self, cargo};

/// What one training run measured.
pub(super) struct Run {
    pub step_seconds: f64,
    pub first_step_seconds: f64,
    /// The peers do not tell this apart from their first step.
    pub compile_seconds: Option<f64>,
    pub peak_rss_mb: f64,
    pub losses: Vec<f64>,
}

pub(super) struct Runner<'a> {
    pub(super) args: &'a Args,
    pub(super) target: PathBuf,
    python: PathBuf,
}

impl<'a> Runner<'a> {
    /// Builds Meshloom, and installs the peers if they are wanted and no Python was named.
    pub(super) fn set_up(args: &'a Args) -> Result<Self> {
        shell::run(&mut cargo("build --release --package meshloom-cli"))?;
        let target = shell::target_folder()?;
        let python = args.python.clone().unwrap_or_else(|| target.join("peers/bin/python"));
        if !args.peers.is_empty() && args.python.is_none() {
            if !python.exists() {
                shell::run(Command::new("python3").args(["-m", "venv"]).arg(target.join("peers")))?;
            }
            shell::run(
                Command::new(&python)
                    .args("-m pip install --quiet -r xtask/peers/requirements.txt".split(' ')),
            )?;
        }
        Ok(Self { args, target, python })
    }

    /// Runs a peer, or Meshloom for none. There is no result if the peer lacks the layout.
    pub(super) fn run(
        &self,
        model: &str,
        layout: Layout,
        peer: Option<Peer>,
    ) -> Result<Option<Run>> {
        let command = match peer {
            Some(peer) => self.peer(peer, model, layout),
            None => Some(self.meshloom(model, layout)),
        };
        command.map(|command| self.measure(command, model)).transpose()
    }

    fn measure(&self, mut command: Command, model: &str) -> Result<Run> {
        let Args { steps, batch, seq, .. } = *self.args;
        let work = match model {
            STACKED => format!("--steps {} --batch 64 --seq 2 --lr 0.1", steps.unwrap_or(30)),
            _ => format!("--steps {} --batch {batch} --seq {seq} --lr 1e-4", steps.unwrap_or(6)),
        };
        let output = shell::output(command.args(["--model", model]).args(work.split(' ')));
        // Each run of `torch.compile` must do all of its compiling.
        let _ = std::fs::remove_dir_all(self.inductor_cache());
        parse(&output?).with_context(|| format!("{command:?} printed no result"))
    }

    fn meshloom(&self, model: &str, layout: Layout) -> Command {
        let mesh = match layout {
            Layout::Single => "data=1".into(),
            Layout::Stage => {
                format!("stage=2 --schedule zero-bubble --microbatches {}", self.args.batch.min(4))
            }
            axis => format!("{}=2", name(axis)),
        };
        let work = match model {
            STACKED => "--optimizer sgd --weight-decay 0",
            _ => {
                "--optimizer adamw --weight-decay 0.01 --data synthetic --order sequential --dropout 0"
            }
        };
        self.command(&format!("train --json --clip 0 --lr-schedule constant {work} --mesh {mesh}"))
    }

    /// The same work as [`run`](Self::run) gives the command, through the PyTorch package in `python`.
    pub(super) fn run_package(&self, python: &Path, model: &str, layout: Layout) -> Result<Run> {
        let mut command = Command::new(python);
        command.arg("xtask/peers/package_train.py").args(["--layout", &name(layout)]);
        self.measure(command, model)
    }

    /// `meshloom` with the words of `arguments`.
    pub(super) fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(self.target.join("release/meshloom"));
        command.args(arguments.split_whitespace());
        command
    }

    /// The median step of `train` with each list of flags. They take turns, in every round.
    pub(super) fn step_seconds<const N: usize>(&self, flags: &[String; N]) -> Result<[f64; N]> {
        let mut times = [const { Vec::new() }; N];
        for _ in 0..self.args.rounds {
            for (flags, times) in flags.iter().zip(&mut times) {
                let mut train = self.command(&format!("train --json {flags}"));
                times.push(figure(&mut train, "step_seconds")?);
            }
        }
        Ok(times.map(median))
    }

    pub(super) fn python(&self) -> Command {
        Command::new(&self.python)
    }

    fn peer(&self, peer: Peer, model: &str, layout: Layout) -> Option<Command> {
        let mut command = self.python();
        // Both peers map large buffers afresh at every step, which huge pages make cheaper.
        let tunables =
            std::env::var_os("GLIBC_TUNABLES").unwrap_or_else(|| "glibc.malloc.hugetlb=1".into());
        command
            .env("GLIBC_TUNABLES", tunables)
            .env("TORCHINDUCTOR_CACHE_DIR", self.inductor_cache());
        match (peer, layout) {
            (Peer::Jax, Layout::Stage) => return None,
            (Peer::Jax, _) | (_, Layout::Single) => {}
            (Peer::TorchCompile, _) => return None,
            (Peer::Torch, _) => {
                command.args("-m torch.distributed.run --nnodes 1 --nproc-per-node 2 --master-addr 127.0.0.1".split(' '));
                command.envs([("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")]);
            }
        }
        let library = if peer == Peer::Jax { "jax" } else { "torch" };
        let job = if model == STACKED { "linear" } else { "train" };
        let layout = match layout {
            Layout::Single => "single",
            Layout::Data => "dp",
            Layout::Fsdp => "fsdp",
            Layout::Tensor => "tp",
            Layout::Stage => "pp",
        };
        command.arg(format!("xtask/peers/{library}_{job}.py")).args(["--layout", layout]);
        if peer == Peer::TorchCompile {
            command.arg("--compile");
        }
        Some(command)
    }

    fn inductor_cache(&self) -> PathBuf {
        self.target.join("inductor-cache")
    }
}

/// A number from the last line of a command's JSON.
pub(super) fn figure(command: &mut Command, key: &str) -> Result<f64> {
    let output = shell::output(command)?;
    let summary: Value = serde_json::from_str(output.lines().last().unwrap_or_default())?;
    summary[key].as_f64().with_context(|| format!("the command printed no `{key}`"))
}

/// Meshloom prints a line for each step and then a summary. The peers print only a summary.
fn parse(output: &str) -> Option<Run> {
    let lines: Vec<Value> =
        output.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let summary = lines.last()?;
    let losses: Option<_> = match summary["losses"].as_array() {
        Some(losses) => losses.iter().map(Value::as_f64).collect(),
        None => lines
            .iter()
            .filter(|line| line.get("step").is_some())
            .map(|line| line["loss"].as_f64())
            .collect(),
    };
    Some(Run {
        step_seconds: summary["step_seconds"].as_f64()?,
        first_step_seconds: summary["first_step_seconds"].as_f64()?,
        compile_seconds: summary["compile_seconds"].as_f64(),
        peak_rss_mb: summary["peak_rss_mb"].as_f64()?,
        losses: losses.filter(|losses: &Vec<_>| !losses.is_empty())?,
    })
}
