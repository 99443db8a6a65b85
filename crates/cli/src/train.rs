//! `meshloom train`.

use std::mem::ManuallyDrop;
use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressDrawTarget, ProgressStyle};
use meshloom::Runtime;
use meshloom::mesh::MeshShape;
use meshloom::train::data::Order;
use meshloom::train::{
    Dataset, ModelSource, Recipe, Resumed, StepReport, StopSignals, Summary, Trainer, axis_traffic,
};
use serde_json::json;

use crate::exit::{is_silent, note, print};
use crate::flags::{BackendFlags, MeshFlags, SearchFlags};
use crate::recipe::StepFlags;

/// Train or fine-tune a model on a mesh
///
/// The names of the mesh's axes choose the layout: `data`, `fsdp`, `tensor`, `sequence` and
/// `stage`. SIGINT, SIGTERM, SIGUSR1, SIGHUP and a closed standard output end the run after the
/// current step, which is saved. Under mpirun send SIGUSR1, as the others leave no time to save.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  meshloom train\n  \
    meshloom train --model HuggingFaceTB/SmolLM2-135M --data notes.txt --mesh fsdp=2,tensor=2\n  \
    meshloom train --mesh stage=2 --microbatches 4 --checkpoint-dir runs/first --resume")]
pub(crate) struct Args {
    #[command(flatten)]
    mesh: MeshFlags,
    #[command(flatten)]
    step: StepFlags,
    #[command(flatten)]
    run: RunFlags,
    #[command(flatten)]
    search: SearchFlags,
    #[command(flatten)]
    backend: BackendFlags,
}

