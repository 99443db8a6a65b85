//! What can go wrong in a backend.

/// A backend's failure.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No backend has that name.
    #[error("there is no backend `{name}`{hint}")]
    Unknown {
        /// The name that was asked for.
        name: String,
        /// A near miss, and the names that exist.
        hint: String,
    },
    /// The backend's crate is not in this program.
    #[error(
        "the backend `{name}` is not linked; depend on its crate and add `use {library} as _;`"
    )]
    NotLinked {
        /// The backend.
        name: String,
        /// Its crate, as Rust spells it.
        library: &'static str,
    },
    /// The backend lacks its hardware or its library.
    #[error("the backend `{name}` has no device: {reason}")]
    NoDevice {
        /// The backend.
        name: String,
        /// What is missing, and how to get it.
        reason: String,
    },
    /// The backend has what it needs, but did not start.
    #[error("the backend `{name}` failed to start: {reason}")]
    Start {
        /// The backend.
        name: String,
        /// What went wrong.
        reason: String,
    },
    /// A program could not be compiled.
    #[error("compilation failed: {0}")]
    Compile(String),
    /// A call was given buffers that it cannot take.
    #[error("{0}")]
    Argument(String),
    /// A transfer or a program failed.
    #[error("{0}")]
    Run(String),
    /// A tensor, or the working memory of an op, does not fit.
    #[error("out of memory while allocating {bytes} bytes")]
    OutOfMemory {
        /// The size that was asked for.
        bytes: usize,
    },
}

/// What can go wrong with a tensor on the host.
impl From<meshloom_ir::Error> for Error {
    fn from(error: meshloom_ir::Error) -> Self {
        match error {
            meshloom_ir::Error::OutOfMemory { bytes } => Self::OutOfMemory { bytes },
            other => Self::Run(other.to_string()),
        }
    }
}

/// What can go wrong in the interpreter.
impl From<meshloom_eval::Error> for Error {
    fn from(error: meshloom_eval::Error) -> Self {
        match error {
            meshloom_eval::Error::Ir(error) => error.into(),
            other => Self::Run(other.to_string()),
        }
    }
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
