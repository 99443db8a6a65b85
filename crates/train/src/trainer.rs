//! The training loop, one step at a time.

use std::sync::Mutex;
use std::time::Instant;

use meshloom_mesh::Mesh;
use meshloom_models::Export;
use meshloom_runtime::Runtime;
use meshloom_sharding::Placement;
use meshloom_tensor::{Tensor, Tree};

use crate::feed::Feed;
use crate::report::median;
use crate::resume::{Progress, Resumed, Saver};
use crate::settings::Settings;
use crate::step::{Evaluation, Input, Model, State, Step, evaluation, training_step};
use crate::{Error, Recipe, Result, StepReport, Summary, memory};

/// A training run on the current runtime. Call [`step`](Self::step) until it gives `None` or you
/// want to stop, and then [`finish`](Self::finish). All processes must make the same calls.
pub struct Trainer {
    recipe: Recipe,
    mesh: Mesh,
    feed: Feed,
    step: Step,
    evaluation: Evaluation,
    state: State,
    progress: Progress,
    saver: Option<Saver>,
    resumed: Option<Resumed>,
    export: Option<Export>,
    /// Set by a step whose numbers were not finite, after which the state is worthless.
    ruined: Option<StepReport>,
    compile_seconds: f64,
    seconds: Vec<f64>,
}

impl Trainer {
    /// Locks the folders that it will write to, reads the data, compiles the step, checks that it
    /// fits, and only then loads the weights.
    pub fn new(recipe: Recipe, mesh: &Mesh) -> Result<Self> {
        recipe.check()?;
        let (runtime, (model, origin)) = (Runtime::current()?, Model::new(&recipe)?);
        let mut state = State::new(&recipe, mesh, &model)?;
        drop(model);
        let config = origin.as_ref().map(|origin| &origin.config);
        let mut saver =
            recipe.checkpoint_dir.as_ref().map(|folder| Saver::new(folder, &recipe, config));
        let progress = match &mut saver {
            Some(saver) => saver.start(&recipe, &mut state)?,
            None => Progress::default(),
        };
        let export = match (&recipe.export, &origin) {
            (Some(folder), Some(origin)) => {
                Some(Export::prepare(&origin.config, origin.repo.as_ref(), folder)?)
            }
            _ => None,
        };
        let feed = Feed::new(&recipe, mesh, &state.model, origin.as_ref())?;
        let resumed = match &mut saver {
            Some(saver) => saver.remember(Settings::new(&recipe, mesh, &feed.fingerprint()))?,
            None => None,
        };

        // Each process reads its own rows, so nothing later would notice that they are another run's.
        runtime.check_same("the settings", recipe.fingerprint().as_bytes())?;
        if runtime.processes() > 1 {
            runtime.check_same(
                "the first batch",
                feed.training_batch(0).inputs.to_literal()?.bytes(),
            )?;
        }

        let (step, start) = (training_step(&recipe, mesh), Instant::now());
        let executable = step.prepare(
            &state,
            &Input { batch: feed.training_batch(0), rate: Tensor::scalar(0f32) },
        )?;
        let compile_seconds = start.elapsed().as_secs_f64();
        let mesh = executable.as_ref().map_or(mesh, |executable| executable.mesh());
        if let Some(executable) = &executable {
            memory::check_memory(&runtime, executable)?;
            load(&runtime, &state.tensors(), executable.input_placements())?;
        }
        let (evaluation, mesh, seconds) = (evaluation(&recipe, mesh), mesh.clone(), Vec::new());
        Ok(Self {
            recipe,
            mesh,
            feed,
            step,
            evaluation,
            state,
            progress,
            saver,
            resumed,
            export,
            ruined: None,
            compile_seconds,
            seconds,
        })
    }

    /// The mesh that the step runs on, which auto-sharding may have chosen.
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// The checkpoint that the run goes on from, and how the settings differ from its run's.
    pub fn resumed(&self) -> Option<&Resumed> {
        self.resumed.as_ref()
    }

    /// The steps so far, resumed ones included.
    pub fn steps_done(&self) -> usize {
        self.progress.steps
    }

    /// The number of the model's parameters.
    pub fn parameters(&self) -> usize {
        self.state.model.tensors().iter().map(|tensor| tensor.ty().elements()).sum()
    }

