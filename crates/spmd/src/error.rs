//! Why a graph cannot be partitioned.

use meshloom_ir::{Source, Type};

/// A request that cannot be met.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The graph is not well formed.
    #[error(transparent)]
    Ir(#[from] meshloom_ir::Error),
    /// The request does not fit the graph or the mesh.
    #[error("{0}")]
    Request(String),
    /// The graph holds an op that has no place in a program for one device.
    #[error("{place}: `{op}` cannot be partitioned: {why}")]
    Unsupported {
        /// The op's line.
        place: Source,
        /// Its name.
        op: String,
        /// What to do instead.
        why: &'static str,
    },
    /// A device would need a whole tensor that is split, and the request forbids that.
    #[error("{place}: `{op}` would gather all {} bytes of {ty} on a device, which is forbidden", ty.bytes())]
    FullGather {
        /// The line of the op that needs it.
        place: Source,
        /// That op's name.
        op: String,
        /// The tensor.
        ty: Type,
    },
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
