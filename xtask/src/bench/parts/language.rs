//! Training steps of language models with `meshloom train`.

use anyhow::Result;
use clap::ValueEnum;

use super::{NEAR_THE_LIMIT, Part};
use crate::bench::compare::{Case, Recorder};
use crate::bench::losses::{self, Losses};
use crate::bench::peers::Library;
use crate::bench::results::Subject;
use crate::bench::runners::{Runner, figure};
use crate::bench::training::Training;
use crate::bench::{GPT2, Layout, SMOLLM2, STACKED};

pub(super) fn steps(runner: &Runner<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
    let args = runner.args;
    for model in args.models_or(&[GPT2, SMOLLM2, STACKED]) {
        for layout in args.layouts_among(Layout::value_variants()) {
            if model == STACKED && !matches!(layout, Layout::Single | Layout::Tensor) {
                continue;
            }
            let work = Training::new(args, model, layout);
            let target = match layout {
                _ if model == STACKED => 0.95,
                Layout::Single => 0.85,
                _ => 0.75,
            };
            let title = "Training in f32, against the fastest peer";
            recorder.compare(Case {
                subject: subject(Part::Steps, title, &work, target),
                ours: work.meshloom(runner, "meshloom")?,
                references: runner.peers(&args.peers, work.script(), layout, &work.flags())?,
                steps: work.steps,
                losses: Losses::Agree(losses::F32),
            })?;
        }
    }
    Ok(())
}

pub(super) fn peak(runner: &Runner<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
    for model in runner.args.language_models_or(&[GPT2]) {
        let work = Training::new(runner.args, model, Layout::Single);
        let Training { batch, seq, steps, .. } = work;
        let flags = format!("--mesh data=1 --batch {batch} --seq {seq} --dropout 0 --clip 0");
        let mut plan = runner.command(&format!("plan --json {flags} --model"))?;
        let flops = figure(plan.arg(model), "flops_per_device")?;
        let title = "Training in f32, against its arithmetic at the machine's peak";
        let peak = format!("multiply {flops} --steps {steps}");
        recorder.compare(Case {
            subject: Subject {
                is_limit: true,
                ..subject(Part::Peak, title, &work, NEAR_THE_LIMIT)
            },
            ours: work.meshloom(runner, "meshloom")?,
            references: vec![runner.probe("the peak", &peak)?],
            steps,
            losses: Losses::Unrelated,
        })?;
    }
    Ok(())
}

pub(super) fn bf16(runner: &Runner<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
    let args = runner.args;
    let has_instructions = has_bf16_instructions();
    let mut peers = args.peers.clone();
    peers.retain(|peer| peer.library != Library::Jax);
    for model in args.language_models_or(&[GPT2, SMOLLM2]) {
        for layout in args.layouts_or_single() {
            let work = Training::new(args, model, layout);
            let case = |subject, references, losses| -> Result<Case> {
                let mut ours = work.meshloom(runner, "meshloom")?;
                ours.command.args(["--dtype", "bf16"]);
                Ok(Case { subject, ours, references, steps: work.steps, losses })
            };

            let title = "Training in bf16, against Meshloom in f32";
            let target = if has_instructions { 0.65 } else { 1.05 };
            let in_f32 = vec![work.meshloom(runner, "f32")?];
            // An update below a weight's last bf16 digit shows at once in f32, and only later in
            // mixed precision. So the later losses are compared with autocast's alone.
            let losses = Losses::StartAlike(losses::BF16);
            recorder.compare(case(subject(Part::Bf16, title, &work, target), in_f32, losses)?)?;

            let flags = [work.flags(), vec!["--dtype=bf16".into()]].concat();
            let references = runner.peers(&peers, work.script(), layout, &flags)?;
            // PyTorch's pipeline runs only in f32.
            if !references.is_empty() && layout != Layout::Stage {
                let title = "Training in bf16, against PyTorch's autocast";
                let mut subject = Part::Bf16.subject(title, model, work.setting());
                subject.target = has_instructions.then_some(0.65);
                recorder.compare(case(subject, references, Losses::Agree(losses::BF16))?)?;
            }
        }
    }
    Ok(())
}

pub(super) fn dropout(runner: &Runner<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
    let args = runner.args;
    for model in args.language_models_or(&[GPT2]) {
        for layout in args.layouts_or_single() {
            let mut works = vec![Training::new(args, model, layout)];
            if args.batch.is_none() && args.seq.is_none() && layout == Layout::Single {
                // Attention's dropout grows with the square of the length.
                works.push(Training { batch: 1, seq: 1024, ..Training::new(args, model, layout) });
            }
            for work in works {
                let title = "Training with dropout, against without";
                recorder.compare(Case {
                    subject: subject(Part::Dropout, title, &work, 1.1),
                    ours: work.meshloom_with_dropout(runner, "meshloom")?,
                    references: vec![work.meshloom(runner, "no dropout")?],
                    steps: work.steps,
                    losses: Losses::Differ,
                })?;
            }
        }
    }
    Ok(())
}

pub(super) fn lora(runner: &Runner<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
    let args = runner.args;
    for model in args.language_models_or(&[SMOLLM2]) {
        for layout in args.layouts_or_single() {
            let work = Training::new(args, model, layout);
            let mut ours = work.meshloom(runner, "meshloom")?;
            ours.command.args(["--lora", "16"]);
            recorder.compare(Case {
                subject: subject(Part::Lora, "LoRA of rank 16, against a full step", &work, 0.75),
                ours,
                references: vec![work.meshloom(runner, "a full step")?],
                steps: work.steps,
                // New adapters add nothing.
                losses: Losses::StartAlike(losses::F32),
            })?;
        }
    }
    Ok(())
}

fn subject(part: Part, title: &str, work: &Training<'_>, target: f64) -> Subject {
    Subject { target: Some(target), ..part.subject(title, work.model, work.setting()) }
}

/// By the names that Linux gives them on x86 and on Arm.
fn has_bf16_instructions() -> bool {
    let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpu.split_whitespace().any(|flag| matches!(flag, "avx512_bf16" | "amx_bf16" | "bf16"))
}
