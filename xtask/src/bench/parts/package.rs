//! Training through the PyTorch package.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::Part;
use crate::bench::compare::{Case, Recorder};
use crate::bench::losses::{self, Losses};
use crate::bench::peers::Script;
use crate::bench::results::Subject;
use crate::bench::runners::{Runner, model_flags};
use crate::bench::training::Training;
use crate::bench::turns::Program;
use crate::bench::{Dtype, GPT2, Layout, SMOLLM2, name};

const TRANSFORMERS: [&str; 3] =
    ["google-bert/bert-base-uncased", "google-t5/t5-small", "google/vit-base-patch16-224"];
const RESNET: &str = "microsoft/resnet-50";

/// What the package adds to the time and memory of a language model's step.
pub(super) fn against_command(runner: &Runner<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
    let args = runner.args;
    // This part has no peers, so `--python` may name the package's environment.
    let python = match (&args.package_python, &args.python) {
        (None, Some(python)) => python,
        _ => runner.package_python()?,
    };
    let layouts = [Layout::Single, Layout::Data, Layout::Fsdp, Layout::Stage];
    for model in args.language_models_or(&[GPT2, SMOLLM2]) {
        for layout in args.layouts_among(&layouts) {
            let work = Training::new(args, model, layout);
            let title = "The PyTorch package, against `meshloom train`";
            recorder.compare(Case {
                subject: Part::Package.subject(title, model, work.setting()),
                ours: package(python, "package_train.py", layout, &work.flags()),
                references: vec![work.meshloom(runner, "the command")?],
                steps: work.steps,
                losses: Losses::Agree(losses::F32),
            })?;
        }
    }
    Ok(())
}

pub(super) fn transformers(runner: &Runner<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
    let args = runner.args;
    let batch = args.batch.unwrap_or(8);
    for &dtype in &args.dtypes {
        let title = format!("Transformers in {} through the package, against PyTorch", name(dtype));
        for model in args.models_or(&TRANSFORMERS) {
            let mut setting = format!("batch {batch}");
            if let Some(seq) = args.seq {
                setting += &format!(" × {seq}");
            }
            let subject = Part::Transformers.subject(&title, model, setting);
            let subject = Subject { target: Some(0.75), ..subject };
            let task = Task { subject, layout: Layout::Single, batch, dtype };
            recorder.compare(task.case(runner)?)?;
        }
    }
    Ok(())
}

pub(super) fn resnet(runner: &Runner<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
    let args = runner.args;
    let batch = args.batch.unwrap_or(16);
    for model in args.models_or(&[RESNET]) {
        for layout in args.layouts_among(&[Layout::Single, Layout::Data]) {
            let title = "ResNet in f32 through the package, against PyTorch";
            let setting = format!("{}, {batch} × {} px", name(layout), args.side);
            let target = Some(if layout == Layout::Single { 1.0 } else { 0.8 });
            let subject = Subject { target, ..Part::Resnet.subject(title, model, setting) };
            recorder.compare(Task { subject, layout, batch, dtype: Dtype::F32 }.case(runner)?)?;
        }
    }
    Ok(())
}

/// The work of `xtask/peers/tasks.py`, on the model that the subject names.
struct Task {
    subject: Subject,
    layout: Layout,
    batch: u32,
    dtype: Dtype,
}

impl Task {
    fn case(self, runner: &Runner<'_>) -> Result<Case> {
        let args = runner.args;
        let Self { subject, layout, batch, dtype } = self;
        let steps = args.steps();
        let sizes =
            format!("--batch {batch} --seq {} --side {}", args.seq.unwrap_or(128), args.side);
        let flags = format!("--steps {steps} {sizes} --dtype {}", name(dtype));
        let flags = model_flags(&subject.work, &flags);
        let tolerance = if dtype == Dtype::F32 { losses::F32_LOOSE } else { losses::BF16 };
        Ok(Case {
            subject,
            ours: package(runner.package_python()?, "package_task.py", layout, &flags),
            references: runner.peers(&args.peers_or_all(), Script::Task, layout, &flags)?,
            steps,
            losses: Losses::Agree(tolerance),
        })
    }
}

fn package(python: &Path, script: &str, layout: Layout, flags: &[String]) -> Program {
    let mut command = Command::new(python);
    command.arg(format!("xtask/peers/{script}")).args(["--layout", &name(layout)]).args(flags);
    Program { name: "the package".into(), command }
}
