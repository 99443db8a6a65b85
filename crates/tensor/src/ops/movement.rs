//! Ops that rearrange elements.

use std::borrow::Borrow;
use std::ops::Range;

use meshloom_ir::{Op, Padding, Scalar, Shape};

use super::{Dim, Dims, stretch};
use crate::Tensor;

/// Shapes and slices.
impl Tensor {
    /// The same elements in another shape.
    #[must_use]
    #[track_caller]
    pub fn reshape(&self, shape: impl Into<Shape>) -> Self {
        Self::apply("reshape", &[self], |b, x| Ok(b.reshape(x[0], &shape.into())))
    }

    /// Joins the dimensions from `first` to the last into one.
    #[must_use]
    #[track_caller]
    pub fn flatten_from(&self, first: impl Dim) -> Self {
        Self::apply("flatten_from", &[self], |b, x| {
            let (kept, joined) = self.shape().split_at(first.resolve(self.rank())?);
            Ok(b.reshape(x[0], &[kept, &[joined.iter().product()]].concat()))
        })
    }

    /// Adds a dimension of size 1, which becomes dimension `dim`.
    #[must_use]
    #[track_caller]
    pub fn unsqueeze(&self, dim: impl Dim) -> Self {
        Self::apply("unsqueeze", &[self], |b, x| {
            let mut shape = self.shape().to_vec();
            shape.insert(dim.resolve(self.rank() + 1)?, 1);
            Ok(b.reshape(x[0], &shape))
        })
    }

    /// Drops dimension `dim`, which has size 1.
    #[must_use]
    #[track_caller]
    pub fn squeeze(&self, dim: impl Dim) -> Self {
        Self::apply("squeeze", &[self], |b, x| {
            let mut shape = self.shape().to_vec();
            shape.remove(dim.resolve(self.rank())?);
            Ok(b.reshape(x[0], &shape))
        })
    }

    /// Repeats the tensor to fill `shape`, with the last dimensions aligned.
    #[must_use]
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl Into<Shape>) -> Self {
        Self::apply("broadcast_to", &[self], |b, x| stretch(b, x[0], &shape.into()))
    }

    /// Dimension `i` of the result is the one at place `i` of `order`.
    #[must_use]
    #[track_caller]
    pub fn permute(&self, order: impl Dims) -> Self {
        Self::apply("permute", &[self], |b, x| {
            Ok(b.transpose(x[0], &order.resolve_all(self.rank())?))
        })
    }

    /// Swaps two dimensions.
    #[must_use]
    #[track_caller]
    pub fn transpose(&self, first: impl Dim, second: impl Dim) -> Self {
        Self::apply("transpose", &[self], |b, x| {
            let mut order = Vec::from_iter(0..self.rank());
            order.swap(first.resolve(self.rank())?, second.resolve(self.rank())?);
            Ok(b.transpose(x[0], &order))
        })
    }

    /// The indices in `range` along `dim`.
    #[must_use]
    #[track_caller]
    pub fn slice(&self, dim: impl Dim, range: Range<usize>) -> Self {
        self.slice_by(dim, range, 1)
    }

    /// Every `step`th of the indices in `range` along `dim`.
    #[must_use]
    #[track_caller]
    pub fn slice_by(&self, dim: impl Dim, range: Range<usize>, step: usize) -> Self {
        Self::apply("slice", &[self], |b, x| {
            let (dim, mut shape) = (dim.resolve(self.rank())?, self.shape().to_vec());
            if step == 0 || range.start > range.end || range.end > shape[dim] {
                return Err(format!("{range:?} in steps of {step} does not fit dimension {dim}"));
            }
            let (mut start, mut strides) = (vec![0; self.rank()], vec![1; self.rank()]);
            (start[dim], strides[dim], shape[dim]) =
                (range.start, step, range.len().div_ceil(step));
            Ok(b.op(Op::Slice { start, shape, strides }, x))
        })
    }

    /// Puts `before` and `after` copies of `fill` at the ends of `dim`.
    #[must_use]
    #[track_caller]
    pub fn pad(&self, dim: impl Dim, before: u32, after: u32, fill: impl Into<Scalar>) -> Self {
        let padding = Padding::edges(before.into(), after.into());
        Self::apply("pad", &[self], |b, x| {
            Ok(b.pad_dim(x[0], dim.resolve(self.rank())?, padding, fill))
        })
    }

    /// Reverses the order along `dims`.
    #[must_use]
    #[track_caller]
    pub fn flip(&self, dims: impl Dims) -> Self {
        Self::apply(
            "flip",
            &[self],
            |b, x| Ok(b.op(Op::Reverse(dims.resolve_all(self.rank())?), x)),
        )
    }

    /// Joins tensors along `dim`.
    #[track_caller]
    pub fn concat(parts: &[impl Borrow<Self>], dim: impl Dim) -> Self {
        let parts: Vec<_> = parts.iter().map(Borrow::borrow).collect();
        Self::apply("concat", &parts, |b, x| {
            let rank = parts.first().ok_or("there is nothing to join")?.rank();
            Ok(b.concat(x, dim.resolve(rank)?))
        })
    }

    /// Joins tensors of one shape along a new dimension `dim`.
    #[track_caller]
    pub fn stack(parts: &[impl Borrow<Self>], dim: impl Dim) -> Self {
        let mut raised = Vec::new();
        for part in parts {
            raised.push(part.borrow().unsqueeze(dim));
        }
        Self::concat(&raised, dim)
    }
}
