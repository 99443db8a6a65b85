//! What can go wrong with tensors.

use meshloom_ir::Source;

/// The result of reading a tensor or calling a compiled function.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The first thing that went wrong on the way to a value.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant and fields")]
pub enum Error {
    #[error(transparent)]
    Runtime(meshloom_runtime::Error),
    /// An op or a call that does not accept what it was given.
    #[error("{place}: {problem}")]
    Invalid { place: Source, problem: String },
    /// A [`Layout`](crate::Layout) that does not fit its tree or its mesh.
    #[error("{0}")]
    Layout(String),
    #[error("{place}: reading a value breaks the graph, which `full_graph` and pipelines forbid")]
    GraphBreak { place: Source },
    #[error(
        "a tensor was kept from inside a traced function; return it from that function instead"
    )]
    Escaped,
    #[error("this tensor was donated to a step that failed; restore the state from a checkpoint")]
    Donated,
    #[error(
        "a compiled function was captured {limit} times because `{field}` keeps changing ({change}); make it a tensor of one shape, or raise the recompile limit"
    )]
    RecompileLimit { limit: usize, field: String, change: String },
    #[error("`{argument}` is {given}, but was {expected} until the recheck threshold")]
    LayoutChanged { argument: String, given: String, expected: String },
}

impl Error {
    /// Whether the backend failed or computed wrongly, and the call and its input were valid.
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Runtime(error) if error.is_failure())
    }

    #[track_caller]
    pub(crate) fn invalid(problem: impl ToString) -> Self {
        Self::Invalid { place: crate::trace::current_line(), problem: problem.to_string() }
    }
}

impl<E: Into<meshloom_runtime::Error>> From<E> for Error {
    fn from(error: E) -> Self {
        Self::Runtime(error.into())
    }
}
