//! How many bytes of a language model's stored weights the making of one token must read.

use std::collections::BTreeMap;
use std::env;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

/// The ends of the names of GPT-2's stored masks, and of its table of positions.
const HARDLY_READ: [&str; 3] = [".attn.bias", ".attn.masked_bias", "wpe.weight"];
/// Only one row of the embedding is read, unless it is also the head.
const EMBEDDINGS: [&str; 2] = ["wte.weight", "embed_tokens.weight"];

/// `model` is a folder, or the id of a model in Hugging Face's cache.
pub(super) fn bytes_read_for_a_token(model: &str) -> Result<u64> {
    let folder = if Path::new(model).is_dir() { model.into() } else { cached_folder(model)? };
    let mut sizes = BTreeMap::new();
    for entry in fs::read_dir(&folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "safetensors") {
            sizes.extend(tensor_sizes(&path).with_context(|| path.display().to_string())?);
        }
    }
    ensure!(!sizes.is_empty(), "{} has no weights", folder.display());
    let has_own_head = sizes.contains_key("lm_head.weight");
    let mut bytes = 0;
    for (name, size) in sizes {
        let is_among = |ends: &[&str]| ends.iter().any(|end| name.ends_with(end));
        let is_hardly_read = is_among(&HARDLY_READ) || (has_own_head && is_among(&EMBEDDINGS));
        if !is_hardly_read {
            bytes += size;
        }
    }
    Ok(bytes)
}

/// The bytes of each tensor. A safetensors file starts with the length of its header, which is JSON.
fn tensor_sizes(path: &Path) -> Result<BTreeMap<String, u64>> {
    #[derive(Deserialize)]
    struct Entry {
        /// The entry `__metadata__` has none.
        data_offsets: Option<[u64; 2]>,
    }

    let mut file = File::open(path)?;
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let mut header = Vec::new();
    file.take(u64::from_le_bytes(length)).read_to_end(&mut header)?;
    let mut sizes = BTreeMap::new();
    for (name, entry) in serde_json::from_slice::<BTreeMap<String, Entry>>(&header)? {
        if let Some([start, end]) = entry.data_offsets {
            sizes.insert(name, end.saturating_sub(start));
        }
    }
    Ok(sizes)
}

/// The same as `meshloom_hub::Repo` finds, which would be slow to build for this.
fn cached_folder(id: &str) -> Result<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = variable("HF_HOME").or_else(|| Some(cache?.join("huggingface")));
    let hub = variable("HF_HUB_CACHE").or_else(|| Some(home?.join("hub")));
    let repo = hub.context("HOME is not set")?.join(format!("models--{}", id.replace('/', "--")));
    let commit = fs::read_to_string(repo.join("refs/main"));
    let commit = commit.with_context(|| format!("{id} is not in {}", repo.display()))?;
    Ok(repo.join("snapshots").join(commit.trim()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// For a model whose tensors have 1, 10, 100 and so on bytes.
    fn bytes(names: &[&str]) -> u64 {
        let mut header = json!({ "__metadata__": { "format": "pt" } });
        for (power, name) in (0..).zip(names) {
            header[name] = json!({ "data_offsets": [5, 5 + 10_u64.pow(power)] });
        }
        let header = header.to_string();
        let folder = tempfile::tempdir().unwrap();
        let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
        fs::write(folder.path().join("model.safetensors"), file).unwrap();
        bytes_read_for_a_token(folder.path().to_str().unwrap()).unwrap()
    }

    #[test]
    fn masks_positions_and_an_untied_embedding_do_not_count() {
        assert_eq!(
            bytes(&["wte.weight", "wpe.weight", "h.0.attn.bias", "h.0.attn.c_attn.bias"]),
            1001
        );
        assert_eq!(bytes(&["model.embed_tokens.weight", "lm_head.weight"]), 10);
    }
}
