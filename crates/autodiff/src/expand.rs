//! Replaces the ops that ask for gradients by the ops that compute them.

use std::sync::Arc;

use meshloom_ir::{
    Builder, CustomOp, Direction, Graph, Node, Op, Phase, Value, Values, WithGradient,
};

use crate::Result;
use crate::tape::Tape;

/// Replaces every `Gradient`, `Batched`, `Remat` and `StopGradient`, in regions too.
/// A `Batched` op runs as one whole batch. A custom op without a factor rule, which was kept only
/// for its gradient, is replaced by its decomposition.
pub fn expand(graph: &Graph) -> Result<Graph> {
    let is_request = |node: &Node| {
        matches!(node.op, Op::Gradient { .. } | Op::Batched { .. } | Op::Remat | Op::StopGradient)
            || matches!(node.op, Op::Custom(_))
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
pub(crate) fn differentiated(graph: &Graph) -> Result<Graph> {
    let once = differentiated_once(graph)?;
    // The backward pass of a user's op may itself ask for a gradient.
    let asks = |node: &Node| matches!(node.op, Op::Gradient { .. } | Op::Batched { .. });
    if once.any(&asks) { differentiated(&once) } else { Ok(once) }
}

fn differentiated_once(graph: &Graph) -> Result<Graph> {
    graph.rewrite(|b, node, x| {
        let types = || graph.types(&node.operands);
        // An op with neither a factor rule nor a gradient is only a name for its decomposition.
        if let Some(op) = without_rule(graph, node)
            && WithGradient::of(&*op, &types())?.is_none()
        {
            return Ok(b.inline_here(&differentiated(&op.decompose(&types())?)?, x));
        }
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
        if let Some(op) = without_rule(graph, node) {
            return Ok(b.inline_here(&expand(&op.decompose(&graph.types(&node.operands))?)?, x));
        }
        let regions = each_region(node, without_hints)?;
        match node.op {
            Op::Remat => Ok(b.inline(&regions[0], x).into()),
            Op::StopGradient => Ok(x.into()),
            _ => Ok(b.try_node(node.op.clone(), x, regions)?),
        }
    })
}

/// The definition of an op that cannot be divided as a whole.
fn without_rule(graph: &Graph, node: &Node) -> Option<Arc<dyn CustomOp>> {
    node.op.definition().filter(|op| op.factor_rule(&graph.types(&node.operands)).is_none())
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

/// `sum / weight`, the body's further outputs, and the gradient of `sum` divided by the weight.
fn weighted(b: &mut Builder, body: &Graph, x: &[Value], wrt: usize) -> Result<Values> {
    let wrt = Vec::from_iter(0..wrt);
    let tape = record(b, body, x, &wrt)?;
    let outputs = tape.outputs();
    let [sum, weight, further @ ..] = &outputs[..] else {
        unreachable!("the verifier demands a sum and a weight")
    };
    let counts = b.compare_scalar(Direction::Ne, *weight, 0);
    let weight = b.mask(counts, *weight, 1);
    let one = b.full_like(*sum, 1);
    let mut results: Values = [&[b.div(*sum, weight)], further].concat().into();
    if body.any(&|node| matches!(node.op, Op::Custom(_))) {
        // A user's gradient need not be linear; it may clip. It must see the cotangents that it
        // would in a pipeline, which learns the weight only after the last microbatch.
        for gradient in gradients(b, &tape, one, x, &wrt)? {
            let dtype = b.ty(gradient).dtype;
            let [wide, weight] = [gradient, weight].map(|x| b.convert(x, dtype.accumulator()));
            let weight = b.broadcast_like(weight, wide, &[]);
            let mean = b.div(wide, weight);
            results.push(b.convert(mean, dtype));
        }
    } else {
        // Dividing the seed saves a pass over every gradient.
        let seed = b.div(one, weight);
        results.extend(gradients(b, &tape, seed, x, &wrt)?);
    }
    Ok(results)
}

/// Adds the forward pass, and leaves the builder at the origin of the loss.
fn record<'g>(b: &mut Builder, body: &'g Graph, x: &[Value], wrt: &[usize]) -> Result<Tape<'g>> {
    let mut active = vec![false; x.len()];
    for &place in wrt {
        active[place] = true;
    }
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
