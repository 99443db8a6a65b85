//! Why a graph cannot be pipelined.

use meshloom_ir::Source;

/// A schedule, a cut or a graph that does not work.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The graph is not well formed.
    #[error(transparent)]
    Ir(#[from] meshloom_ir::Error),
    /// The mesh lacks the pipeline's axis.
    #[error(transparent)]
    Mesh(#[from] meshloom_mesh::Error),
    /// The graph cannot be differentiated.
    #[error(transparent)]
    Gradient(#[from] meshloom_autodiff::Error),
    /// The graph cannot be partitioned.
    #[error(transparent)]
    Partition(#[from] meshloom_spmd::Error),
    /// A schedule is unknown, incomplete or past the limits.
    #[error("{0}")]
    Schedule(String),
    /// A schedule's ranks would wait for each other for ever.
    #[error("the schedule `{name}` would deadlock: {cycle}")]
    Deadlock {
        /// The schedule.
        name: String,
        /// Who waits for whom.
        cycle: String,
    },
    /// The cuts do not fit the model or the mesh.
    #[error("{0}")]
    Cut(String),
    /// An op cannot run on one microbatch at a time.
    #[error("{place}: `{op}` cannot be split into microbatches: {why}")]
    Microbatch {
        /// The op's line.
        place: Source,
        /// Its name.
        op: String,
        /// What it does with the batch.
        why: &'static str,
    },
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
