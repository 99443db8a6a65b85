//! What can be wrong with a graph.

use crate::Source;

/// A graph that is not well formed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An op does not accept its operands.
    #[error("{place}: {op} of ({operands}): {problem}")]
    Op {
        /// The line that the op came from.
        place: Source,
        /// The op's name.
        op: Box<str>,
        /// The operands' types.
        operands: Box<str>,
        /// The rule that they break.
        problem: String,
    },
    /// A type is past the limits, or data does not fit its type.
    #[error("{0}")]
    Type(String),
    /// Text that is not a graph.
    #[error("line {line}: {problem}")]
    Parse {
        /// The line, from 1.
        line: usize,
        /// What was expected there.
        problem: String,
    },
    /// The host has no room for a tensor.
    #[error("out of memory while allocating {bytes} bytes")]
    OutOfMemory {
        /// The size that was asked for.
        bytes: usize,
    },
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
