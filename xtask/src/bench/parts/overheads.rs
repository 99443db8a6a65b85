//! What surrounds the arithmetic: a cached call, many devices, and reading text.

use std::process::Command;

use anyhow::Result;

use crate::bench::STACKED;
use crate::bench::peers::Library;
use crate::bench::runners::Runner;
use crate::shell::{self, cargo};

pub(super) fn run(runner: &Runner<'_>) -> Result<()> {
    for _ in 0..runner.args.rounds_of_whole_runs() {
        shell::run(&mut cargo("run --quiet --release --package meshloom --example dispatch"))?;
        if runner.args.peers.iter().any(|peer| peer.library == Library::Jax) {
            shell::run(Command::new(runner.python()?).arg("xtask/peers/jax_dispatch.py"))?;
        }
    }
    let steps = [2, 8].map(|count| format!("--model {STACKED} --steps 40 --mesh tensor={count}"));
    let [two, eight] = runner.step_seconds(&steps)?;
    println!(
        "{STACKED}: {two:.4} s on 2 devices, {eight:.4} s on 8, {:.2} times as long",
        eight / two
    );
    let mut load = cargo("run --quiet --release --package meshloom-train --example load_text --");
    shell::run(load.args(["openai-community/gpt2", "LICENSE-APACHE"]))
}
