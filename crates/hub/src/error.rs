//! What can be wrong with a model's files.

use std::path::{Path, PathBuf};

/// The result of reading or writing a model.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A model that cannot be found, read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant and fields")]
pub enum Error {
    #[error("`{0}` is neither a folder nor a Hugging Face id such as `openai-community/gpt2`")]
    UnknownModel(String),
    #[error(
        "there is no folder `{0}`, and the Hugging Face Hub has no such model or wants an HF_TOKEN"
    )]
    Denied(String),
    #[error("the model `{model}` has no `{file}`")]
    MissingFile { model: String, file: String },
    #[error("cannot download {url}: {cause}")]
    Download { url: String, cause: String },
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("{}, line {line}: {cause}", path.display())]
    Line { path: PathBuf, line: usize, cause: String },
    #[error("{file}: the setting `{key}` {cause}")]
    Setting { file: String, key: String, cause: String },
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
    #[error("the chat template {0}")]
    ChatTemplate(String),
    #[error("the model `{model}` has no revision `{revision}`")]
    UnknownRevision { model: String, revision: String },
    #[error("the weights of `{model}` do not fit the model:\n  {problem}")]
    Weights { model: String, problem: String },
    /// A prompt or a sequence that the model cannot take.
    #[error("{0}")]
    Input(String),
    #[error(transparent)]
    TensorFile(#[from] meshloom_checkpoint::Error),
    #[error(transparent)]
    Tensor(#[from] meshloom_tensor::Error),
}

impl From<meshloom_runtime::Error> for Error {
    fn from(error: meshloom_runtime::Error) -> Self {
        Self::Tensor(error.into())
    }
}

impl Error {
    /// Whether a disk, the network or a backend failed, and the call and its input were valid.
    pub fn is_failure(&self) -> bool {
        match self {
            Self::Download { .. } => true,
            Self::TensorFile(error) => error.is_failure(),
            Self::Tensor(error) => error.is_failure(),
            _ => false,
        }
    }

    pub(crate) fn file(path: &Path, cause: impl ToString) -> Self {
        Self::File { path: path.into(), cause: cause.to_string() }
    }
}
