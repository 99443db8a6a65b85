//! Rewrites ops that have no kernel as elementwise ops on whole tensors, which fuse into loops.
//!
//! A region is a function of scalars, but its ops work as well on tensors of any one shape. So a
//! reduction by a region becomes a few applications of it to slices of the operands. Reductions
//! of 64-bit elements, which loops cannot keep totals of, take the same way.

mod combiner;
mod products;
mod region;
mod scan;
mod tree;
mod windows;

use meshloom_ir::{Builder, Graph, Node, Op, Result, Type, Value, Values, prune};

use self::combiner::Combiner;
pub(super) use self::region::{apply_to_tensors, is_elementwise, passes_through};
use super::cumulative::Cumulative;
use super::int64::split_into_words;
use super::lower::fits_word;

/// Rewrites a graph that has been legalized, and leaves it so.
pub(super) fn vectorize(graph: Graph) -> Result<Graph> {
    if !graph.nodes().iter().any(|node| lacks_kernel(&graph, node)) {
        return Ok(graph);
    }
    let rewritten = graph.rewrite(|b, node, operands| -> Result<Values> {
        let results = if lacks_kernel(&graph, node) { rewrite(b, node, operands)? } else { None };
        Ok(results.map_or_else(|| b.copy(node, operands), Values::from))
    })?;
    // The regions have brought arithmetic on 64-bit integers with them.
    prune(&split_into_words(&rewritten)?)
}

fn lacks_kernel(graph: &Graph, node: &Node) -> bool {
    let is_candidate = match &node.op {
        Op::Reduce { .. } | Op::ReduceWindow { .. } => {
            !node.regions.is_empty() || !fits_word(graph.ty(node.results[0]).dtype)
        }
        Op::Dot { dtype, .. } => dtype.is_integer() && fits_word(*dtype),
        _ => false,
    };
    let is_filled = |&value: &Value| graph.ty(value).elements() > 0;
    is_candidate && node.operands.iter().chain(&node.results).all(is_filled)
}

/// What stands for the results of `node`, unless it is to stay.
fn rewrite(b: &mut Builder, node: &Node, operands: &[Value]) -> Result<Option<Vec<Value>>> {
    if let Op::Dot { dims, dtype } = &node.op {
        let product = products::sum_of_products(b, operands[0], operands[1], dims, *dtype);
        return Ok(product.map(|product| vec![product]));
    }
    let Some(combiner) = Combiner::of(b, node, operands)? else { return Ok(None) };
    let tensors = &operands[..node.results.len()];
    Ok(match &node.op {
        Op::Reduce { dims, .. } if combiner.is_associative()? => {
            Some(tree::reduce(b, &combiner, tensors, dims))
        }
        Op::ReduceWindow { window, .. } => {
            // A scan interleaves its halves along one more dimension.
            let has_room = window.len() < Type::MAX_RANK;
            match Cumulative::of(window, b.shape(tensors[0])) {
                // Lowering has a kernel for the well-known reducers.
                Some(_) if node.regions.is_empty() => None,
                Some(cumulative) if has_room && combiner.is_associative()? => {
                    Some(scan::accumulate(b, &combiner, tensors, &cumulative))
                }
                _ => windows::reduce(b, &combiner, tensors, window),
            }
        }
        _ => None,
    })
}

/// Of each tensor, `len` elements along `dim` that are `step` apart from `start` on.
fn sliced(
    b: &mut Builder,
    tensors: &[Value],
    dim: usize,
    start: usize,
    len: usize,
    step: usize,
) -> Vec<Value> {
    let mut shape = b.shape(tensors[0]).to_vec();
    let mut starts = vec![0; shape.len()];
    let mut strides = vec![1; shape.len()];
    shape[dim] = len;
    starts[dim] = start;
    strides[dim] = step;
    each(b, &Op::Slice { start: starts, shape, strides }, tensors)
}

/// `op` of each tensor.
fn each(b: &mut Builder, op: &Op, tensors: &[Value]) -> Vec<Value> {
    tensors.iter().map(|&tensor| b.op(op.clone(), &[tensor])).collect()
}
