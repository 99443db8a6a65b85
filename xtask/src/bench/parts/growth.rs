//! How a step's time and memory grow with the number of devices.

use anyhow::Result;

use super::Part;
use crate::bench::compare::{Case, Recorder};
use crate::bench::losses::Losses;
use crate::bench::results::Subject;
use crate::bench::runners::Runner;
use crate::bench::turns::Program;

const FEW: u32 = 64;
const MANY: u32 = 512;

pub(super) fn run(runner: &Runner<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
    let steps = runner.args.steps();
    // Each device has one short row of the built-in model, so the arithmetic grows linearly, and
    // hides little of the collectives.
    let train = |devices: u32| -> Result<Program> {
        let name = format!("fsdp={devices}");
        let work = format!("--data synthetic --batch {devices} --seq 8 --steps {steps}");
        let command = runner.command(&format!("train --json --mesh {name} {work}"))?;
        Ok(Program { name, command })
    };
    let title = format!("Growth from {FEW} to {MANY} devices, with one row a device");
    let subject = Part::Growth.subject(&title, "built-in model", format!("fsdp={MANY}"));
    recorder.compare(Case {
        subject: Subject { target: Some(f64::from(MANY / FEW)), ..subject },
        ours: train(MANY)?,
        references: vec![train(FEW)?],
        steps,
        losses: Losses::Unrelated,
    })
}
