//! What can go wrong with files of tensors.

use std::path::{Path, PathBuf};

/// The result of saving or loading.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A file or checkpoint that could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant and fields")]
pub enum Error {
    #[error(transparent)]
    Tensor(#[from] meshloom_tensor::Error),
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: String },
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: String },
    #[error("{} has format {format}, which only a newer release reads", path.display())]
    NewerFormat { path: PathBuf, format: u64 },
    #[error("every checkpoint in {} is damaged:\n  {}", folder.display(), causes.join("\n  "))]
    AllDamaged { folder: PathBuf, causes: Vec<String> },
    #[error("{} is there already; resume from it, or save to another folder", path.display())]
    Exists { path: PathBuf },
    #[error("{} was saved from something else:\n  {}", path.display(), listed(differences))]
    Mismatch { path: PathBuf, differences: Vec<String> },
    #[error("another run is writing to {}; wait for it to end, or use another folder", folder.display())]
    Locked { folder: PathBuf },
    #[error("cannot write to the folder {}: {cause}", path.display())]
    Unwritable { path: PathBuf, cause: String },
    #[error("`{tensor}` holds values that are not finite, so {} is not written", path.display())]
    NotFinite { path: PathBuf, tensor: String },
}

impl Error {
    /// Whether a disk, a backend or the numbers failed, and the call and its input were valid.
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Write { .. } | Self::NotFinite { .. })
            || matches!(self, Self::Tensor(error) if error.is_failure())
    }

    pub(crate) fn read(path: &Path, cause: impl ToString) -> Self {
        Self::Read { path: path.into(), cause: cause.to_string() }
    }

    pub(crate) fn write(path: &Path, cause: impl ToString) -> Self {
        Self::Write { path: path.into(), cause: cause.to_string() }
    }
}

impl From<meshloom_runtime::Error> for Error {
    fn from(error: meshloom_runtime::Error) -> Self {
        Self::Tensor(error.into())
    }
}

fn listed(lines: &[String]) -> String {
    const MOST: usize = 20;
    let shown = lines[..lines.len().min(MOST)].join("\n  ");
    if lines.len() > MOST { format!("{shown}\n  and {} more", lines.len() - MOST) } else { shown }
}
