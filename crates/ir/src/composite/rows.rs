//! What the composites that work along the last dimension share.

use super::expect_float;
use crate::{BinaryOp, Builder, Direction, Error, Reducer, Result, Type, UnaryOp, Value};

/// The types that go with a tensor of rows.
pub(super) struct RowTypes {
    /// One row.
    pub row: Type,
    /// One number for each row, in the accumulator type.
    pub statistic: Type,
}

impl RowTypes {
    pub(super) fn of(x: &Type) -> Result<Self> {
        expect_float(x)?;
        let Some((&width, rows)) = x.shape.split_last() else {
            return Err(Error::Type("it is not defined on a scalar".into()));
        };
        Ok(Self { row: x.with_shape([width]), statistic: Type::new(x.dtype.accumulator(), rows) })
    }
}

/// The parts of a softmax along each row.
pub(super) struct Exponentials {
    /// `exp(x - max(x))`.
    pub weights: Value,
    /// Their sum.
    pub total: Value,
    /// The log-sum-exp of `x`.
    pub lse: Value,
}

pub(super) fn exponentials(b: &mut Builder, x: Value) -> Exponentials {
    let dim = last_dim(b, x);
    let top = b.reduce(Reducer::Max, x, &[dim]);
    // A row of minus infinities would give NaN.
    let filled = b.compare_scalar(Direction::Ne, top, f64::NEG_INFINITY);
    let top = b.mask(filled, top, 0);
    let shifted = by_row(b, BinaryOp::Sub, x, top);
    let weights = b.unary(UnaryOp::Exp, shifted);
    let total = b.sum(weights, &[dim]);
    let log = b.unary(UnaryOp::Log, total);
    Exponentials { weights, total, lse: b.add(log, top) }
}

/// Combines each row of `x` with its own element of `per_row`.
pub(super) fn by_row(b: &mut Builder, op: BinaryOp, x: Value, per_row: Value) -> Value {
    let spread = along_rows(b, per_row, x);
    b.binary(op, x, spread)
}

/// Repeats each element of `per_row` along its row of `like`.
pub(super) fn along_rows(b: &mut Builder, per_row: Value, like: Value) -> Value {
    let rows: Vec<_> = (0..last_dim(b, like)).collect();
    b.broadcast_like(per_row, like, &rows)
}

pub(super) fn last_dim(b: &Builder, x: Value) -> usize {
    b.ty(x).rank() - 1
}
