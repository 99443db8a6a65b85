//! What one process saved. `docs/checkpoints.md` describes the format.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use meshloom_ir::Type;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::{Error, Result};

/// The version of the manifest's layout, which every manifest records.
const FORMAT: u64 = 1;

/// Whatever else a checkpoint should remember, such as the position in the data.
pub type Notes = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) step: u64,
    /// All the processes that saved a part.
    pub(crate) processes: Vec<usize>,
    pub(crate) notes: Notes,
    /// Every tensor, with the pieces that this process wrote.
    pub(crate) tensors: BTreeMap<String, Entry>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Entry {
    #[serde(flatten)]
    pub(crate) ty: Type,
    pub(crate) pieces: Vec<Piece>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Piece {
    /// Its name in the process's safetensors file.
    pub(crate) key: String,
    pub(crate) region: Vec<Range<usize>>,
    pub(crate) checksum: String,
}

pub(crate) fn manifest_path(folder: &Path, process: usize) -> PathBuf {
    folder.join(format!("manifest-{process}.json"))
}

pub(crate) fn shards_path(folder: &Path, process: usize) -> PathBuf {
    folder.join(format!("shards-{process}.safetensors"))
}

pub(crate) fn hex(checksum: u64) -> String {
    format!("{checksum:016x}")
}

impl Manifest {
    pub(crate) fn to_json(&self) -> String {
        let contents = json!(self);
        let checksum = hex(xxh3_64(contents.to_string().as_bytes()));
        format!("{}\n", json!({ "format": FORMAT, "checksum": checksum, "contents": contents }))
    }

    pub(crate) fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(|error| Error::read(path, error))?;
        let file: Value =
            serde_json::from_slice(&bytes).map_err(|error| Error::read(path, error))?;
        if let Some(format) = file["format"].as_u64().filter(|&format| format > FORMAT) {
            return Err(Error::NewerFormat { path: path.into(), format });
        }
        if file["format"] != FORMAT
            || file["checksum"] != hex(xxh3_64(file["contents"].to_string().as_bytes()))
        {
            return Err(Error::read(path, "its checksum is wrong"));
        }
        Self::deserialize(&file["contents"]).map_err(|error| Error::read(path, error))
    }
}
