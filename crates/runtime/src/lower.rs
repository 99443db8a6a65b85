//! The compiler's passes, in order.

use std::sync::Arc;

use meshloom_ir::{Graph, Op, simplify};
use meshloom_mesh::Target;
use meshloom_spmd::{Partitioned, Request, partition};
use tracing::info_span;

use crate::{Computation, Result};

/// The program that each device runs.
pub(crate) fn lower(computation: &Computation, target: Target) -> Result<Partitioned> {
    let graph = info_span!("differentiate").in_scope(|| plain_graph(computation))?;
    let mut request = Request::new(&graph, computation.mesh.clone());
    request.inputs.clone_from(&computation.inputs);
    request.aliases.clone_from(&computation.aliases);
    request.target = target;
    Ok(info_span!("partition").in_scope(|| partition(&graph, &request))?)
}

/// The computation for one device, with its gradients written out.
pub(crate) fn plain_graph(computation: &Computation) -> Result<Graph> {
    let expanded = if computation.options.remat {
        meshloom_autodiff::expand(&with_remat(&computation.graph)?)?
    } else {
        meshloom_autodiff::expand(&computation.graph)?
    };
    Ok(simplify(&expanded)?)
}

fn with_remat(graph: &Graph) -> Result<Graph> {
    graph.rewrite(|b, node, operands| match node.op {
        Op::Gradient { .. } | Op::Batched { .. } => {
            let body = Arc::new(meshloom_autodiff::remat_layers(&node.regions[0]));
            Ok(b.try_node(node.op.clone(), operands, vec![body])?)
        }
        _ => Ok(b.copy(node, operands)),
    })
}