    /// Runs the next step, and evaluates or starts to save if that is due. Gives `None` after the
    /// last. A loss that is not finite is an error, and its step is never saved.
    ///
    /// So is a save that has failed in the background. That leaves the state as it was: the run
    /// may go on, or [finish](Self::finish) and so try again.
    pub fn step(&mut self) -> Result<Option<StepReport>> {
        self.check_finite()?;
        let (Progress { steps, rows }, recipe) = (self.progress, &self.recipe);
        if steps >= recipe.steps {
            return Ok(None);
        }
        if let Some(saver) = &mut self.saver {
            saver.poll()?;
        }
        let (_span, start) =
            (tracing::info_span!("step", step = steps + 1).entered(), Instant::now());
        let rate = Tensor::scalar(recipe.schedule().at(steps) as f32);
        let (loss, norm) = self
            .step
            .call(&mut self.state, &Input { batch: self.feed.training_batch(rows), rate })?;
        let (loss, grad_norm): (f32, f32) = (loss.item()?, norm.item()?);
        self.state.wait()?;
        let seconds = start.elapsed().as_secs_f64();
        let mut report =
            StepReport { step: steps + 1, loss, grad_norm, seconds, held_out_loss: None };
        self.ruined = (!loss.is_finite() || !grad_norm.is_finite()).then_some(report);
        self.check_finite()?;
        self.progress = Progress { steps: report.step, rows: rows + recipe.batch };
        self.seconds.push(seconds);

        if recipe.held_out > 0.0
            && (report.step == recipe.steps || report.step.is_multiple_of(recipe.eval_every))
        {
            report.held_out_loss = Some(self.held_out_loss()?);
        }
        if let Some(saver) =
            self.saver.as_mut().filter(|_| report.step.is_multiple_of(recipe.save_every))
        {
            saver.save(&self.state, self.progress)?;
        }
        Ok(Some(report))
    }

    /// Whether `own` holds in any process, so that all can stop after the same step.
    pub fn any_process(&self, own: bool) -> Result<bool> {
        Ok(Runtime::current()?
            .exchange(&format!("ending step {}", self.progress.steps), own.into())?
            .contains(&1))
    }

    /// Saves the last step, and exports the model if the run is complete. State that is not finite
    /// is neither saved nor exported.
    pub fn finish(mut self) -> Result<Summary> {
        self.check_finite()?;
        // If one of the two fails, the other still keeps the work.
        let saved = self.save_last_step();
        let exported = self.export();
        if let (Err(_), Err(error)) = (&saved, &exported) {
            tracing::error!("{error}");
        }
        saved.and(exported)?;

        let own_peak = memory::peak_resident();
        let peaks = Runtime::current()?.exchange("finishing", own_peak.unwrap_or(0))?;
        let step_seconds = self.seconds.get(1..).and_then(median);
        Ok(Summary {
            compile_seconds: self.compile_seconds,
            first_step_seconds: self.seconds.first().map(|first| first + self.compile_seconds),
            step_seconds,
            tokens_per_second: step_seconds
                .map(|seconds| (self.recipe.batch * self.recipe.seq) as f64 / seconds),
            peak_rss_mb: own_peak.map(|_| peaks.iter().sum::<u64>() as f64 / f64::from(1 << 20)),
            parameter_bytes_per_device: memory::bytes_per_device(&self.state.model.tensors()),
            traces: self.step.traces(),
        })
    }

    fn save_last_step(&mut self) -> Result<()> {
        let Some(saver) = &mut self.saver else { return Ok(()) };
        if let Err(error) = saver.wait() {
            tracing::warn!("a save failed, and the last step gets a try of its own: {error}");
        }
        saver.save(&self.state, self.progress)?;
        saver.wait()
    }

    fn export(&self) -> Result<()> {
        let (Some(export), Model::Language(model)) = (&self.export, &self.state.model) else {
            return Ok(());
        };
        if self.progress.steps < self.recipe.steps {
            tracing::warn!("the run is not complete, so its model is not exported");
            return Ok(());
        }
        Ok(export.write(&**model, |path| model.stored(path))?)
    }

    fn held_out_loss(&self) -> Result<f32> {
        let batches = self.feed.held_out_batches();
        let (count, mut total) = (batches.len() as f32, 0.0);
        for batch in batches {
            total += self.evaluation.call(&(self.state.model.clone(), batch))?.item::<f32>()?;
        }
        Ok(total / count)
    }

    fn check_finite(&self) -> Result<()> {
        let error = |StepReport { step, loss, grad_norm, .. }| {
            Err(Error::NotFinite { step, loss, grad_norm })
        };
        self.ruined.map_or(Ok(()), error)
    }
}

/// Reads or draws each tensor's shards where the step wants them, on all cores.
fn load(runtime: &Runtime, tensors: &[&Tensor], placements: &[Placement]) -> Result<()> {
    let _span = tracing::info_span!("load").entered();
    let queue = Mutex::new(tensors.iter().zip(placements));
    let next = || queue.lock().ok()?.next();
    let work = || {
        std::iter::from_fn(next).try_for_each(|(tensor, placement)| {
            meshloom_tensor::frontend::bind(tensor, runtime, placement).map(drop)
        })
    };
    std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..cores.min(8)).map(|_| scope.spawn(work)).collect();
        let join = |worker: std::thread::ScopedJoinHandle<_>| {
            worker.join().unwrap_or_else(|p| std::panic::resume_unwind(p))
        };
        Ok(workers.into_iter().try_for_each(join)?)
    })
}
