//! Replacing the model in a folder in one step, while the folder's other files stay.
//!
//! No system call swaps several files, and swapping the folder itself fails for a mount point and
//! strands whoever works in it. So the change is written ahead, as a journal inside the folder:
//!
//! ```text
//! .meshloom-export/
//!     new/        the files that come
//!     stale/      an empty file for each that goes without a successor
//!     old/        what has been moved out of the way
//! ```
//!
//! The journal gets that name, by one rename, once it is complete and on disk. Before that the
//! folder is untouched. After it, [`locate`] gives the new model's files, and applying the journal
//! takes only renames and can be repeated after a crash. Other programs know of no journal, so
//! `config.json` goes first and comes last, and they never load a mixture of two models.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

const JOURNAL: &str = ".meshloom-export";
const DRAFT: &str = ".meshloom-export.partial";
const NEW: &str = "new";
const STALE: &str = "stale";
const OLD: &str = "old";

/// The file without which no program takes a folder for a model.
pub(crate) const CONFIG: &str = "config.json";

/// A journal that is being written. Dropping it leaves the folder as it was.
pub(crate) struct Replacement {
    folder: PathBuf,
    draft: PathBuf,
}

impl Replacement {
    /// Starts an empty journal. The caller holds the folder's lock.
    pub(crate) fn begin(folder: &Path) -> io::Result<Self> {
        recover(folder)?;
        let replacement = Self { folder: folder.into(), draft: folder.join(DRAFT) };
        for part in [NEW, STALE, OLD] {
            fs::create_dir_all(replacement.draft.join(part))?;
        }
        Ok(replacement)
    }

    /// Where to write, and sync, the new file `name`.
    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.draft.join(NEW).join(name)
    }

    /// Adds the new file `name`, which may lie in a folder of its own.
    pub(crate) fn add(&self, name: impl AsRef<Path>, contents: &[u8]) -> io::Result<()> {
        let path = self.path(name);
        let parent = path.parent().expect("it lies in the journal");
        fs::create_dir_all(parent)?;
        let mut file = File::create(&path)?;
        file.write_all(contents)?;
        file.sync_all()?;
        sync(parent)
    }

    /// Puts the new files in the place of `old_files`.
    pub(crate) fn commit(self, old_files: &[String]) -> io::Result<()> {
        self.seal(old_files)?;
        recover(&self.folder)
    }

    /// The step from the old model to the new one.
    fn seal(&self, old_files: &[String]) -> io::Result<()> {
        for name in old_files {
            if !self.path(name).exists() {
                File::create(self.draft.join(STALE).join(name))?;
            }
        }
        for part in [NEW, STALE, "."] {
            sync(&self.draft.join(part))?;
        }
        fs::rename(&self.draft, self.folder.join(JOURNAL))?;
        sync(&self.folder)
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        // If this fails, the next export removes it.
        _ = fs::remove_dir_all(&self.draft);
    }
}

/// Where the file `name` of the model in `folder` is, unless a replacement removes it.
pub(crate) fn locate(folder: &Path, name: &str) -> Option<PathBuf> {
    let journal = folder.join(JOURNAL);
    let new = journal.join(NEW).join(name);
    if new.exists() {
        Some(new)
    } else if journal.join(STALE).join(name).exists() {
        None
    } else {
        Some(folder.join(name))
    }
}

/// Applies the folder's journal if it is complete, and removes it if it is not.
pub(crate) fn recover(folder: &Path) -> io::Result<()> {
    let draft = folder.join(DRAFT);
    unless_missing(fs::remove_dir_all(&draft))?;
    let journal = folder.join(JOURNAL);
    if !journal.exists() {
        return Ok(());
    }
    for Move { from, to } in moves(folder)? {
        unless_missing(fs::rename(from, to))?;
    }
    sync(folder)?;
    // Half a journal must never bear the name of a whole one.
    fs::rename(journal, &draft)?;
    fs::remove_dir_all(draft)
}

struct Move {
    from: PathBuf,
    to: PathBuf,
}

/// The renames that are left of the folder's journal, in order.
fn moves(folder: &Path) -> io::Result<Vec<Move>> {
    let journal = folder.join(JOURNAL);
    let mut coming = names(&journal.join(NEW))?;
    coming.sort_by_key(|name| name != CONFIG);
    let mut moves = Vec::new();
    for name in coming.iter().chain(&names(&journal.join(STALE))?) {
        moves.push(Move { from: folder.join(name), to: journal.join(OLD).join(name) });
    }
    for name in coming.iter().rev() {
        moves.push(Move { from: journal.join(NEW).join(name), to: folder.join(name) });
    }
    Ok(moves)
}

/// The names in `folder`, sorted.
pub(crate) fn names(folder: &Path) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(Path::new(".").join(folder))? {
        names.push(entry?.file_name());
    }
    names.sort();
    Ok(names)
}

fn unless_missing(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(Path::new(".").join(folder))?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Repo;

    const FILES: [&str; 5] = [CONFIG, "weights", "only-old", "only-new", "notes"];
    const BEFORE: [&str; 5] = ["old", "old", "old", "", "old"];
    const AFTER: [&str; 5] = ["new", "new", "", "new", "old"];

    /// The text of each of `FILES`, which is empty if there is no such file.
    fn read(find: impl Fn(&str) -> Option<PathBuf>) -> [String; 5] {
        FILES.map(|name| {
            find(name).and_then(|path| fs::read_to_string(path).ok()).unwrap_or_default()
        })
    }

    #[test]
    fn a_crash_after_any_rename_leaves_one_whole_model() {
        // Four files leave and three come.
        for renames in 0..=7 {
            let temporary = tempfile::tempdir().unwrap();
            let folder = temporary.path();
            let repo = Repo::open(folder.to_str().unwrap()).unwrap();
            let as_meshloom_sees = || read(|name| repo.find(name).unwrap());
            let as_others_see = || read(|name| Some(folder.join(name)));
            for name in [CONFIG, "weights", "only-old", "notes"] {
                fs::write(folder.join(name), "old").unwrap();
            }

            let replacement = Replacement::begin(folder).unwrap();
            for name in [CONFIG, "weights", "only-new"] {
                replacement.add(name, b"new").unwrap();
            }
            assert_eq!(as_meshloom_sees(), BEFORE);
            replacement.seal(&[CONFIG, "weights", "only-old"].map(String::from)).unwrap();
            for Move { from, to } in &moves(folder).unwrap()[..renames] {
                unless_missing(fs::rename(from, to)).unwrap();
            }

            assert_eq!(as_meshloom_sees(), AFTER);
            match renames {
                0 => assert_eq!(as_others_see(), BEFORE),
                7 => assert_eq!(as_others_see(), AFTER),
                _ => assert!(!folder.join(CONFIG).exists()),
            }
            recover(folder).unwrap();
            assert_eq!(as_others_see(), AFTER);
            assert_eq!(names(folder).unwrap(), [CONFIG, "notes", "only-new", "weights"]);
        }
    }
}
