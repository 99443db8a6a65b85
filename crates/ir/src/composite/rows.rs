//! Composites that work along the last dimension.

use crate::{BinaryOp, Builder, Direction, Reducer, UnaryOp, Value};

pub(super) fn norm(b: &mut Builder, epsilon: f64, centred: bool, x: &[Value]) -> Vec<Value> {
    let mean = row_mean(b, x[0]);
    let mean = if centred { mean } else { b.full_like(mean, 0) };
    let deviation = by_row(b, BinaryOp::Sub, x[0], mean);
    let square = b.mul(deviation, deviation);
    let variance = row_mean(b, square);
    let variance = b.with_scalar(BinaryOp::Add, variance, epsilon);
    let rstd = b.unary(UnaryOp::Rsqrt, variance);
    let normal = by_row(b, BinaryOp::Mul, deviation, rstd);
    let y = by_column(b, BinaryOp::Mul, normal, x[1]);
    vec![if centred { by_column(b, BinaryOp::Add, y, x[2]) } else { y }, mean, rstd]
}

pub(super) fn norm_backward(b: &mut Builder, centred: bool, operands: &[Value]) -> Vec<Value> {
    let [x, scale, mean, rstd, dy] = std::array::from_fn(|i| operands[i]);
    let deviation = by_row(b, BinaryOp::Sub, x, mean);
    let normal = by_row(b, BinaryOp::Mul, deviation, rstd);
    let d_normal = by_column(b, BinaryOp::Mul, dy, scale);
    let aligned = b.mul(d_normal, normal);
    let aligned = row_mean(b, aligned);
    let along = by_row(b, BinaryOp::Mul, normal, aligned);
    let mut across = b.sub(d_normal, along);
    if centred {
        let drift = row_mean(b, d_normal);
        across = by_row(b, BinaryOp::Sub, across, drift);
    }
    let rows: Vec<_> = (0..last(b, x)).collect();
    let d_scale = b.mul(dy, normal);
    vec![by_row(b, BinaryOp::Mul, across, rstd), b.sum(d_scale, &rows), b.sum(dy, &rows)]
}

pub(super) fn cross_entropy(b: &mut Builder, operands: &[Value]) -> Vec<Value> {
    let (logits, targets, valid) = (operands[0], operands[1], operands[2]);
    let (columns, is_target) = one_hot(b, logits, targets);
    let valid = b.broadcast_like(valid, logits, &[]);
    let counts = b.compare(Direction::Lt, columns, valid);
    let masked = b.mask(counts, logits, f64::NEG_INFINITY);
    let (_, _, lse) = exponentials(b, masked);
    let chosen = b.and(is_target, counts);
    let picked = b.mask(chosen, logits, 0);
    let dim = last(b, logits);
    vec![lse, b.sum(picked, &[dim])]
}

pub(super) fn cross_entropy_backward(b: &mut Builder, operands: &[Value]) -> Value {
    let [logits, targets, lse, d_lse, d_picked] = std::array::from_fn(|i| operands[i]);
    let shifted = by_row(b, BinaryOp::Sub, logits, lse);
    let softmax = b.unary(UnaryOp::Exp, shifted);
    let spread = by_row(b, BinaryOp::Mul, softmax, d_lse);
    let at_target = by_row(b, BinaryOp::Add, spread, d_picked);
    let (_, is_target) = one_hot(b, logits, targets);
    b.select(is_target, at_target, spread)
}

/// Each row's exponentials less its maximum, their sum, and the row's log-sum-exp.
pub(super) fn exponentials(b: &mut Builder, x: Value) -> (Value, Value, Value) {
    let dim = last(b, x);
    let top = b.reduce(Reducer::Max, x, &[dim]);
    // A row of minus infinities would give NaN.
    let filled = b.compare_scalar(Direction::Ne, top, f64::NEG_INFINITY);
    let top = b.mask(filled, top, 0);
    let shifted = by_row(b, BinaryOp::Sub, x, top);
    let weights = b.unary(UnaryOp::Exp, shifted);
    let total = b.sum(weights, &[dim]);
    let log = b.unary(UnaryOp::Log, total);
    (weights, total, b.add(log, top))
}

/// Combines each row of `x` with its own element of `per_row`.
pub(super) fn by_row(b: &mut Builder, op: BinaryOp, x: Value, per_row: Value) -> Value {
    let spread = along_rows(b, per_row, x);
    b.binary(op, x, spread)
}

fn along_rows(b: &mut Builder, per_row: Value, like: Value) -> Value {
    let rows: Vec<_> = (0..last(b, like)).collect();
    b.broadcast_like(per_row, like, &rows)
}

fn by_column(b: &mut Builder, op: BinaryOp, x: Value, per_column: Value) -> Value {
    let dim = last(b, x);
    let spread = b.broadcast_like(per_column, x, &[dim]);
    b.binary(op, x, spread)
}

/// Each element's column, and whether that is its row's target.
fn one_hot(b: &mut Builder, logits: Value, targets: Value) -> (Value, Value) {
    let shape = b.shape(logits).to_vec();
    let columns = b.iota(&shape, shape.len() - 1);
    let targets = along_rows(b, targets, logits);
    (columns, b.compare(Direction::Eq, columns, targets))
}

fn row_mean(b: &mut Builder, x: Value) -> Value {
    let dim = last(b, x);
    let (total, width) = (b.sum(x, &[dim]), b.shape(x)[dim]);
    b.with_scalar(BinaryOp::Div, total, width)
}

fn last(b: &Builder, x: Value) -> usize {
    b.ty(x).rank() - 1
}
