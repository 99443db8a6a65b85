//! Replaces ops by their decompositions.

use std::convert::Infallible;
use std::sync::Arc;

use crate::{Builder, Composite, Graph, Op, Result, Type, Value, Values};

/// Replaces each composite and custom op by its decomposition, unless `claims` accepts it with its
/// operands' types. The same is done within decompositions and regions.
///
/// A backend claims the ops for which it has a kernel or a vendor's call.
pub fn expand(graph: &Graph, claims: &dyn Fn(&Op, &[Type]) -> bool) -> Result<Graph> {
    graph.rewrite(|b, node, operands| {
        if let Some(definition) = node.op.definition() {
            let types = b.types(operands);
            if !claims(&node.op, &types) {
                let body = expand(&definition.decompose(&types)?, claims)?;
                return Ok(b.inline_here(&body, operands));
            }
        }
        let regions = node.regions.iter().map(|region| expand(region, claims).map(Arc::new));
        b.try_node(node.op.clone(), operands, regions.collect::<Result<_>>()?)
    })
}

/// [`expand`] for a backend that claims no custom op. `keep` gets each composite, and the type of
/// its first operand.
pub fn decompose(graph: &Graph, keep: &dyn Fn(&Composite, &Type) -> bool) -> Result<Graph> {
    expand(graph, &|op, operands| matches!(op, Op::Composite(op) if keep(op, &operands[0])))
}

impl Builder {
    /// Like [`inline`](Self::inline), with the builder's origin on all nodes, in regions too. The
    /// parts of an op thereby keep its line, its phase and its stage.
    pub fn inline_here(&mut self, graph: &Graph, arguments: &[Value]) -> Values {
        let here = self.origin.clone();
        let Ok(outputs) = self.inline_with(graph, arguments, |b, node, operands| {
            b.origin = here.clone();
            let mut regions = Vec::new();
            for region in &node.regions {
                let mut inner = Self::at(here.clone());
                let inputs = inner.inputs(region.types(region.inputs()));
                let outputs = inner.inline_here(region, &inputs);
                regions.push(Arc::new(inner.finish(outputs).expect("a copy keeps its types")));
            }
            Ok::<_, Infallible>(b.node(node.op.clone(), operands, regions))
        });
        outputs.into()
    }
}
