//! Rewrites a recorded graph into what a model written in Rust would have given. These run only when a
//! graph is new, so they add nothing to a step.

mod dead_outputs;
mod hoist;
mod paths;
mod rms_norm;

use meshloom::compiler::Computation;

use crate::error::Result;

/// What the name of an input starts with if it is a parameter.
pub(crate) const PARAMETER_PREFIX: &str = "model.";

pub(crate) fn run(mut computation: Computation) -> Result<Computation> {
    let graph = dead_outputs::drop_unread(&computation.graph)?;
    let graph = rms_norm::fuse(&graph)?;
    let graph = hoist::out_of_pipelines(&graph)?;
    let paths: Vec<_> =
        computation.names.iter().map(|name| name.strip_prefix(PARAMETER_PREFIX)).collect();
    computation.graph = paths::label(&graph, &paths)?;
    Ok(computation)
}
