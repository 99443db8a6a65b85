//! Reading a checkpoint onto any mesh.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use meshloom_ir::{DType, Literal, Type};
use meshloom_runtime::Region;
use meshloom_tensor::{Tensor, Tree};

use crate::file::sizes;
use crate::fit::{OptionalFields, fits, is_placeholder};
use crate::manifest::{Manifest, Notes, Piece, hex, manifest_path, shards_path};
use crate::{Error, Result, TensorFile};

/// A complete checkpoint whose checksums are right.
pub struct Checkpoint {
    path: PathBuf,
    step: u64,
    notes: Notes,
    tensors: BTreeMap<String, Arc<Stored>>,
}

struct Stored {
    ty: Type,
    pieces: Vec<(TensorFile, Piece)>,
}

impl Checkpoint {
    /// Opens the checkpoint in the folder `path`, and checks all of it, a piece at a time.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_checking(path, |_| true)
    }

    /// Checks only the data of the files, numbered from 0, that `should_hash` picks.
    pub(crate) fn open_checking(path: &Path, should_hash: impl Fn(usize) -> bool) -> Result<Self> {
        let _span = tracing::info_span!("open checkpoint").entered();
        let Manifest { step, processes, notes, .. } = Manifest::read(&manifest_path(path, 0))?;
        let mut tensors = BTreeMap::<String, Stored>::new();
        for (number, &process) in processes.iter().enumerate() {
            let manifest = Manifest::read(&manifest_path(path, process))?;
            let shards = shards_path(path, process);
            if manifest.step != step {
                return Err(Error::read(
                    path,
                    format!("it mixes steps {step} and {}", manifest.step),
                ));
            }
            let file = TensorFile::open(&shards)?;
            for (name, entry) in manifest.tensors {
                let stored = tensors
                    .entry(name.clone())
                    .or_insert(Stored { ty: entry.ty, pieces: Vec::new() });
                for piece in entry.pieces {
                    let fits = piece.region.len() == stored.ty.rank()
                        && *file.ty(&piece.key)? == stored.ty.with_shape(sizes(&piece.region));
                    let is_intact = fits
                        && (!should_hash(number)
                            || hex(file.checksum(&piece.key)?) == piece.checksum);
                    if !is_intact {
                        return Err(Error::read(
                            &shards,
                            format!("the data of `{name}` is damaged"),
                        ));
                    }
                    stored.pieces.push((file.clone(), piece));
                }
            }
        }
        for (name, stored) in &tensors {
            stored.ty.check().map_err(|error| Error::read(path, error))?;
            let held: usize = stored
                .pieces
                .iter()
                .map(|(_, piece)| sizes(&piece.region).iter().product::<usize>())
                .sum();
            if held != stored.ty.elements() {
                return Err(Error::read(
                    path,
                    format!("it has {held} elements of `{name}`, a {}", stored.ty),
                ));
            }
        }
        let tensors = tensors.into_iter().map(|(name, stored)| (name, Arc::new(stored))).collect();
        Ok(Self { path: path.into(), step, notes, tensors })
    }

    /// Its folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The step after which it was saved.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// What was saved beside the tensors.
    pub fn notes(&self) -> &Notes {
        &self.notes
    }

    /// How the saved tensors differ from those of `tree` in their paths and types, as far as that
    /// keeps them from being [loaded](Self::load) into it.
    pub fn differences(&self, tree: &impl Tree) -> Vec<String> {
        let wanted: BTreeMap<_, _> = tree.named_tensors().into_iter().collect();
        let optional = OptionalFields::of(tree);
        let mut differences = Vec::new();
        for (name, tensor) in &wanted {
            match self.tensors.get(name) {
                None if optional.contain(name) => {}
                None => differences.push(format!("`{name}` is not in the checkpoint")),
                Some(stored) if fits(&stored.ty, tensor) => {}
                Some(stored) => differences.push(format!(
                    "`{name}` was {}, and is now {}",
                    stored.ty,
                    tensor.ty()
                )),
            }
        }
        for name in self.tensors.keys() {
            if !wanted.contains_key(name) && !optional.contain(name) {
                differences.push(format!("`{name}` is only in the checkpoint"));
            }
        }
        differences
    }

    /// `template` with the saved values, in the template's placements. Each device reads the
    /// parts that it needs when a program first uses them.
    ///
    /// A 16-bit float may be loaded as `f32`. A `#[tree(optional)]` tensor that was not saved keeps
    /// the template's value.
    pub fn load<T: Tree>(&self, template: &T) -> Result<T> {
        let differences = self.differences(template);
        if !differences.is_empty() {
            return Err(Error::Mismatch { path: self.path.clone(), differences });
        }
        Ok(template.map_named(|name, like| {
            let stored = match self.tensors.get(name) {
                Some(stored) if !is_placeholder(like) => stored.clone(),
                _ => return like.clone(),
            };
            let dtype = like.dtype();
            let saved =
                Tensor::deferred(like.ty().clone(), move |region: &Region, out: &mut [u8]| {
                    stored.read_as(dtype, region, out)
                });
            like.placement().map_or(saved.clone(), |placement| saved.reshard(&placement))
        }))
    }
}

impl Stored {
    fn read_as(
        &self,
        dtype: DType,
        region: &Region,
        out: &mut [u8],
    ) -> meshloom_runtime::Result<()> {
        if dtype == self.ty.dtype {
            return self.read(region, out);
        }
        let mut narrow = Literal::zeros(self.ty.with_shape(sizes(region)));
        self.read(region, narrow.bytes_mut())?;
        out.copy_from_slice(narrow.convert(dtype).bytes());
        Ok(())
    }

    fn read(&self, region: &Region, out: &mut [u8]) -> meshloom_runtime::Result<()> {
        for (file, piece) in &self.pieces {
            let ranges = piece.region.iter().zip(region);
            let overlap: Vec<_> =
                ranges.map(|(a, b)| a.start.max(b.start)..a.end.min(b.end)).collect();
            file.read_into(&piece.key, &piece.region, &overlap, region, out)?;
        }
        Ok(())
    }
}
