//! A run's checkpoints: what they remember beside the tensors, and going on from one.

use meshloom_checkpoint::{Checkpoints, Notes};

use crate::step::{Provenance, State};
use crate::{Recipe, Result};

const ROWS: &str = "rows read";

/// Settings of `config.json` that may change without changing the model.
const INCIDENTAL: [&str; 7] = [
    "_name_or_path",
    "architectures",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "use_cache",
    "task_specific_params",
];

/// How far a run has come.
#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    pub(crate) steps: usize,
    /// The position in the data, which lets the size of the batch change.
    pub(crate) rows: usize,
}

pub(crate) struct Saver {
    pub(crate) checkpoints: Checkpoints,
    /// What must be the same for a run to go on.
    identity: Notes,
    saved_step: usize,
}

impl Saver {
    pub(crate) fn new(recipe: &Recipe, origin: Option<&Provenance>) -> Option<Self> {
        let checkpoints =
            Checkpoints::new(recipe.checkpoint_dir.as_ref()?).keep_last(recipe.keep_last);
        let config = origin.iter().flat_map(|origin| origin.config.entries());
        let config = config
            .filter(|(key, _)| !INCIDENTAL.contains(key))
            .map(|(key, value)| (format!("config.{key}"), value));
        let rows = [
            ("seq", recipe.seq.to_string()),
            ("order", format!("{:?}", recipe.order)),
            ("seed", recipe.seed.to_string()),
        ];
        let identity = config.chain(rows.map(|(key, value)| (key.into(), value))).collect();
        Some(Self { checkpoints, identity, saved_step: 0 })
    }

    /// Loads the newest checkpoint into `state` if the recipe resumes, and otherwise makes sure
    /// that the folder holds no other run.
    pub(crate) fn start(&mut self, recipe: &Recipe, state: &mut State) -> Result<Progress> {
        use meshloom_checkpoint::Error::{Exists, Mismatch, Read, Write};
        let folder = recipe.checkpoint_dir.clone().unwrap_or_default();
        std::fs::create_dir_all(&folder)
            .map_err(|error| Write { path: folder.clone(), cause: error.to_string() })?;
        if !recipe.resume {
            let newest =
                self.checkpoints.steps()?.pop().map(|step| folder.join(format!("step-{step:08}")));
            return newest.map_or(Ok(Progress::default()), |path| Err(Exists { path }.into()));
        }
        let Some(checkpoint) = self.checkpoints.latest()? else {
            tracing::warn!(
                "{} has no checkpoint, so the run starts from its first step",
                folder.display()
            );
            return Ok(Progress::default());
        };
        let (path, mut notes) = (checkpoint.path().to_owned(), checkpoint.notes().clone());
        let rows = notes.remove(ROWS).and_then(|rows| rows.parse().ok());
        let rows = rows
            .ok_or_else(|| Read { path: path.clone(), cause: "no training run saved it".into() })?;
        let keys = std::collections::BTreeSet::from_iter(notes.keys().chain(self.identity.keys()));
        let changed = keys.into_iter().filter_map(|key| {
            let [was, is] =
                [&notes, &self.identity].map(|notes| notes.get(key).map_or("null", String::as_str));
            (was != is).then(|| format!("`{key}` was {was}, and is now {is}"))
        });
        let differences: Vec<_> = changed.chain(checkpoint.differences(state)).collect();
        if !differences.is_empty() {
            return Err(Mismatch { path, differences }.into());
        }
        (*state, self.saved_step) = (checkpoint.load(state)?, checkpoint.step() as usize);
        Ok(Progress { steps: self.saved_step, rows })
    }

    /// Starts to save, unless this step is saved already.
    pub(crate) fn save(&mut self, state: &State, progress: Progress) -> Result<()> {
        if std::mem::replace(&mut self.saved_step, progress.steps) == progress.steps {
            return Ok(());
        }
        let notes =
            self.identity.clone().into_iter().chain([(ROWS.into(), progress.rows.to_string())]);
        Ok(self.checkpoints.save(progress.steps as u64, state, notes.collect())?)
    }
}
