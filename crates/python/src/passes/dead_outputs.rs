//! Drops the outputs of regions that nothing reads. Most are activations that PyTorch's autograd still
//! held when the region was made.

use std::sync::Arc;

use meshloom::ir::{Graph, Op, Result, Values, prune};

pub(super) fn drop_unread(graph: &Graph) -> Result<Graph> {
    let graph = prune(graph)?;
    let uses = graph.use_counts();
    graph.rewrite(|b, node, operands| {
        // The outputs that the op itself needs, and how many results it makes of those.
        let (needed, leading) = match node.op {
            Op::Gradient { .. } => (1, 1),
            Op::Batched { wrt: 1.., .. } => (2, 1),
            Op::Batched { .. } | Op::Remat => (0, 0),
            _ => return Ok(b.copy(node, operands)),
        };
        let body = &node.regions[0];
        let mut outputs = body.outputs()[..needed].to_vec();
        let mut is_kept = vec![true; node.results.len()];
        for (result, &output) in (leading..).zip(&body.outputs()[needed..]) {
            is_kept[result] = uses[node.results[result].index()] > 0;
            if is_kept[result] {
                outputs.push(output);
            }
        }
        let body = drop_unread(&body.with_outputs(outputs))?;
        let kept = b.try_node(node.op.clone(), operands, vec![Arc::new(body)])?;
        // Nothing reads a dropped result, so any value can stand for it.
        let mut results = Values::from_elem(kept[0], is_kept.len());
        for (place, value) in (0..is_kept.len()).filter(|&place| is_kept[place]).zip(kept) {
            results[place] = value;
        }
        Ok(results)
    })
}
