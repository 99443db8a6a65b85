//! One writing process to a folder.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::{Error, Result};

/// A file, since NFS does not share the lock of a folder between hosts.
const LOCK_FILE: &str = ".meshloom.lock";

/// The locks of this process, by the canonical path of their file.
static HELD: Mutex<BTreeMap<PathBuf, Held>> = Mutex::new(BTreeMap::new());

/// Keeps other processes from writing to a folder, until it is dropped.
///
/// The operating system holds the lock, so it ends with the process, however that ends. One process
/// may lock a folder any number of times, and readers need no lock.
#[derive(Debug)]
pub struct FolderLock {
    path: PathBuf,
}

struct Held {
    _file: File,
    users: usize,
}

impl FolderLock {
    /// Makes `folder` if need be, checks that it can be written, and locks it without waiting.
    pub fn acquire(folder: &Path) -> Result<Self> {
        let unwritable =
            |error: io::Error| Error::Unwritable { path: folder.into(), cause: error.to_string() };
        fs::create_dir_all(folder).map_err(unwritable)?;
        // Joining makes the empty path mean the current folder, as it does for the files in it.
        let path = Path::new(".").join(folder).canonicalize().map_err(unwritable)?.join(LOCK_FILE);

        let mut held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
        match held.entry(path.clone()) {
            Entry::Occupied(mut entry) => entry.get_mut().users += 1,
            Entry::Vacant(entry) => {
                let Some(file) = try_lock(&path).map_err(unwritable)? else {
                    return Err(Error::Locked { folder: folder.into() });
                };
                check_writable(&path).map_err(unwritable)?;
                entry.insert(Held { _file: file, users: 1 });
            }
        }
        Ok(Self { path })
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        let mut held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(lock) = held.get_mut(&self.path) else { return };
        lock.users -= 1;
        if lock.users == 0 {
            // The file goes while it is still locked. If it stays, it stops nobody.
            _ = fs::remove_file(&self.path);
            held.remove(&self.path);
        }
    }
}

/// The file at `path`, locked, or `None` if another process has locked it.
fn try_lock(path: &Path) -> io::Result<Option<File>> {
    loop {
        let file = File::options().append(true).create(true).open(path)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => {
                // Some cluster file systems are mounted without locks, and still take checkpoints.
                tracing::warn!(
                    "cannot lock {}, so a second run there will not be refused: {error}",
                    path.display()
                );
                return Ok(Some(file));
            }
        }
        // The last holder may have removed this file between our opening and locking it.
        match fs::metadata(path) {
            Ok(current) if current.ino() == file.metadata()?.ino() => return Ok(Some(file)),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
}

/// Makes and removes a folder beside the lock's file, which a killed run may have left and which
/// therefore proves nothing.
fn check_writable(lock_file: &Path) -> io::Result<()> {
    let probe = lock_file.with_extension("probe");
    fs::create_dir_all(&probe)?;
    fs::remove_dir(&probe)
}