/// What matters to a run, and not to the program of its step.
#[derive(clap::Args)]
#[command(next_help_heading = "Run")]
pub(crate) struct RunFlags {
    /// Ignore the model's weights, and draw new ones
    #[arg(long)]
    from_scratch: bool,
    /// Token ids (.npy, .bin), JSON Lines (.jsonl), any text, or `synthetic` [default: built-in text]
    #[arg(long, value_name = "FILE|synthetic")]
    data: Option<PathBuf>,
    /// The order of the rows [default: shuffled, and sequential for `synthetic`]
    #[arg(long)]
    order: Option<RowOrder>,
    /// The steps of the run, resumed ones included [default: 100]
    #[arg(long)]
    steps: Option<usize>,
    /// Decides the initial weights, the order of the rows and the dropout masks
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The highest learning rate [default: 1e-4]
    #[arg(long, value_name = "RATE")]
    lr: Option<f64>,
    /// How the rate changes after the warm-up
    #[arg(long, default_value = "constant")]
    lr_schedule: RateSchedule,
    /// The steps over which the rate rises
    #[arg(long, value_name = "STEPS", default_value_t = 0)]
    warmup: usize,
    /// Keep this fraction of the data out of training, and report its loss
    #[arg(long, value_name = "FRACTION", default_value_t = 0.0)]
    held_out: f64,
    /// Evaluate the held-out data this often, and not only at the end
    #[arg(long, value_name = "STEPS", default_value_t = 0)]
    eval_every: usize,
    /// The most held-out batches that one evaluation reads
    #[arg(long, value_name = "COUNT", default_value_t = 16)]
    eval_batches: usize,
    /// Where checkpoints go; the last step is always saved
    #[arg(long, value_name = "DIR")]
    checkpoint_dir: Option<PathBuf>,
    /// Save this often, in the background
    #[arg(long, value_name = "STEPS", default_value_t = 0)]
    save_every: usize,
    /// How many checkpoints to keep
    #[arg(long, value_name = "COUNT", default_value_t = 3)]
    keep_last: usize,
    /// Go on from the newest good checkpoint, on any mesh
    #[arg(long)]
    resume: bool,
    /// Write the trained model as a Hugging Face folder, in place of any model there
    #[arg(long, value_name = "DIR")]
    export: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum RowOrder {
    Shuffled,
    Sequential,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum RateSchedule {
    Constant,
    Cosine,
}

impl RunFlags {
    pub(crate) fn apply(&self, recipe: &mut Recipe) {
        recipe.data = match &self.data {
            None => Dataset::BuiltIn,
            Some(name) if name.as_os_str() == "synthetic" => Dataset::Synthetic,
            Some(path) => Dataset::File(path.clone()),
        };
        recipe.order = match (self.order, &recipe.data) {
            (Some(RowOrder::Sequential), _) | (None, Dataset::Synthetic) => Order::Sequential,
            _ => Order::Shuffled,
        };
        recipe.from_scratch = self.from_scratch;
        recipe.seed = self.seed;
        recipe.steps = self.steps.unwrap_or(recipe.steps);
        recipe.rate = self.lr.unwrap_or(recipe.rate);
        recipe.cosine = self.lr_schedule == RateSchedule::Cosine;
        recipe.warmup = self.warmup;
        recipe.held_out = self.held_out;
        recipe.eval_every = self.eval_every;
        recipe.eval_batches = self.eval_batches;
        recipe.save_every = self.save_every;
        recipe.keep_last = self.keep_last;
        recipe.resume = self.resume;
        recipe.checkpoint_dir = self.checkpoint_dir.clone();
        recipe.export = self.export.clone();
    }
}

pub(crate) fn run(args: &Args, json: bool) -> Result<()> {
    let mut recipe = args.step.recipe()?;
    args.run.apply(&mut recipe);
    args.backend.run(|runtime| {
        let given = args.mesh.mesh.clone().or(runtime.settings().mesh.clone());
        recipe.compiler.auto = runtime.is_auto();
        args.search.apply(&mut recipe.compiler, given.is_some());
        let shape = match given {
            Some(shape) => shape,
            None => {
                let devices = args.search.devices.unwrap_or(usual_devices(&recipe, runtime));
                MeshShape::new([("data", devices)])?
            }
        };
        let shape = runtime.client().target().arrange(&shape, axis_traffic)?;
        let mesh = args.mesh.on(&shape, runtime)?;
        let steps = recipe.steps;
        let tokens = recipe.batch.saturating_mul(recipe.seq);
        let trainer = Trainer::new(recipe, &mesh)?;
        if let Some(resumed) = trainer.resumed() {
            note_resumed(resumed);
        }
        if !json {
            let count = HumanCount(trainer.parameters() as u64);
            let backend = runtime.client().name();
            print(format!(
                "Training {count} parameters on the mesh {} ({backend})",
                trainer.mesh()
            ))?;
        }
        train(trainer, steps, tokens, json)
    })
}

/// How many devices a run takes if no flag says: one a process, or all under auto-sharding.
fn usual_devices(recipe: &Recipe, runtime: &Runtime) -> usize {
    let devices =
        if recipe.compiler.auto { runtime.default_mesh().size() } else { runtime.processes() };
    // The built-in model is there to show a mesh at work.
    if recipe.model == ModelSource::BuiltIn { devices.max(2) } else { devices }
}

/// Runs up to step `steps`, or until it is asked to stop, and saves. A step has `tokens` tokens.
fn train(mut trainer: Trainer, steps: usize, tokens: usize, json: bool) -> Result<()> {
    // A signal that comes after the save must not change the exit status.
    let signals = ManuallyDrop::new(StopSignals::listen()?);
    let bar = progress_bar(trainer.steps_done(), steps)?;
    // An error that leaves the state good is kept until the work is saved.
    let mut outcome = Ok(());
    loop {
        let report = match trainer.step() {
            Ok(Some(report)) => report,
            Ok(None) => break,
            Err(error) if trainer.can_finish_after(&error) => {
                outcome = Err(error.into());
                break;
            }
            Err(error) => return Err(error.into()),
        };
        let StepReport { step, loss, seconds, .. } = report;
        bar.set_message(format!("loss {loss:.4}, {:.0} tokens/s", tokens as f64 / seconds));
        bar.inc(1);
        let is_milestone = step == 1 || step == steps || step.is_multiple_of(steps.div_ceil(10));
        if json || is_milestone || report.held_out_loss.is_some() {
            outcome = bar.suspend(|| print(step_line(&report, json)));
        }
        if trainer.any_process(outcome.is_err() || signals.received())? {
            let reason = if outcome.is_err() {
                "standard output cannot be written"
            } else {
                "a signal asked"
            };
            if !is_silent() {
                bar.suspend(|| {
                    tracing::warn!("stopping after step {step} of {steps}, as {reason}")
                });
            }
            break;
        }
    }
    bar.finish_and_clear();
    let summary = trainer.finish()?;
    outcome?;
    print(summary_line(&summary, json))
}

/// The trainer has warned of the changes that affect training, and this names the others.
fn note_resumed(resumed: &Resumed) {
    note(format_args!("Resuming after step {} from {}", resumed.step, resumed.path.display()));
    for change in resumed.changes.iter().filter(|change| !change.affects_training) {
        note(format_args!("  {change}"));
    }
}

fn progress_bar(done: usize, steps: usize) -> Result<ProgressBar> {
    let target =
        if is_silent() { ProgressDrawTarget::hidden() } else { ProgressDrawTarget::stderr() };
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}, {eta} left")?;
    let bar = ProgressBar::with_draw_target(Some(steps as u64), target)
        .with_style(style)
        .with_position(done as u64);
    bar.reset_eta();
    Ok(bar)
}

fn step_line(report: &StepReport, json: bool) -> String {
    let StepReport { step, loss, grad_norm, seconds, held_out_loss, .. } = *report;
    if !json {
        let held_out =
            held_out_loss.map(|loss| format!("  held-out loss {loss:.4}")).unwrap_or_default();
        return format!("step {step:>5}  loss {loss:.4}  gradient norm {grad_norm:.3}{held_out}");
    }
    let mut line =
        json!({ "step": step, "loss": loss, "grad_norm": grad_norm, "seconds": seconds });
    if let Some(loss) = held_out_loss {
        line["held_out_loss"] = loss.into();
    }
    line.to_string()
}

fn summary_line(summary: &Summary, json: bool) -> String {
    if json {
        let line = json!({
            "first_step_seconds": summary.first_step_seconds,
            "step_seconds": summary.step_seconds,
            "peak_rss_mb": summary.peak_rss_mb,
            "tokens_per_second": summary.tokens_per_second,
            "compile_seconds": summary.compile_seconds,
            "parameter_bytes_per_device": summary.parameter_bytes_per_device,
            "traces": summary.traces,
        });
        return line.to_string();
    }
    let facts = [
        Some(format!("Compiled in {:.2} s", summary.compile_seconds)),
        summary.step_seconds.map(|seconds| format!("{seconds:.3} s a step")),
        summary.tokens_per_second.map(|rate| format!("{rate:.0} tokens/s")),
        Some(format!(
            "{} of parameters a device",
            HumanBytes(summary.parameter_bytes_per_device as u64)
        )),
        summary.peak_rss_mb.map(|peak| format!("{peak:.0} MiB at the peak")),
    ];
    facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
