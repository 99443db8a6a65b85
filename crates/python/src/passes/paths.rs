//! Gives each op the path of the latest parameter that it depends on. Pipeline cuts, recomputation by
//! layer and plans go by those paths.

use std::sync::Arc;

use meshloom::ir::{Builder, Graph, Op, Result, ValueMap, ValueTable};

#[derive(Clone)]
struct Label {
    path: Arc<str>,
    /// When the parameter was read, counted in ops.
    read_at: usize,
}

/// The `read_at` of a parameter itself, and of its casts and transposes. It is later than any other.
const NOT_YET_READ: usize = usize::MAX;

/// `paths` has the path of each input that is a parameter.
pub(super) fn label(graph: &Graph, paths: &[Option<&str>]) -> Result<Graph> {
    let unread = |path: &str| Label { path: path.into(), read_at: NOT_YET_READ };
    let inputs = paths.iter().map(|path| path.map(unread)).collect();
    Ok(label_region(graph, inputs, &mut 0)?.graph)
}

struct Labelled {
    graph: Graph,
    outputs: Vec<Option<Label>>,
}

fn label_region(graph: &Graph, inputs: Vec<Option<Label>>, clock: &mut usize) -> Result<Labelled> {
    let mut b = Builder::new();
    let mut map = ValueMap::new(graph);
    map.bind(graph.inputs(), &b.inputs(graph.types(graph.inputs())));
    let mut labels = ValueTable::new(graph, None);
    for (&input, label) in graph.inputs().iter().zip(inputs) {
        labels[input] = label;
    }
    for node in graph.nodes() {
        *clock += 1;
        let operands: Vec<_> = node.operands.iter().map(|&x| labels[x].clone()).collect();
        // Of parameters that are read at once, the first names the op.
        let mut latest = operands.iter().rev().flatten().max_by_key(|x| x.read_at).cloned();
        if let Some(path) = &node.origin.path {
            // The session has put this op on a parameter that is computed in the same program.
            latest = Some(Label { path: path.clone(), read_at: NOT_YET_READ });
        } else if let Some(latest) = &mut latest
            && operands.len() > 1
        {
            latest.read_at = latest.read_at.min(*clock);
        }

        let mut regions = node.regions.clone();
        labels.set_all(&node.results, latest.clone());
        if matches!(node.op, Op::Gradient { .. } | Op::Batched { .. } | Op::Remat) {
            let body = label_region(&regions[0], operands, clock)?;
            regions[0] = Arc::new(body.graph);
            if node.op == Op::Remat {
                for (&result, label) in node.results.iter().zip(body.outputs) {
                    labels[result] = label;
                }
            }
        }
        b.origin = node.origin.clone();
        b.origin.path = latest.map(|label| label.path);
        map.bind(&node.results, &b.try_node(node.op.clone(), &map.all(&node.operands), regions)?);
    }
    let outputs = graph.outputs().iter().map(|&output| labels[output].clone()).collect();
    Ok(Labelled { graph: b.finish(map.all(graph.outputs()))?, outputs })
}
