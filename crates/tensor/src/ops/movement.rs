//! Ops that rearrange elements.

use std::borrow::Borrow;
use std::ops::Range;

use meshloom_ir::{Builder, Op, Padding, Scalar, Shape, Value};

use super::{Dim, Dims, stretch};
use crate::Tensor;
use crate::tensor::Checked;

/// Shapes and slices.
impl Tensor {
    /// In a [`reshape`](Self::reshape), the size that the others leave, as NumPy's `-1` is.
    pub const INFER: usize = usize::MAX;

    /// The same elements in another shape, in which one size may be [`Tensor::INFER`].
    #[must_use]
    #[track_caller]
    pub fn reshape(&self, shape: impl Into<Shape>) -> Self {
        Self::apply("reshape", &[self], |b, x| {
            let shape = infer_size(shape.into(), self.ty().elements())?;
            Ok(b.reshape(x[0], &shape))
        })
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
            let dim = dim.resolve(self.rank())?;
            if shape.remove(dim) != 1 {
                return Err(format!("the size of dimension {dim} is not 1"));
            }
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
        Self::apply("slice", &[self], |b, x| slice(b, x[0], dim.resolve(self.rank())?, range, 1))
    }

    /// Every `step`th of the indices in `range` along `dim`.
    #[must_use]
    #[track_caller]
    pub fn slice_by(&self, dim: impl Dim, range: Range<usize>, step: usize) -> Self {
        Self::apply("slice_by", &[self], |b, x| {
            slice(b, x[0], dim.resolve(self.rank())?, range, step)
        })
    }

    /// Cuts the tensor along `dim` into one part for each of `sizes`, which add up to all of it.
    #[must_use]
    #[track_caller]
    pub fn split(&self, dim: impl Dim, sizes: &[usize]) -> Vec<Self> {
        let parts = Self::try_apply("split", &[self], None, |b, x| {
            split(b, x[0], dim.resolve(self.rank())?, sizes)
        });
        parts.unwrap_or_else(|error| vec![Self::fail(error); sizes.len()])
    }

    /// Cuts the tensor along `dim` into `N` equal parts: `let [q, k, v] = qkv.chunk(-1)`.
    #[must_use]
    #[track_caller]
    pub fn chunk<const N: usize>(&self, dim: impl Dim) -> [Self; N] {
        Self::apply_many("chunk", &[self], |b, x| {
            let dim = dim.resolve(self.rank())?;
            let size = self.shape()[dim];
            if N == 0 || !size.is_multiple_of(N) {
                return Err(format!(
                    "{size} does not make {N} equal parts; `split` takes any sizes"
                ));
            }
            let parts = split(b, x[0], dim, &[size / N; N])?;
            Ok(std::array::from_fn(|index| parts[index]))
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
        let parts: Vec<&Self> = parts.iter().map(Borrow::borrow).collect();

        Self::apply("stack", &parts, |b, x| {
            let first = parts.first().ok_or("there is nothing to join")?;
            if parts.iter().any(|part| part.ty() != first.ty()) {
                return Err("they must have one shape and one element type".into());
            }
            let dim = dim.resolve(first.rank() + 1)?;
            let mut shape = first.shape().to_vec();
            shape.insert(dim, 1);
            let raised: Vec<_> = x.iter().map(|&part| b.reshape(part, &shape)).collect();
            Ok(b.concat(&raised, dim))
        })
    }
}

/// `shape` with the size in the place of [`Tensor::INFER`] that gives it so many `elements`.
fn infer_size(mut shape: Shape, elements: usize) -> Checked<Shape> {
    let Some(dim) = shape.iter().position(|&size| size == Tensor::INFER) else { return Ok(shape) };
    shape.remove(dim);
    if shape.contains(&Tensor::INFER) {
        return Err("only one size can be inferred".into());
    }
    let known = shape.iter().copied().fold(1, usize::saturating_mul);
    if known == 0 || !elements.is_multiple_of(known) {
        return Err(format!("no one size beside {shape:?} gives {elements} elements"));
    }
    shape.insert(dim, elements / known);
    Ok(shape)
}

fn slice(b: &mut Builder, x: Value, dim: usize, range: Range<usize>, step: usize) -> Checked {
    let mut shape = b.shape(x).to_vec();
    if step == 0 || range.start > range.end || range.end > shape[dim] {
        return Err(format!("{range:?} in steps of {step} does not fit dimension {dim}"));
    }
    let mut start = vec![0; shape.len()];
    let mut strides = vec![1; shape.len()];
    start[dim] = range.start;
    strides[dim] = step;
    shape[dim] = range.len().div_ceil(step);
    Ok(b.op(Op::Slice { start, shape, strides }, &[x]))
}

fn split(b: &mut Builder, x: Value, dim: usize, sizes: &[usize]) -> Checked<Vec<Value>> {
    let whole = b.shape(x)[dim];
    if sizes.iter().copied().fold(0, usize::saturating_add) != whole {
        return Err(format!("{sizes:?} do not add up to {whole}, the size of dimension {dim}"));
    }
    let mut parts = Vec::new();
    let mut start = 0;
    for size in sizes {
        parts.push(slice(b, x, dim, start..start + size, 1)?);
        start += size;
    }
    Ok(parts)
}
