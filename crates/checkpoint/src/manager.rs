//! A folder of checkpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread::JoinHandle;
use std::{fs, io};

use meshloom_runtime::Runtime;
use meshloom_tensor::Tree;

use crate::manifest::{Manifest, Notes};
use crate::save::{Save, WriteHook};
use crate::{Checkpoint, Error, FolderLock, Result};

/// Starts the tag of each save that this process leads, and so tells its unfinished folders from
/// those that a crash left.
static PROCESS_TAG: LazyLock<u32> = LazyLock::new(|| RandomState::new().hash_one(()) as u32);

/// A folder of checkpoints, one for each saved step, which one job at a time writes to.
///
/// A checkpoint appears whole or not at all, and an old one is removed only after a newer one has
/// appeared. The first save [locks](Self::lock) the folder, and reading needs no lock. Dropping this
/// waits for a save in progress. The processes of a job must share the folder, and make the same
/// calls.
pub struct Checkpoints {
    folder: PathBuf,
    keep: usize,
    only_finite: bool,
    before_write: WriteHook,
    /// The first process holds it for the whole job.
    lock: Option<FolderLock>,
    saving: Option<JoinHandle<Result<()>>>,
}

impl Checkpoints {
    /// The checkpoints in `folder`, which is made by the first save. All are kept.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            keep: usize::MAX,
            only_finite: false,
            before_write: Arc::new(|_: &Path| Ok(())),
            lock: None,
            saving: None,
        }
    }

    /// Makes a save fail if its tree holds a NaN or an infinity, so that a diverged run cannot push
    /// its good checkpoints out. Without this such values are saved, as a mask may need them.
    #[must_use]
    pub fn only_finite(mut self) -> Self {
        self.only_finite = true;
        self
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

    /// Makes the folder, and keeps other jobs from writing to it until this is dropped. Call it
    /// before the first step, to learn then of another job or of a folder that cannot be written.
    pub fn lock(&mut self) -> Result<()> {
        let runtime = Runtime::current()?;
        let locked = if runtime.client().process() == 0 { self.hold_lock() } else { Ok(()) };
        runtime.fail_together("locking its checkpoints", locked, Error::is_failure)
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
        tree.eval()?;
        let arrays =
            tree.named_tensors().into_iter().map(|(name, tensor)| Ok((name, tensor.array()?)));
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        let runtime = Runtime::current()?;
        let process = runtime.client().process();
        let target = step_path(&self.folder, step);
        let occasion = format!("saving step {step}");

        let previous = self.wait();
        runtime.fail_together(&occasion, previous, Error::is_failure)?;
        let tag = runtime.exchange(&occasion, new_tag())?[0];
        let room = if process == 0 { self.make_room(&target, tag) } else { Ok(()) };
        // This also holds the others back until there is room.
        runtime.fail_together(&occasion, room, Error::is_failure)?;

        let staging = target.with_extension(format!("partial-{tag:016x}"));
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
            only_finite: self.only_finite,
        };
        let folder = self.folder.clone();
        let keep = self.keep;
        self.saving = Some(std::thread::spawn(move || {
            let is_published = save.run()?;
            if is_published { prune(&folder, step, keep) } else { Ok(()) }
        }));
        Ok(())
    }

    /// Waits for the save in progress, and reports its failure.
    pub fn wait(&mut self) -> Result<()> {
        let ended = self.saving.take().map_or(Ok(Ok(())), JoinHandle::join);
        ended.unwrap_or_else(|_| Err(Error::write(&self.folder, "the saving thread panicked")))
    }

    /// Reports the failure of a save that has ended, and does not wait for one in progress. Call
    /// it at each step, to learn of a full disk then and not at the next save.
    pub fn poll(&mut self) -> Result<()> {
        if self.saving.as_ref().is_some_and(JoinHandle::is_finished) { self.wait() } else { Ok(()) }
    }

    fn hold_lock(&mut self) -> Result<()> {
        if self.lock.is_none() {
            self.lock = Some(FolderLock::acquire(&self.folder)?);
        }
        Ok(())
    }

    /// Locks the folder, removes what crashed jobs left, and sets a damaged checkpoint at `target`
    /// aside.
    fn make_room(&mut self, target: &Path, tag: u64) -> Result<()> {
        // By now there is work to lose, so a folder that cannot be written is a failure.
        self.hold_lock().map_err(|error| match error {
            Error::Unwritable { path, cause } => Error::Write { path, cause },
            other => other,
        })?;
        let of_this_process = format!(".partial-{:08x}", *PROCESS_TAG);
        for name in names(&self.folder)? {
            let is_litter = name.contains(".partial-") && !name.contains(&of_this_process)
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
        let aside = target.with_extension(format!("damaged-{tag:016x}"));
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

/// A number for the folders of one save.
fn new_tag() -> u64 {
    static SAVES: AtomicU32 = AtomicU32::new(0);
    u64::from(*PROCESS_TAG) << 32 | u64::from(SAVES.fetch_add(1, Ordering::Relaxed))
}

/// Removes all but the last `keep` checkpoints up to `newest`, which has just been published.
fn prune(folder: &Path, newest: u64, keep: usize) -> Result<()> {
    for step in steps(folder)?.into_iter().rev().filter(|&step| step <= newest).skip(keep) {
        // Renaming first means that a crash never leaves half a checkpoint under its own name.
        let path = step_path(folder, step);
        let old = path.with_extension("old");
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
