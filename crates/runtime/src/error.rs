//! What can go wrong between a graph and its results.

use meshloom_ir::Source;

/// The result of compiling or running.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A program that could not be compiled or run, or data that could not be placed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant and fields")]
pub enum Error {
    #[error(transparent)]
    Mesh(#[from] meshloom_mesh::Error),
    #[error(transparent)]
    Sharding(#[from] meshloom_sharding::Error),
    #[error(transparent)]
    Graph(#[from] meshloom_ir::Error),
    #[error(transparent)]
    Gradient(#[from] meshloom_autodiff::Error),
    #[error(transparent)]
    Lower(#[from] meshloom_pipeline::Error),
    #[error(transparent)]
    Search(#[from] meshloom_autoshard::Error),
    #[error("the step needs {needed} bytes on a device, and the memory limit is {limit}")]
    OverMemoryLimit { needed: u64, limit: u64 },
    #[error(
        "a device would send {sent} bytes, and the budget is {budget}; the most goes to {worst}"
    )]
    OverTrafficBudget { sent: u64, budget: u64, worst: String },
    #[error(transparent)]
    Backend(#[from] meshloom_backend::Error),
    #[error("the variable {name} is `{value}`, but must be {expected}")]
    Variable { name: &'static str, value: String, expected: &'static str },
    #[error("a tensor is placed on the backend `{placed}`, but the runtime's is `{current}`")]
    OtherBackend { placed: &'static str, current: &'static str },
    /// Arrays that do not fit the call that was given them.
    #[error("{0}")]
    Argument(String),
    /// A [`DataSource`](crate::DataSource) could not be read.
    #[error("{0}")]
    Data(String),
    #[error("{place}: {op} differs from the reference: {difference}")]
    Differs { place: Source, op: String, difference: String },
    /// An embedding id or a class that does not exist, which [`Debugging::check`](crate::Debugging)
    /// looks for.
    #[error("{place}: the {what} {index} is out of range, which is from 0 to below {size}")]
    OutOfRange { place: Source, what: &'static str, index: i64, size: usize },
}

impl From<meshloom_compile::Error> for Error {
    fn from(error: meshloom_compile::Error) -> Self {
        use meshloom_compile::Error as Compile;
        match error {
            Compile::Lower(error) => Self::Lower(error),
            Compile::Search(error) => Self::Search(error),
            Compile::OverMemoryLimit { needed, limit } => Self::OverMemoryLimit { needed, limit },
            Compile::OverTrafficBudget { sent, budget, worst } => {
                Self::OverTrafficBudget { sent, budget, worst }
            }
            other => Self::Argument(other.to_string()),
        }
    }
}

impl Error {
    /// Whether the backend failed or computed wrongly, and the call and its input were valid. Work
    /// that is too large for the memory is the caller's to change, whenever that is found.
    pub fn is_failure(&self) -> bool {
        use meshloom_backend::Error::{Compile, Run, Start};
        matches!(self, Self::Backend(Start { .. } | Compile(_) | Run(_)) | Self::Differs { .. })
    }
}
