//! Prices many requests for one graph, without writing their programs.

use meshloom_ir::Graph;

use crate::prepare::prepare;
use crate::{Request, Result, search};

/// A rough account of the layouts that a request leads to, over all pipeline stages together. It is
/// good for ranking; the program's own [`Work`](crate::Work) and memory are more exact.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The seconds of a step.
    pub seconds: f64,
    /// The bytes that a device holds through the step: inputs, gradients and saved activations.
    pub step_bytes: f64,
    /// The bytes that it holds for each microbatch that is between its two passes.
    pub microbatch_bytes: f64,
}

/// Calls `explorer` with a function that scores requests. They may differ from `request` in the
/// shape of their mesh, their target and their freedom. Repeated layers are solved once, so a score
/// takes about as long for any number of them.
pub fn explore<T>(
    graph: &Graph,
    request: &Request,
    explorer: impl FnOnce(&dyn Fn(&Request) -> Score) -> T,
) -> Result<T> {
    Ok(search::with_scorer(&prepare(graph, request)?, request, explorer))
}
