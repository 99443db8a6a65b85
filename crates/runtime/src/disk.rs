//! The backend's executables on disk, shared between runs and between processes.
//!
//! An entry is named by the hash of all that went into it, and starts with a checksum. It appears
//! by an atomic rename, so any number of writers may race.

use std::hash::Hash;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use meshloom_backend::{Client, Executable, Program};
use meshloom_ir::{Op, decompose};
use xxhash_rust::xxh3::{Xxh3, xxh3_128_with_seed};

use crate::{CompileOptions, Metric, Result, Runtime};

impl Runtime {
    /// Has the backend compile one per-device program, or restore it from the cache folder.
    pub(crate) fn compile_program(
        &self,
        program: &Program,
        options: &CompileOptions,
    ) -> Result<Arc<dyn Executable>> {
        let _span = tracing::info_span!("backend compile").entered();
        let Some(folder) = &self.settings().cache_dir else {
            return Ok(self.client().compile(program)?);
        };
        let key = key(self.client(), program, options)?;
        let path = folder.join(format!("{key:032x}.executable"));
        let stored = std::fs::read(&path).unwrap_or_default();
        let intact =
            stored.split_first_chunk().filter(|(sum, bytes)| **sum == checksum(key, bytes));
        if let Some(executable) =
            intact.and_then(|(_, bytes)| self.client().deserialize(program, bytes).ok())
        {
            self.metrics().count(Metric::PersistentCacheHit);
            return Ok(executable);
        }
        self.metrics().count(Metric::PersistentCacheMiss);
        let executable = self.client().compile(program)?;
        if let Some(bytes) = executable.serialize()?
            && let Err(error) = store(folder, &path, &checksum(key, &bytes), &bytes)
        {
            tracing::warn!(
                "cannot write {}, so it will be compiled again: {error}",
                path.display()
            );
        }
        Ok(executable)
    }
}

fn key(client: &dyn Client, program: &Program, options: &CompileOptions) -> Result<u128> {
    let versions = (env!("CARGO_PKG_VERSION"), client.name(), client.version());
    let Program { graph, devices, aliases, busy_devices, .. } = program;
    let mut hasher = Xxh3::new();
    (versions, options, devices, aliases, busy_devices, graph.to_string()).hash(&mut hasher);
    // The text only names a user's op, whose code may have changed since an entry was written.
    if graph.any(&|node| matches!(node.op, Op::Custom(_))) {
        decompose(graph, &|_, _| true)?.to_string().hash(&mut hasher);
    }
    Ok(hasher.digest128())
}

/// Seeded by the key, so that an entry under another's name counts as damaged.
fn checksum(key: u128, bytes: &[u8]) -> [u8; 16] {
    xxh3_128_with_seed(bytes, key as u64).to_le_bytes()
}

fn store(folder: &Path, path: &Path, checksum: &[u8], bytes: &[u8]) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(checksum)?;
    file.write_all(bytes)?;
    Ok(file.persist(path).map(drop)?)
}
