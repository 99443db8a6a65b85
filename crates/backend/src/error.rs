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
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
