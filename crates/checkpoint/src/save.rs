//! Writing one process's part of a checkpoint, and publishing the whole.

use std::fs::{self, File};
use std::io::{self, Write};

use std::path::{Path, PathBuf};
use std::sync::Arc;

use meshloom_mesh::Device;
use meshloom_runtime::Array;
use xxhash_rust::xxh3::xxh3_64;

use crate::file::sizes;
use crate::manifest::{Entry, Manifest, Piece, hex, manifest_path, shards_path};
use crate::{Error, Result, TensorWriter, check_finite};

pub(crate) type WriteHook = Arc<dyn Fn(&Path) -> io::Result<()> + Send + Sync>;

/// A snapshot on its way to disk. While it holds an array, no step can overwrite its buffers.
pub(crate) struct Save {
    pub(crate) arrays: Vec<(String, Array)>,
    pub(crate) manifest: Manifest,
    pub(crate) process: usize,
    pub(crate) staging: PathBuf,
    pub(crate) target: PathBuf,
    pub(crate) before_write: WriteHook,
    pub(crate) only_finite: bool,
}

impl Save {
    /// Returns whether the checkpoint is published, which the last process to finish does.
    pub(crate) fn run(mut self) -> Result<bool> {
        let _span = tracing::info_span!("save checkpoint", step = self.manifest.step).entered();
        let published = self.write_part().and_then(|()| self.publish());
        if published.is_err() {
            // Renaming first keeps another process from publishing what is left of the folder.
            let discarded = self.staging.with_added_extension("old");
            _ = fs::rename(&self.staging, &discarded).and_then(|()| fs::remove_dir_all(discarded));
        }
        published
    }

    /// Gives the folder its name if every process's part is there.
    fn publish(&self) -> Result<bool> {
        if !self
            .manifest
            .processes
            .iter()
            .all(|&process| manifest_path(&self.staging, process).exists())
        {
            return Ok(false);
        }
        let publish = |target: &Path| {
            let renamed = sync(&self.staging).and_then(|()| fs::rename(&self.staging, target));
            // Two processes may both find that they were the last.
            renamed.or_else(|error| {
                if self.staging.exists() || !target.exists() { Err(error) } else { Ok(()) }
            })?;
            target.parent().map_or(Ok(()), sync)
        };
        self.attempt(&self.target, publish).map(|()| true)
    }

    fn write_part(&mut self) -> Result<()> {
        self.attempt(&self.staging, |folder| fs::create_dir_all(folder))?;
        let is_own = |(device, _): &(Device, _)| device.process() == self.process;
        let owned: Vec<Vec<_>> = self
            .arrays
            .iter()
            .map(|(_, array)| array.owners().into_iter().filter(is_own).collect())
            .collect();
        let key = |name: &str, device: Device| format!("{name}@{}", device.id());
        let mut header = Vec::new();
        for ((name, array), shards) in self.arrays.iter().zip(&owned) {
            header.extend(shards.iter().map(|(device, region)| {
                (key(name, *device), array.ty().with_shape(sizes(region)))
            }));
        }
        let path = shards_path(&self.staging, self.process);
        self.attempt(&path, |_| Ok(()))?;
        let mut writer = TensorWriter::create(&path, header)?;
        for ((name, array), shards) in std::mem::take(&mut self.arrays).into_iter().zip(owned) {
            let mut pieces = Vec::new();
            for (device, region) in shards {
                let shard = array
                    .shard(device)?
                    .ok_or_else(|| Error::write(&path, format!("{device} is not local")))?;
                if self.only_finite {
                    check_finite(&shard.data, &name, &self.target)?;
                }
                self.attempt(&path, |_| Ok(()))?;
                writer.write(&shard.data)?;
                pieces.push(Piece {
                    key: key(&name, device),
                    region,
                    checksum: hex(xxh3_64(shard.data.bytes())),
                });
            }
            self.manifest.tensors.insert(name, Entry { ty: array.ty().clone(), pieces });
        }
        writer.finish()?;
        // The manifest appears last and whole, so its presence says that this part is complete.
        self.attempt(&manifest_path(&self.staging, self.process), |path| {
            let draft = path.with_extension("draft");
            let mut file = File::create(&draft)?;
            file.write_all(self.manifest.to_json().as_bytes())?;
            file.sync_all().and_then(|()| fs::rename(draft, path))
        })
    }

    fn attempt(&self, path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        (self.before_write)(path)
            .and_then(|()| write(path))
            .map_err(|error| Error::write(path, error))
    }
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}
