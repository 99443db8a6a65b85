//! Replaces the ops that ask for gradients by the ops that compute them.

use std::sync::Arc;

use meshloom_ir::{Builder, Direction, Graph, Node, Op, Phase, Value, Values, decompose};

use crate::Result;
use crate::tape::Tape;

/// Replaces every `Gradient`, `Batched`, `Remat` and `StopGradient`, in regions too.
/// A `Batched` op runs as one whole batch.
pub fn expand(graph: &Graph) -> Result<Graph> {
    let is_request = |node: &Node| {
        matches!(node.op, Op::Gradient { .. } | Op::Batched { .. } | Op::Remat | Op::StopGradient)
    };
    if graph.any(&is_request) { without_hints(&differentiated(graph)?) } else { Ok(graph.clone()) }
}

/// A graph with `body`'s inputs that returns its outputs, and then the gradients of the first, a
/// float scalar, by the inputs at the places `wrt`. It is [expanded](expand).
pub fn gradient(body: &Graph, wrt: &[usize]) -> Result<Graph> {
    let body = differentiated(body)?;
    let is_float = |value: Option<&Value>| value.is_some_and(|&v| body.ty(v).dtype.is_float());
    let valid = is_float(body.outputs().first())
        && body.shape(body.outputs()[0]).is_empty()
        && wrt.iter().all(|&place| is_float(body.inputs().get(place)));
    if !valid {
        let problem = "a gradient is that of a float scalar, by float inputs";
        return Err(meshloom_ir::Error::Type(problem.into()).into());
    }
    let mut b = Builder::new();
    let inputs = b.inputs(body.types(body.inputs()));
    let results = value_and_gradients(&mut b, &body, &inputs, wrt)?;
    without_hints(&b.finish(results)?)
}

/// Differentiates from the inside out, and keeps the hints that an outer gradient may need.
fn differentiated(graph: &Graph) -> Result<Graph> {
    let plain;
    let graph = if graph.any(&|node| matches!(node.op, Op::Custom(_))) {
        plain = decompose(graph, &|_, _| true)?;
        &plain
    } else {
        graph
    };
    graph.rewrite(|b, node, x| {
        let regions = each_region(node, differentiated)?;
        match node.op {
            Op::Batched { wrt: 0, .. } => Ok(b.inline(&regions[0], x).into()),
            Op::Batched { wrt, .. } => weighted(b, &regions[0], x, wrt),
            Op::Gradient { wrt } => value_and_gradients(b, &regions[0], x, &Vec::from_iter(0..wrt)),
            _ => Ok(b.try_node(node.op.clone(), x, regions)?),
        }
    })
}

fn without_hints(graph: &Graph) -> Result<Graph> {
    graph.rewrite(|b, node, x| {
        let regions = each_region(node, without_hints)?;
        match node.op {
            Op::Remat => Ok(b.inline(&regions[0], x).into()),
            Op::StopGradient => Ok(x.into()),
            _ => Ok(b.try_node(node.op.clone(), x, regions)?),
        }
    })
}

fn each_region(node: &Node, pass: fn(&Graph) -> Result<Graph>) -> Result<Vec<Arc<Graph>>> {
    node.regions.iter().map(|region| pass(region).map(Arc::new)).collect()
}

fn value_and_gradients(
    b: &mut Builder,
    body: &Graph,
    x: &[Value],
    wrt: &[usize],
) -> Result<Values> {
    let tape = record(b, body, x, wrt)?;
    let outputs = tape.outputs();
    let one = b.full_like(outputs[0], 1);
    Ok(outputs.into_iter().chain(gradients(b, &tape, one, x, wrt)?).collect())
}

/// The gradient of `sum / weight` with the weight held fixed. Dividing the seed saves a pass over
/// every gradient.
fn weighted(b: &mut Builder, body: &Graph, x: &[Value], wrt: usize) -> Result<Values> {
    let wrt = Vec::from_iter(0..wrt);
    let tape = record(b, body, x, &wrt)?;
    let (sum, weight) = (tape.outputs()[0], tape.outputs()[1]);
    let counts = b.compare_scalar(Direction::Ne, weight, 0);
    let (weight, one) = (b.mask(counts, weight, 1), b.full_like(sum, 1));
    let (mean, seed) = (b.div(sum, weight), b.div(one, weight));
    Ok([mean].into_iter().chain(gradients(b, &tape, seed, x, &wrt)?).collect())
}

/// Adds the forward pass, and leaves the builder at the origin of the loss.
fn record<'g>(b: &mut Builder, body: &'g Graph, x: &[Value], wrt: &[usize]) -> Result<Tape<'g>> {
    let mut active = vec![false; x.len()];
    wrt.iter().for_each(|&place| active[place] = true);
    let tape = Tape::record(b, body, x, &active, None)?;
    if let Some(loss) = body.producer(body.outputs()[0]) {
        b.origin = loss.origin.clone();
    }
    Ok(tape)
}

fn gradients(
    b: &mut Builder,
    tape: &Tape,
    seed: Value,
    x: &[Value],
    wrt: &[usize],
) -> Result<Vec<Value>> {
    b.origin.phase = Phase::Backward;
    let found = tape.pull_back(b, &[Some(seed)])?;
    Ok(wrt.iter().map(|&i| found[i].unwrap_or_else(|| b.full_like(x[i], 0))).collect())
}
