//! StableHLO programs on one CPU device, against XLA through JAX.

use std::fs;

use anyhow::{Context, Result, ensure};

use super::Part;
use crate::bench::Layout;
use crate::bench::compare::{Case, Recorder};
use crate::bench::losses::{self, Losses};
use crate::bench::peers::Script;
use crate::bench::results::Subject;
use crate::bench::runners::Runner;

pub(super) fn run(runner: &Runner<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
    let args = runner.args;
    let given = args.programs.as_ref().context("the part `programs` needs --programs")?;
    let mut paths = Vec::new();
    if given.is_file() {
        paths.push(given.clone());
    } else {
        for entry in
            fs::read_dir(given).with_context(|| format!("cannot read {}", given.display()))?
        {
            paths.push(entry?.path());
        }
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "mlir"));
        paths.sort();
    }
    ensure!(!paths.is_empty(), "{} has no .mlir file", given.display());

    let steps = args.steps();
    for path in paths {
        let flags = [format!("--steps={steps}"), path.to_string_lossy().into()];
        let mut ours = runner.probe("meshloom", "program")?;
        ours.command.args(&flags);
        let work = path.file_stem().unwrap_or_default().to_string_lossy();
        let subject =
            Part::Programs.subject("StableHLO programs, against XLA", &work, String::new());
        let peers = args.peers_or_all();
        recorder.compare(Case {
            subject: Subject { target: Some(2.0), ..subject },
            ours,
            references: runner.peers(&peers, Script::StableHlo, Layout::Single, &flags)?,
            steps,
            // Here the loss is a checksum of the results.
            losses: Losses::Agree(losses::F32_LOOSE),
        })?;
    }
    Ok(())
}
