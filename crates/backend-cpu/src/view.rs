//! Tensors as strides over storage, which makes most movement free.

use meshloom_ir::{DType, Type};
use smallvec::{SmallVec, smallvec};

/// Sizes of dimensions.
pub(crate) type Dims = SmallVec<[usize; 6]>;
/// Distances between neighbours, in elements.
pub(crate) type Strides = SmallVec<[isize; 6]>;

/// An index into a plan's table of storage.
pub(crate) type Slot = usize;

/// A tensor within a slot. A dimension of size 1 has stride 0, so equal layouts compare equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct View {
    pub slot: Slot,
    pub dtype: DType,
    pub offset: isize,
    pub shape: Dims,
    pub strides: Strides,
}

impl View {
    /// A row-major tensor at the start of `slot`.
    pub(crate) fn dense(slot: Slot, dtype: DType, shape: &[usize]) -> Self {
        Self { slot, dtype, offset: 0, shape: shape.into(), strides: row_major(shape) }
    }

    pub(crate) fn ty(&self) -> Type {
        Type::new(self.dtype, &self.shape[..])
    }

    pub(crate) fn rank(&self) -> usize {
        self.shape.len()
    }

    pub(crate) fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.elements() * self.dtype.bytes()
    }

    /// Whether the elements are adjacent and in row-major order.
    pub(crate) fn is_dense(&self) -> bool {
        self.strides == row_major(&self.shape)
    }

    /// Whether the last dimension is contiguous, and no dimension runs backwards.
    pub(crate) fn has_dense_rows(&self) -> bool {
        let last = self.shape.last().zip(self.strides.last());
        last.is_none_or(|(&size, &stride)| size == 1 || stride == 1) && self.runs_forward()
    }

    /// Whether it is more than one element, repeated.
    pub(crate) fn varies(&self) -> bool {
        self.strides.iter().any(|&stride| stride != 0)
    }

    pub(crate) fn runs_forward(&self) -> bool {
        self.strides.iter().all(|&stride| stride >= 0)
    }

    /// Whether each index is as far into its slot as the same index of `other`.
    pub(crate) fn same_layout(&self, other: &Self) -> bool {
        (self.offset, self.dtype.bytes()) == (other.offset, other.dtype.bytes())
            && (&self.shape, &self.strides) == (&other.shape, &other.strides)
    }

    /// The view with these sizes and strides, from the same first element.
    pub(crate) fn with_dims(&self, dims: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let normal = |(size, stride)| (size, if size == 1 { 0 } else { stride });
        let (shape, strides) = dims.into_iter().map(normal).unzip();
        Self { shape, strides, ..*self }
    }

    pub(crate) fn dim(&self, dim: usize) -> (usize, isize) {
        (self.shape[dim], self.strides[dim])
    }

    /// The listed dimensions, in that order.
    pub(crate) fn permuted(&self, order: &[usize]) -> Self {
        self.with_dims(order.iter().map(|&dim| self.dim(dim)))
    }

    /// Undoes [`permuted`](Self::permuted).
    pub(crate) fn unpermuted(&self, order: &[usize]) -> Self {
        let mut view = self.clone();
        for (from, &to) in order.iter().enumerate() {
            (view.shape[to], view.strides[to]) = self.dim(from);
        }
        view
    }

    /// Whether it moves along every dimension that has more than one element.
    pub(crate) fn is_full(&self) -> bool {
        self.shape.iter().zip(&self.strides).all(|(&size, &stride)| size == 1 || stride != 0)
    }

    /// Its dimensions from the longest stride to the shortest. Those without one keep their places.
    pub(crate) fn memory_order(&self) -> Dims {
        let moves = |dim: &usize| self.strides[*dim] != 0;
        let mut moving: Dims = (0..self.rank()).filter(moves).collect();
        moving.sort_by_key(|&dim| std::cmp::Reverse(self.strides[dim].unsigned_abs()));
        let mut order: Dims = (0..self.rank()).collect();
        for (place, dim) in (0..self.rank()).filter(moves).zip(moving) {
            order[place] = dim;
        }
        order
    }

    /// Dimension `i` becomes `dims[i]` of `shape`, and the others repeat.
    pub(crate) fn broadcast(&self, shape: &[usize], dims: &[usize]) -> Self {
        let mut strides: Strides = smallvec![0; shape.len()];
        for (&dim, &stride) in dims.iter().zip(&self.strides) {
            strides[dim] = stride;
        }
        self.with_dims(shape.iter().copied().zip(strides))
    }

    /// `len` elements of one dimension, `step` apart from `start` on.
    pub(crate) fn sliced(&self, dim: usize, start: usize, len: usize, step: isize) -> Self {
        let mut view = self.clone();
        view.offset += start as isize * self.strides[dim];
        view.shape[dim] = len;
        view.strides[dim] = if len <= 1 { 0 } else { self.strides[dim] * step };
        view
    }

    /// The same elements in another shape, if strides can express that.
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        if self.elements() == 0 {
            return Some(Self::dense(self.slot, self.dtype, shape));
        }
        let mut runs = [self.clone()];
        coalesce(&mut runs);
        let mut runs = (0..runs[0].rank()).rev().map(|dim| runs[0].dim(dim));
        let mut strides: Strides = smallvec![0; shape.len()];
        let mut left = 1;
        let mut stride = 0;
        for (dim, &size) in shape.iter().enumerate().rev().filter(|(_, size)| **size != 1) {
            if left == 1 {
                (left, stride) = runs.next()?;
            }
            if !left.is_multiple_of(size) {
                return None;
            }
            strides[dim] = stride;
            (left, stride) = (left / size, stride * size as isize);
        }
        Some(Self { shape: shape.into(), strides, ..*self })
    }

    /// The offset, from the first element, of row-major position `index` in the first `rank`
    /// dimensions.
    pub(crate) fn locate(&self, rank: usize, mut index: usize) -> isize {
        let mut offset = 0;
        for dim in (0..rank).rev() {
            offset += (index % self.shape[dim]) as isize * self.strides[dim];
            index /= self.shape[dim];
        }
        offset
    }
}

/// Gives views of one shape the fewest dimensions that visit their elements in the same order.
pub(crate) fn coalesce(views: &mut [View]) {
    let mut kept = 0;
    for dim in 0..views[0].rank() {
        let size = views[0].shape[dim];
        if size == 1 {
            continue;
        }
        let joins = |view: &View| view.strides[kept - 1] == view.strides[dim] * size as isize;
        let join = kept > 0 && views.iter().all(joins);
        kept += usize::from(!join);
        for view in &mut *views {
            view.shape[kept - 1] = if join { view.shape[kept - 1] * size } else { size };
            view.strides[kept - 1] = view.strides[dim];
        }
    }
    for view in views {
        view.shape.truncate(kept);
        view.strides.truncate(kept);
    }
}

fn row_major(shape: &[usize]) -> Strides {
    let mut strides: Strides = smallvec![0; shape.len()];
    let mut step = 1;
    for (stride, &size) in strides.iter_mut().zip(shape).rev() {
        *stride = if size == 1 { 0 } else { step };
        step *= size as isize;
    }
    strides
}
