//! What can be wrong with a spec or a sharding string.

/// The result of reading or resolving a spec.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A spec or sharding string that is malformed, or does not fit its mesh or tensor.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant and fields")]
pub enum Error {
    #[error(transparent)]
    Mesh(#[from] meshloom_mesh::Error),
    #[error("cannot read the spec `{text}`: {cause}; write it like `(x,None)` or `((x,y),_)`")]
    Syntax { text: String, cause: String },
    #[error("`{spec}` is for a tensor of rank {entries}, but this one has rank {rank}")]
    Rank { spec: String, entries: usize, rank: usize },
    #[error("the spec `{spec}` uses axis `{axis}` twice")]
    RepeatedAxis { spec: String, axis: String },
    #[error("cannot use the XLA sharding `{text}`: {cause}")]
    Xla { text: String, cause: String },
}
