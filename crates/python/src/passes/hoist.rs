//! Moves what depends only on the batch out of a pipeline, so that it is computed for the whole batch.
//!
//! PyTorch's losses end in `sum / count`, where the count is that of the labels which are not ignored. No
//! microbatch knows it. But it depends on no weight, so it can be computed first, and the loss is then
//! linear in each microbatch's sum. The same serves any number of such terms.
//!
//! Small tensors with the batch's rows are moved too, such as shifted labels and positions. The pipeline
//! takes them as further rows, and so does not care by which ops they were made.

use std::sync::Arc;

use meshloom::ir::{Builder, Graph, Op, Result, Value, ValueMap, ValueTable, Values, prune};

pub(super) fn out_of_pipelines(graph: &Graph) -> Result<Graph> {
    prune(&graph.rewrite(|b, node, operands| match node.op {
        Op::Batched { wrt, batch: batch @ 1.. } => hoist(b, &node.regions[0], operands, wrt, batch),
        _ => Ok(b.copy(node, operands)),
    })?)
}

/// What a value of the body depends on.
#[derive(Clone, Copy, Default)]
struct Depends {
    batch: bool,
    weights: bool,
}

fn hoist(b: &mut Builder, body: &Graph, x: &[Value], wrt: usize, batch: usize) -> Result<Values> {
    let (with_rows, rest) = body.inputs().split_at(wrt + batch);
    let depends = dependencies(body, wrt..wrt + batch);
    let rows = body.shape(with_rows[wrt])[0];
    let largest = with_rows[wrt..].iter().map(|&input| body.ty(input).elements()).max();
    let can_leave = |value: Value| {
        let ty = body.ty(value);
        let is_small = ty.rank() == 0 || (ty.shape[0] == rows && Some(ty.elements()) <= largest);
        depends[value].batch && !depends[value].weights && is_small
    };

    // From the outputs back, up to the values that leave.
    let mut is_needed = ValueTable::new(body, false);
    is_needed.set_all(body.outputs(), true);
    let mut stays = vec![false; body.nodes().len()];
    let mut leaving = Vec::new();
    for (at, node) in body.nodes().iter().enumerate().rev() {
        let needed: Vec<_> = node.results.iter().copied().filter(|&y| is_needed[y]).collect();
        if needed.iter().all(|&result| can_leave(result)) {
            leaving.extend(needed);
        } else {
            stays[at] = true;
            is_needed.set_all(&node.operands, true);
        }
    }
    let (scalars, further_rows): (Vec<_>, Vec<_>) =
        leaving.into_iter().partition(|&value| body.ty(value).rank() == 0);
    let inputs = [with_rows, &further_rows, rest, &scalars].concat();

    let mut inner = Builder::new();
    let mut map = ValueMap::new(body);
    map.bind(&inputs, &inner.inputs(body.types(&inputs)));
    for (node, stays) in body.nodes().iter().zip(stays) {
        if stays {
            inner.origin = node.origin.clone();
            map.bind(&node.results, &inner.copy(node, &map.all(&node.operands)));
        }
    }
    let inner = inner.finish(map.all(body.outputs()))?;
    let operands = b.inline(&prune(&body.with_outputs(inputs))?, x);
    let op = Op::Batched { wrt, batch: batch + further_rows.len() };
    b.try_node(op, &operands, vec![Arc::new(inner)])
}

fn dependencies(body: &Graph, batch: std::ops::Range<usize>) -> ValueTable<Depends> {
    let mut depends = ValueTable::new(body, Depends::default());
    for (place, &input) in body.inputs().iter().enumerate() {
        let ty = body.ty(input);
        let is_weight = place < batch.start || (ty.dtype.is_float() && ty.rank() > 0);
        let batch = batch.contains(&place);
        depends[input] = Depends { batch, weights: is_weight && !batch };
    }
    for node in body.nodes() {
        let batch = node.operands.iter().any(|&x| depends[x].batch);
        let weights = node.operands.iter().any(|&x| depends[x].weights);
        depends.set_all(&node.results, Depends { batch, weights });
    }
    depends
}
