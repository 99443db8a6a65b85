//! A run's checkpoints: what they remember beside the tensors, and going on from one.

use std::path::PathBuf;

use meshloom_checkpoint::{Checkpoint, Checkpoints, Error as CheckpointError};
use meshloom_runtime::Runtime;
use meshloom_tensor::Tree;

use crate::settings::{ChangedSetting, Settings};
use crate::{Result, TrainOptions};

const ROWS: &str = "rows read";

/// The checkpoint from which a run goes on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resumed {
    /// Its folder.
    pub path: PathBuf,
    /// The step after which it was saved.
    pub step: usize,
    /// The settings that differ from the saved run's, of those that it remembers.
    pub changes: Vec<ChangedSetting>,
}

/// How far a run has come.
#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    pub(crate) steps: usize,
    /// The position in the data, which lets the size of the batch change.
    pub(crate) rows: usize,
}

/// Saves a run's state, and resumes it. All processes make the same calls, and fail together.
pub(crate) struct Saver {
    checkpoints: Checkpoints,
    settings: Settings,
    /// The checkpoint that was loaded, until its settings are compared.
    loaded: Option<Checkpoint>,
    /// The step that is on disk or on its way there, unless the last save failed.
    saved_step: Option<usize>,
}

impl Saver {
    /// There is none for a run without a checkpoint folder.
    pub(crate) fn new(options: &TrainOptions, settings: Settings) -> Option<Self> {
        let folder = options.checkpoint_dir.as_ref()?;
        let checkpoints = Checkpoints::new(folder).keep_last(options.keep_last).only_finite();
        Some(Self { checkpoints, settings, loaded: None, saved_step: Some(0) })
    }

    /// Locks the folder. Then loads the newest checkpoint into `state` if the run resumes, and
    /// otherwise makes sure that the folder holds no other run.
    pub(crate) fn start(
        &mut self,
        options: &TrainOptions,
        state: &mut impl Tree,
    ) -> Result<Progress> {
        let Err(refusal) = self.checkpoints.lock() else { return self.load(options, state) };
        // A run that is complete saves nothing, so it can be exported from a read-only folder.
        let is_read_only = matches!(refusal, CheckpointError::Unwritable { .. });
        let verdicts = Runtime::current()?.exchange("failing to lock", is_read_only.into())?;
        let has_checkpoints = self.checkpoints.steps().is_ok_and(|steps| !steps.is_empty());
        if verdicts.contains(&1) && options.resume && has_checkpoints {
            let progress = self.load(options, state)?;
            if options.epochs.is_none() && progress.steps >= options.steps {
                return Ok(progress);
            }
        }
        Err(refusal.into())
    }

    /// Completes the settings with the fingerprint of the `data`. If the run resumes, it compares
    /// them with the saved ones, and warns of each change that affects training.
    pub(crate) fn compare_settings(&mut self, data: String) -> Result<Option<Resumed>> {
        self.settings.training("--data", data);
        let Some(checkpoint) = self.loaded.take() else { return Ok(None) };
        let changes = self.settings.changes_from(checkpoint.notes());
        if Runtime::current()?.client().process() == 0 {
            if !self.settings.are_in(checkpoint.notes()) {
                tracing::warn!(
                    "{} does not record its run's data and settings, so they are not compared",
                    checkpoint.path().display()
                );
            }
            for change in changes.iter().filter(|change| change.affects_training) {
                tracing::warn!("this run differs from the saved one: {change}");
            }
        }
        let path = checkpoint.path().into();
        Ok(Some(Resumed { path, step: checkpoint.step() as usize, changes }))
    }

    /// Starts to save, unless this step is saved already.
    pub(crate) fn save(&mut self, state: &impl Tree, progress: Progress) -> Result<()> {
        if self.saved_step == Some(progress.steps) {
            return Ok(());
        }
        let mut notes = self.settings.notes();
        notes.insert(ROWS.into(), progress.rows.to_string());
        self.checkpoints.save(progress.steps as u64, state, notes)?;
        self.saved_step = Some(progress.steps);
        Ok(())
    }

    /// Reports a save that has failed, without waiting for one that is in progress.
    pub(crate) fn poll(&mut self) -> Result<()> {
        let outcome = self.checkpoints.poll();
        self.share("checking on its save", outcome)
    }

    /// Waits until every process has written its part.
    pub(crate) fn wait(&mut self) -> Result<()> {
        let outcome = self.checkpoints.wait();
        self.share("waiting for its save", outcome)
    }

    fn share(&mut self, occasion: &str, outcome: Result<(), CheckpointError>) -> Result<()> {
        let outcome =
            Runtime::current()?.fail_together(occasion, outcome, CheckpointError::is_failure);
        if outcome.is_err() {
            self.saved_step = None;
        }
        Ok(outcome?)
    }

    fn load(&mut self, options: &TrainOptions, state: &mut impl Tree) -> Result<Progress> {
        let folder = options.checkpoint_dir.clone().unwrap_or_default();
        if !options.resume {
            let Some(newest) = self.checkpoints.steps()?.pop() else {
                return Ok(Progress::default());
            };
            let path = folder.join(format!("step-{newest:08}"));
            return Err(CheckpointError::Exists { path }.into());
        }
        let Some(checkpoint) = self.checkpoints.latest()? else {
            tracing::warn!(
                "{} has no checkpoint, so the run starts from its first step",
                folder.display()
            );
            return Ok(Progress::default());
        };
        let path = checkpoint.path().to_owned();
        let Some(rows) = checkpoint.notes().get(ROWS).and_then(|rows| rows.parse().ok()) else {
            let cause = "no training run saved it".into();
            return Err(CheckpointError::Read { path, cause }.into());
        };
        let mut differences = self.settings.conflicts_with(checkpoint.notes());
        differences.extend(checkpoint.differences(state));
        if !differences.is_empty() {
            return Err(CheckpointError::Mismatch { path, differences }.into());
        }
        *state = checkpoint.load(state)?;
        let steps = checkpoint.step() as usize;
        self.saved_step = Some(steps);
        self.loaded = Some(checkpoint);
        Ok(Progress { steps, rows })
    }
}
