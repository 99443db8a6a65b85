//! Attention as plain ops, a block of queries at a time.
//!
//! Within a block, queries are `[B,G,S,R,D]` and scores `[B,G,S,R,T]`.

use super::rows::{by_row, exponentials};
use crate::{BinaryOp, Builder, Direction, Op, Reducer, UnaryOp, Value};

/// The fewest queries in a block, and the most blocks, which bounds the size of the graph.
const BLOCK: usize = 512;
const MAX_BLOCKS: usize = 16;
/// Pairs the batch and group of a block with those of the keys.
const HEADS: [(usize, usize); 2] = [(0, 0), (1, 2)];

pub(super) fn forward(b: &mut Builder, scale: f64, x: &[Value]) -> Vec<Value> {
    let (k, v) = (seen_keys(b, x[1], x[3]), seen_keys(b, x[2], x[3]));
    let (mut outs, mut lses) = (Vec::new(), Vec::new());
    for block in blocks(b, x[0]) {
        let q = block.of(b, x[0]);
        let q = after(b, q, outs.last());
        let (scores, visible) = scores(b, q, k, scale, block, x[3]);
        let masked = b.mask(visible, scores, f64::NEG_INFINITY);
        let (weights, total, lse) = exponentials(b, masked);
        // The sum is at least 1, unless the query sees no key.
        let total = b.with_scalar(BinaryOp::Max, total, 1);
        let mixed = b.dot(weights, v, &HEADS, &[(4, 1)]);
        outs.push(by_row(b, BinaryOp::Div, mixed, total));
        lses.push(lse);
    }
    vec![join(b, &outs), join(b, &lses)]
}

pub(super) fn backward(b: &mut Builder, scale: f64, x: &[Value]) -> Vec<Value> {
    let (k, v) = (seen_keys(b, x[1], x[3]), seen_keys(b, x[2], x[3]));
    let (mut dqs, mut totals) = (Vec::new(), Vec::new());
    for block in blocks(b, x[0]) {
        let [q, out, lse, d_out] = [x[0], x[4], x[5], x[6]].map(|whole| block.of(b, whole));
        // Waiting for `d_out` also keeps these scores apart from the forward pass's.
        let q = after(b, q, Some(totals.first().unwrap_or(&d_out)));
        let (scores, visible) = scores(b, q, k, scale, block, x[3]);
        let shifted = by_row(b, BinaryOp::Sub, scores, lse);
        let weights = b.unary(UnaryOp::Exp, shifted);
        let weights = b.mask(visible, weights, 0);
        let d_weights = b.dot(d_out, v, &HEADS, &[(4, 3)]);
        let expected = b.mul(d_out, out);
        let expected = b.sum(expected, &[4]);
        let centred = by_row(b, BinaryOp::Sub, d_weights, expected);
        let d_scores = b.mul(weights, centred);
        let d_scores = b.with_scalar(BinaryOp::Mul, d_scores, scale);
        dqs.push(b.dot(d_scores, k, &HEADS, &[(4, 1)]));
        for (i, (per_key, per_query)) in [(d_scores, q), (weights, d_out)].into_iter().enumerate() {
            let part = b.dot(per_key, per_query, &[(0, 0), (1, 1)], &[(2, 2), (3, 3)]);
            match totals.get_mut(i) {
                Some(total) => *total = b.add(*total, part),
                None => totals.push(part),
            }
        }
    }
    vec![join(b, &dqs), b.move_dim(totals[0], 2, 1), b.move_dim(totals[1], 2, 1)]
}

#[derive(Clone, Copy)]
struct Block {
    start: usize,
    len: usize,
}

impl Block {
    fn of(self, b: &mut Builder, whole: Value) -> Value {
        let rows = b.narrow(whole, 1, self.start, self.len);
        b.move_dim(rows, 1, 2)
    }
}

fn blocks(b: &Builder, q: Value) -> impl Iterator<Item = Block> + use<> {
    let queries = b.shape(q)[1];
    let len = queries.div_ceil(MAX_BLOCKS).max(BLOCK);
    (0..queries.max(1))
        .step_by(len)
        .map(move |start| Block { start, len: len.min(queries - start) })
}

fn join(b: &mut Builder, blocks: &[Value]) -> Value {
    let whole = b.concat(blocks, 2);
    b.move_dim(whole, 2, 1)
}

/// Orders the blocks, so that only one block's scores are held at a time.
fn after(b: &mut Builder, x: Value, earlier: Option<&Value>) -> Value {
    earlier.map_or(x, |&earlier| b.op(Op::Barrier, &[x, earlier]))
}

/// Zeroes the keys that no query sees: a weight of zero would not silence a NaN.
fn seen_keys(b: &mut Builder, keys: Value, limits: Value) -> Value {
    let furthest = b.reduce(Reducer::Max, limits, &[0]);
    let seen = below(b, keys, 1, furthest, &[]);
    b.mask(seen, keys, 0)
}

/// A block's scores, and which of them count.
fn scores(
    b: &mut Builder,
    q: Value,
    k: Value,
    scale: f64,
    block: Block,
    limits: Value,
) -> (Value, Value) {
    let products = b.dot(q, k, &HEADS, &[(4, 3)]);
    let limits = b.narrow(limits, 0, block.start, block.len);
    (b.with_scalar(BinaryOp::Mul, products, scale), below(b, products, 4, limits, &[2]))
}

/// Whether each element's index along `dim` is below `limits`, which lie along `dims`.
fn below(b: &mut Builder, like: Value, dim: usize, limits: Value, dims: &[usize]) -> Value {
    let shape = b.shape(like).to_vec();
    let (index, limits) = (b.iota(&shape, dim), b.broadcast(limits, &shape, dims));
    b.compare(Direction::Lt, index, limits)
}
