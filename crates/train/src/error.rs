//! What can stop a training run.

use std::path::{Path, PathBuf};

/// The result of preparing or running a training run.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a run could not start or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant and fields")]
pub enum Error {
    #[error(transparent)]
    Model(#[from] meshloom_models::Error),
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("{}, line {line}: {cause}", path.display())]
    Line { path: PathBuf, line: usize, cause: String },
    #[error("{data}: token {index} is {id}, but the model's vocabulary has ids below {vocabulary}")]
    TokenRange { data: String, index: usize, id: i128, vocabulary: usize },
    #[error("{data} has {tokens} tokens {purpose}, but one batch takes {needed}")]
    TooLittleData { data: String, purpose: &'static str, tokens: usize, needed: usize },
    #[error("{0}")]
    Setting(String),
}

impl Error {
    pub(crate) fn file(path: &Path, cause: impl ToString) -> Self {
        Self::File { path: path.into(), cause: cause.to_string() }
    }
}
