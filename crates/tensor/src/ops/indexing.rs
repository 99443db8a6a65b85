//! Ops whose places are tensors of integers.

use meshloom_ir::{BinaryOp, Builder, DType, Direction, IndexDims, Op, Reducer, Value};

use super::Dim;
use crate::control::region;
use crate::tensor::Checked;
use crate::{OpName, Tensor};

/// Indexing. Reads clamp an index into range, and writes drop one that is out of it.
impl Tensor {
    /// Looks `indices` up along `dim`, whose place their dimensions take.
    #[must_use]
    #[track_caller]
    pub fn take(&self, dim: impl Dim, indices: &Self) -> Self {
        Self::apply("take", &[self, indices], |b, x| {
            let dim = dim.resolve(self.rank())?;
            let index = as_index(b, x[1])?;
            let found = b.take(x[0], dim, index);
            // A gather puts the indices' dimensions first. They belong after those before `dim`.
            let mut order = Vec::from_iter(0..indices.rank() + self.rank() - 1);
            order[..indices.rank() + dim].rotate_right(dim);
            Ok(b.transpose(found, &order))
        })
    }

    /// The row of this table for each of `ids`. It computes what `take(0, ids)` does, but an id out
    /// of range is a fault, which `MESHLOOM_DEBUG=check` reports.
    #[must_use]
    #[track_caller]
    pub fn embedding(&self, ids: &Self) -> Self {
        Self::apply("embedding", &[self, ids], |b, x| {
            let dim = 0.resolve(self.rank())?;
            let ids = as_index(b, x[1])?;
            let ids = meshloom_runtime::expect_in_range(b, ids);
            Ok(b.take(x[0], dim, ids))
        })
    }

    /// For each element of `indices`, which has this tensor's shape but for `dim`, the element at
    /// that index along `dim`.
    #[must_use]
    #[track_caller]
    pub fn take_along(&self, dim: impl Dim, indices: &Self) -> Self {
        Self::apply("take_along", &[self, indices], |b, x| {
            let dim = dim.resolve(self.rank())?;
            let index = as_index(b, x[1])?;
            let batch = (0..self.rank()).filter(|&d| d != dim).map(|d| (d, d)).collect();
            Ok(b.op(Op::Gather(IndexDims { indexed: vec![dim], batch }), &[x[0], index]))
        })
    }

    /// Overwrites what [`take`](Self::take) would read. Of equal indices, the last wins.
    #[must_use]
    #[track_caller]
    pub fn put(&self, dim: impl Dim, indices: &Self, values: &Self) -> Self {
        self.scatter("put", None, dim, indices, values)
    }

    /// Adds `values` to what [`take`](Self::take) would read.
    #[must_use]
    #[track_caller]
    pub fn put_add(&self, dim: impl Dim, indices: &Self, values: &Self) -> Self {
        self.scatter("put_add", Some(Reducer::Sum), dim, indices, values)
    }

    /// `length` indices along `dim` from the scalar `start`, moved to lie within the tensor.
    #[must_use]
    #[track_caller]
    pub fn slice_at(&self, dim: impl Dim, start: &Self, length: usize) -> Self {
        Self::apply("slice_at", &[self, start], |b, x| {
            let dim = dim.resolve(self.rank())?;
            let mut shape = self.shape().to_vec();
            shape[dim] = length;
            let start = corner(b, self.rank(), dim, x[1])?;
            Ok(b.dynamic_slice(x[0], &start, &shape))
        })
    }

    /// Overwrites what [`slice_at`](Self::slice_at) would read.
    #[must_use]
    #[track_caller]
    pub fn update_at(&self, dim: impl Dim, start: &Self, block: &Self) -> Self {
        Self::apply("update_at", &[self, start, block], |b, x| {
            let start = corner(b, self.rank(), dim.resolve(self.rank())?, x[1])?;
            Ok(b.dynamic_update(x[0], x[2], &start))
        })
    }

    /// `f32` rows of `classes` elements, with a one at each of these indices.
    #[must_use]
    #[track_caller]
    pub fn one_hot(&self, classes: usize) -> Self {
        let _name = OpName::enter("one_hot", &[self]);
        self.unsqueeze(-1).eq(Self::iota(self.dtype(), [classes], 0)).cast(DType::F32)
    }

    /// The elements in ascending order along `dim`, and where each came from. Equal ones keep
    /// their order, and NaN comes last.
    #[track_caller]
    pub fn sort(&self, dim: impl Dim) -> (Self, Self) {
        Self::apply_many("sort", &[self], |b, x| {
            let dim = dim.resolve(self.rank())?;
            let element = b.scalar(self.dtype(), 0);
            let index = b.scalar(DType::I32, 0);
            let comes_before = region(b, &[element, element, index, index], |b, x| {
                let is_less = b.compare(Direction::Lt, x[0], x[1]);
                let first_is_number = b.compare(Direction::Eq, x[0], x[0]);
                let second_is_nan = b.compare(Direction::Ne, x[1], x[1]);
                let is_before_nan = b.binary(BinaryOp::And, first_is_number, second_is_nan);
                vec![b.or(is_less, is_before_nan)]
            })?;
            let indices = b.iota(self.shape(), dim);
            let sorted = b.node(Op::Sort(dim), &[x[0], indices], vec![comes_before]);
            Ok([sorted[0], sorted[1]])
        })
        .into()
    }

    /// The `k` largest elements of the last dimension, largest first, and their indices.
    #[track_caller]
    pub fn top_k(&self, k: usize) -> (Self, Self) {
        Self::apply_many("top_k", &[self], |b, x| {
            let found = b.node(Op::TopK(k), x, Vec::new());
            Ok([found[0], found[1]])
        })
        .into()
    }

    #[track_caller]
    fn scatter(
        &self,
        name: &str,
        combine: Option<Reducer>,
        dim: impl Dim,
        indices: &Self,
        values: &Self,
    ) -> Self {
        Self::apply(name, &[self, indices, values], |b, x| {
            let dim = dim.resolve(self.rank())?;
            let index = as_index(b, x[1])?;
            let shape = [&self.shape()[..dim], indices.shape(), &self.shape()[dim + 1..]].concat();
            let values = super::stretch(b, x[2], &shape)?;
            // A scatter takes the indices' dimensions first.
            let mut order = Vec::from_iter(0..shape.len());
            order[..dim + indices.rank()].rotate_left(dim);
            let values = b.transpose(values, &order);
            let dims = IndexDims { indexed: vec![dim], batch: Vec::new() };
            Ok(b.op(Op::Scatter { dims, combine }, &[x[0], values, index]))
        })
    }
}

pub(crate) fn as_index(b: &mut Builder, x: Value) -> Checked {
    let dtype = b.ty(x).dtype;
    if !dtype.is_integer() {
        return Err("indices must be integers".into());
    }
    // A wide index must not wrap into range.
    let wide = dtype != DType::I32 && dtype.bytes() >= 4;
    let x = if wide { b.clamp(x, if dtype.is_signed() { -1 } else { 0 }, i32::MAX) } else { x };
    Ok(b.convert(x, DType::I32))
}

/// Where a block starts in each dimension: at `start` in `dim`, and at 0 in the others.
fn corner(b: &mut Builder, rank: usize, dim: usize, start: Value) -> Checked<Vec<Value>> {
    let mut corner = vec![b.scalar(DType::I32, 0); rank];
    corner[dim] = as_index(b, start)?;
    Ok(corner)
}
