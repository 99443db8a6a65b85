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
    /// For a [source of batches](crate::data::Batches) to report its own faults with.
    #[error("the data cannot be used: {0}")]
    Data(String),
    #[error("{0}")]
    Setting(String),
    #[error(transparent)]
    Tensor(#[from] meshloom_tensor::Error),
    #[error(transparent)]
    Checkpoint(#[from] meshloom_checkpoint::Error),
    #[error(
        "step {step} has loss {loss} and gradient norm {grad_norm}, so the run stops and is not saved; try a lower learning rate"
    )]
    NotFinite { step: usize, loss: f32, grad_norm: f32 },
    #[error("the run needs about {} MiB of memory, but {} MiB are available; try a smaller batch, microbatches, recomputation or freezing weights", needed >> 20, available >> 20)]
    OutOfMemory { needed: u64, available: u64 },
}

/// Refuses a setting with `problem` unless `holds`.
pub(crate) fn require(holds: bool, problem: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Setting(problem.into())) }
}

impl From<meshloom_runtime::Error> for Error {
    fn from(error: meshloom_runtime::Error) -> Self {
        Self::Tensor(error.into())
    }
}

impl Error {
    /// Whether the run failed although its settings and its input were valid.
    pub fn is_failure(&self) -> bool {
        match self {
            Self::Model(error) => error.is_failure(),
            Self::Tensor(error) => error.is_failure(),
            Self::Checkpoint(error) => error.is_failure(),
            other => matches!(other, Self::NotFinite { .. }),
        }
    }

    pub(crate) fn file(path: &Path, cause: impl ToString) -> Self {
        Self::File { path: path.into(), cause: cause.to_string() }
    }
}
