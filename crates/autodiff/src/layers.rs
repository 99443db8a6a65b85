//! Recomputation by layer, without a change to the model.

use std::ops::Range;
use std::sync::Arc;

use meshloom_ir::{Builder, Graph, Node, Op, Value, ValueMap};

/// Wraps each layer of `body` in a `Remat`, so that the backward pass keeps only what passes
/// between layers. A layer is a run of nodes whose paths lie in one element of a list, such as
/// `layers.3`, with the nodes among them that depend on no parameter.
pub fn remat_layers(body: &Graph) -> Graph {
    let nodes = body.nodes();
    let last_uses = body.last_uses();

    let mut b = Builder::new();
    let mut map = ValueMap::new(body);
    map.bind(body.inputs(), &b.inputs(body.types(body.inputs())));
    let mut at = 0;
    while let Some(node) = nodes.get(at) {
        b.origin = node.origin.clone();
        let Some(run) = layer_from(nodes, at) else {
            map.bind(&node.results, &b.copy(node, &map.all(&node.operands)));
            at += 1;
            continue;
        };
        let defined = nodes[run.clone()].iter().flat_map(|node| &node.results);
        let leaving: Vec<_> = defined.copied().filter(|&v| last_uses[v] >= run.end).collect();
        let (region, entering) = extract(body, run.clone(), &leaving);
        map.bind(&leaving, &b.node(Op::Remat, &map.all(&entering), vec![Arc::new(region)]));
        at = run.end;
    }
    b.finish(map.all(body.outputs())).expect("regrouping nodes keeps their types")
}

/// The nodes of the layer that begins at `start`, if one does.
fn layer_from(nodes: &[Node], start: usize) -> Option<Range<usize>> {
    if nodes[start].op == Op::Boundary {
        return None;
    }
    let layer = nodes[start].origin.layer()?;
    let within = |node: &Node| node.origin.layer() == Some(layer);
    let goes_on = |node: &&Node| {
        let same_stage = node.origin.stage == nodes[start].origin.stage;
        same_stage && node.op != Op::Boundary && (within(node) || node.origin.path.is_none())
    };
    let reach = nodes[start..].iter().take_while(goes_on).count();
    Some(start..start + nodes[start..start + reach].iter().rposition(within)? + 1)
}

/// The nodes in `run` as a graph that returns `outputs`, and the values that it takes.
fn extract(graph: &Graph, run: Range<usize>, outputs: &[Value]) -> (Graph, Vec<Value>) {
    let mut b = Builder::new();
    let mut map = ValueMap::new(graph);
    let mut entering = Vec::new();
    for node in &graph.nodes()[run] {
        b.origin = node.origin.clone();
        for &operand in &node.operands {
            if map.get(operand).is_some() {
                continue;
            }
            let ty = graph.ty(operand).clone();
            let inner = if let Some(fill) = graph.splat(operand) {
                b.full(ty, fill)
            } else {
                entering.push(operand);
                b.input(ty)
            };
            map.bind(&[operand], &[inner]);
        }
        map.bind(&node.results, &b.copy(node, &map.all(&node.operands)));
    }
    (b.finish(map.all(outputs)).expect("copied nodes keep their types"), entering)
}
