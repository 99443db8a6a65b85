//! Filling a model from the files that Hugging Face publishes.

use std::collections::{BTreeMap, BTreeSet};

use meshloom_checkpoint::TensorFile;
use meshloom_ir::DType;
use meshloom_tensor::{Tensor, Tree};

use crate::{Config, Error, Repo, Result};

/// Tensors that files hold and no model needs, since they are derived or only count steps.
const DERIVED: [&str; 4] = [".attn.bias", ".attn.masked_bias", ".inv_freq", ".num_batches_tracked"];
const HEAD: &str = "lm_head.weight";

/// Where a file keeps one tensor of a model.
pub(crate) struct Stored {
    pub(crate) name: String,
    /// It is this part of so many equal ones along the last dimension.
    pub(crate) part: (usize, usize),
    /// Whether it is an embedding that also serves as the output layer.
    pub(crate) is_tied: bool,
}

impl Stored {
    pub(crate) fn whole(name: String) -> Self {
        Self { name, part: (0, 1), is_tied: false }
    }
}

/// `model` with each tensor deferred to its place in the repository's files, as `f32`. A tensor
/// that is missing, of another shape, or left over is an error.
pub(crate) fn load<M: Tree>(model: &M, repo: &Repo, stored: impl Fn(&str) -> Stored) -> Result<M> {
    let (files, mut used) = (open(repo)?, BTreeSet::new());
    let misfit = |problem| Error::Weights { model: repo.to_string(), problem };
    let mut loaded = Vec::<Tensor>::new();
    for (path, tensor) in model.named_tensors() {
        let Stored { name, part: (index, parts), is_tied } = stored(&path);
        // A file may lack the prefix of the base model, and may keep a tied table under either name.
        let spellings =
            [Some(&*name), name.split_once('.').map(|(_, rest)| rest), is_tied.then_some(HEAD)];
        let found = spellings.into_iter().flatten().find_map(|name| files.get_key_value(name));
        let (key, file) = found.ok_or_else(|| misfit(format!("`{name}` is missing")))?;
        used.extend([key.as_str()].into_iter().chain(is_tied.then_some(HEAD)));

        let (mut shape, mut block) =
            (tensor.shape().to_vec(), Vec::from_iter(tensor.shape().iter().map(|&n| 0..n)));
        if let (Some(size), Some(range)) = (shape.last_mut(), block.last_mut()) {
            (*range, *size) = (index * *size..(index + 1) * *size, parts * *size);
        }
        let ty = file.ty(key)?;
        if ty.shape != shape || !ty.dtype.is_float() {
            return Err(misfit(format!(
                "`{key}` is {ty}, but should be floats of shape {shape:?}"
            )));
        }
        loaded.push(file.block(key, &block, DType::F32)?);
    }
    let is_extra = |name: &&String| {
        !used.contains(name.as_str()) && !DERIVED.iter().any(|end| name.ends_with(end))
    };
    match files.keys().filter(is_extra).collect::<Vec<_>>()[..] {
        [] => Ok(model.with_tensors(loaded)),
        ref extra @ [first, ..] => {
            Err(misfit(format!("{} tensors are left over, such as `{first}`", extra.len())))
        }
    }
}

/// Each tensor's name, with the file that holds it.
fn open(repo: &Repo) -> Result<BTreeMap<String, TensorFile>> {
    const SINGLE: &str = "model.safetensors";
    const INDEX: &str = "model.safetensors.index.json";
    let has_single = repo.at_hand(SINGLE).is_some()
        || repo.at_hand(INDEX).is_none() && repo.find(SINGLE)?.is_some();
    let names = match if has_single { None } else { repo.find(INDEX)? } {
        Some(index) => Config::read(&index)?
            .require::<BTreeMap<String, String>>("weight_map")?
            .into_values()
            .collect(),
        None => BTreeSet::from([SINGLE.to_owned()]),
    };
    let mut files = BTreeMap::new();
    for name in names {
        let file = TensorFile::open(&repo.get(&name)?)?;
        files.extend(file.names().map(|name| (name.to_owned(), file.clone())));
    }
    Ok(files)
}
