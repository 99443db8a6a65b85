//! Finds RMS norms that are spelt out, as most models do, so that they get the fused kernel:
//!
//! ```text
//! weight * (x * rsqrt(mean(x * x, -1, keepdim=True) + epsilon))
//! ```
//!
//! The inner product becomes a norm with a scale of ones, and the outer one then replaces that scale.

use std::sync::Arc;

use meshloom::ir::{
    BinaryOp, Builder, Composite, Graph, Op, Real, Reducer, Result, UnaryOp, Value, Values, prune,
};

pub(super) fn fuse(graph: &Graph) -> Result<Graph> {
    prune(&graph.rewrite(|b, node, x| {
        if node.op == Op::Binary(BinaryOp::Mul) {
            for [left, right] in [[x[0], x[1]], [x[1], x[0]]] {
                if let Some(norm) = unscaled(b, left, right).or_else(|| scaled(b, left, right)) {
                    return Ok(Values::from_slice(&[norm]));
                }
            }
        }
        let regions = node.regions.iter().map(|region| fuse(region).map(Arc::new));
        b.try_node(node.op.clone(), x, regions.collect::<Result<_>>()?)
    })?)
}

/// `x * factor` as a norm, if the factor is the reciprocal root of the mean square of each row of `x`.
fn unscaled(b: &mut Builder, x: Value, factor: Value) -> Option<Value> {
    let (&width, rows) = b.shape(x).split_last()?;
    let by_row = Op::Broadcast { shape: b.shape(x).into(), dims: (0..=rows.len()).collect() };
    let [factor] = operands_of(b, factor, &by_row)?;
    let [shifted] = operands_of(b, factor, &Op::Unary(UnaryOp::Rsqrt))?;
    let [mean, epsilon] = operands_of(b, shifted, &Op::Binary(BinaryOp::Add))?;
    let [mean] = operands_of(b, mean, &Op::Reshape([rows, &[1]].concat()))?;
    let [sum, count] = operands_of(b, mean, &Op::Binary(BinaryOp::Div))?;
    let along_rows = Op::Reduce { dims: vec![rows.len()], reducer: Reducer::Sum };
    let [squares] = operands_of(b, sum, &along_rows)?;
    let factors: [_; 2] = operands_of(b, squares, &Op::Binary(BinaryOp::Mul))?;
    if !factors.iter().all(|&factor| is_same(b, factor, x))
        || b.splat(count)?.float() != width as f64
    {
        return None;
    }
    let norm = Composite::Norm { epsilon: Real(b.splat(epsilon)?.float()), centred: false };
    let ones = b.full(b.ty(x).with_shape([width]), 1);
    Some(b.op(Op::Composite(norm), &[x, ones]))
}

/// `normal * weight` as one norm, if that is a norm without a scale and the weight goes by column.
fn scaled(b: &mut Builder, normal: Value, weight: Value) -> Option<Value> {
    let norm = b.producer(normal)?;
    let Op::Composite(Composite::Norm { centred: false, .. }) = norm.op else { return None };
    if norm.results[0] != normal || b.splat(norm.operands[1])?.float() != 1.0 {
        return None;
    }
    let shape = b.shape(normal);
    let by_column = Op::Broadcast { shape: shape.into(), dims: vec![shape.len() - 1] };
    let [scale] = operands_of(b, weight, &by_column)?;
    let x = norm.operands[0];
    let op = norm.op.clone();
    (b.ty(scale) == b.ty(norm.operands[1])).then(|| b.op(op, &[x, scale]))
}

/// The operands of the node that gives `value`, if its op is `op`.
fn operands_of<const N: usize>(graph: &Graph, value: Value, op: &Op) -> Option<[Value; N]> {
    let node = graph.producer(value).filter(|node| node.op == *op)?;
    node.operands[..].try_into().ok()
}

/// Whether two values are one, or the same cast or view of one. Each read of a view records it anew.
fn is_same(graph: &Graph, a: Value, b: Value) -> bool {
    match (graph.producer(a), graph.producer(b)) {
        _ if a == b => true,
        (Some(a), Some(b)) if a.op == b.op && a.operands.len() == 1 && a.results.len() == 1 => {
            a.regions.is_empty() && is_same(graph, a.operands[0], b.operands[0])
        }
        _ => false,
    }
}
