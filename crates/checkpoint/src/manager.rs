//! A folder of checkpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::{fs, io};

use meshloom_runtime::Runtime;
use meshloom_tensor::Tree;

use crate::manifest::{Manifest, Notes};
use crate::save::{Save, WriteHook};
use crate::{Checkpoint, Error, Result};

/// A folder of checkpoints, one for each saved step, which one job at a time writes to.
///
/// A checkpoint appears whole or not at all, and an old one is removed only after a newer one has
/// appeared. Dropping this waits for a save in progress. The processes of a job must share the
/// folder, and make the same calls.
pub struct Checkpoints {
    folder: PathBuf,
    keep: usize,

    before_write: WriteHook,
    /// Tells this job's unfinished folders from those that a crash left.
    job: Option<u32>,
    saving: Option<JoinHandle<Result<()>>>,
}

impl Checkpoints {
    /// The checkpoints in `folder`, which is made by the first save. All are kept.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        let before_write = Arc::new(|_: &Path| Ok(()));
        Self { folder: folder.into(), keep: usize::MAX, before_write, job: None, saving: None }
    }

    /// Keeps only the newest `count`, and at least one.
    #[must_use]
    pub fn keep_last(mut self, count: usize) -> Self {
        self.keep = count.max(1);
        self
    }

    /// Calls `hook` with the path before each write. It may wait, or fail the save.
    #[must_use]
    pub fn before_write(
        mut self,
        hook: impl Fn(&Path) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.before_write = Arc::new(hook);
        self
    }

    /// The steps that have a checkpoint, good or not, oldest first.
    pub fn steps(&self) -> Result<Vec<u64>> {
        steps(&self.folder)
    }

    /// The newest good checkpoint, if there are any. Each damaged one is named in a warning and
    /// passed over, and it is an error if all are damaged.
    pub fn latest(&self) -> Result<Option<Checkpoint>> {
        let runtime = Runtime::current()?;
        let is_own = |number: usize| number % runtime.processes() == runtime.client().process();
        let mut causes = Vec::new();
        for step in self.steps()?.into_iter().rev() {
            let path = step_path(&self.folder, step);
            let opened = Checkpoint::open_checking(&path, is_own);
            let all_agree = !runtime
                .exchange(&format!("opening step {step}"), opened.is_ok().into())?
                .contains(&0);
            let cause = match opened {
                Ok(checkpoint) if all_agree => return Ok(Some(checkpoint)),
                Ok(_) => Error::read(&path, "another process found it damaged"),
                Err(error @ Error::NewerFormat { .. }) => return Err(error),
                Err(error) => error,
            };
            tracing::warn!("passing over the damaged checkpoint of step {step}: {cause}");
            causes.push(cause.to_string());
        }
        if causes.is_empty() {
            Ok(None)
        } else {
            Err(Error::AllDamaged { folder: self.folder.clone(), causes })
        }
    }

    /// Takes a snapshot of `tree`, and writes it in the background. It first waits for the
    /// previous save, and reports that one's failure.
    pub fn save(&mut self, step: u64, tree: &impl Tree, notes: Notes) -> Result<()> {
        self.wait()?;
        tree.eval()?;
        let arrays =
            tree.named_tensors().into_iter().map(|(name, tensor)| Ok((name, tensor.array()?)));
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        let runtime = Runtime::current()?;
        let (process, target) = (runtime.client().process(), step_path(&self.folder, step));
        let job = self.job.unwrap_or_else(|| RandomState::new().hash_one(step) as u32);
        if process == 0 {
            self.make_room(&target, job)?;
        }
        // The exchange also holds the others back until there is room.
        let job = *self
            .job
            .insert(runtime.exchange(&format!("saving step {step}"), job.into())?[0] as u32);
        let staging = target.with_extension(format!("partial-{job:08x}"));
        let manifest = Manifest {
            step,
            processes: (0..runtime.processes()).collect(),
            notes,
            tensors: BTreeMap::new(),
        };
        let save = Save {
            arrays,
            manifest,
            process,
            staging,
            target,
            before_write: self.before_write.clone(),
        };
        let (folder, keep) = (self.folder.clone(), self.keep);
        self.saving =
            Some(std::thread::spawn(
                move || if save.run()? { prune(&folder, step, keep) } else { Ok(()) },
            ));
        Ok(())
    }

    /// Waits for the save in progress, and reports its failure.
    pub fn wait(&mut self) -> Result<()> {
        let ended = self.saving.take().map_or(Ok(Ok(())), JoinHandle::join);
        ended.unwrap_or_else(|_| Err(Error::write(&self.folder, "the saving thread panicked")))
    }

    /// Removes what crashed jobs left, and sets a damaged checkpoint at `target` aside.
    fn make_room(&self, target: &Path, job: u32) -> Result<()> {
        for name in names(&self.folder)? {
            let is_litter = name.contains(".partial-") && !name.ends_with(&format!("{job:08x}"))
                || name.ends_with(".old");
            if name.starts_with("step-") && is_litter {
                drop(fs::remove_dir_all(self.folder.join(name)));
            }
        }
        if !target.exists() {
            return Ok(());
        }
        let Err(cause @ Error::Read { .. }) = Checkpoint::open(target) else {
            return Err(Error::Exists { path: target.into() });
        };
        let aside = target.with_extension(format!("damaged-{job:08x}"));
        tracing::warn!("moving a damaged checkpoint to {}: {cause}", aside.display());
        fs::rename(target, &aside).map_err(|error| Error::write(&aside, error))
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        if let Err(error) = self.wait() {
            tracing::error!("{error}");
        }
    }
}

/// Removes all but the last `keep` checkpoints up to `newest`, which has just been published.
fn prune(folder: &Path, newest: u64, keep: usize) -> Result<()> {
    for step in steps(folder)?.into_iter().rev().filter(|&step| step <= newest).skip(keep) {
        // Renaming first means that a crash never leaves half a checkpoint under its own name.
        let (path, old) = (step_path(folder, step), step_path(folder, step).with_extension("old"));
        match fs::rename(&path, &old).and_then(|()| fs::remove_dir_all(&old)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(Error::write(&path, error));
            }
            _ => {}
        }
    }
    Ok(())
}

fn step_path(folder: &Path, step: u64) -> PathBuf {
    folder.join(format!("step-{step:08}"))
}

fn steps(folder: &Path) -> Result<Vec<u64>> {
    let step = |name: &String| name.strip_prefix("step-")?.parse().ok();
    Ok(BTreeSet::from_iter(names(folder)?.iter().filter_map(step)).into_iter().collect())
}

fn names(folder: &Path) -> Result<Vec<String>> {
    match fs::read_dir(folder) {
        Ok(entries) => {
            Ok(entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect())
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(Error::read(folder, error)),
    }
}
