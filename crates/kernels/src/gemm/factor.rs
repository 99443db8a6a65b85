//! The factors of a product: matrices whose rows and columns may each span several dimensions.
//!
//! That lets a product read a tensor where it lies. The windows of a convolution, for one, are a
//! matrix with a row for each `(image, y, x)` and a column for each `(dy, dx, channel)`.

use std::marker::PhantomData;
use std::ops::Range;

use crate::{Element, Matrix};

/// One side of a product. Any [`Matrix`] is one.
#[derive(Clone, Copy, Debug)]
pub struct Factor<'a> {
    pub(super) data: *const u8,
    pub(super) element: Element,
    pub(super) rows: Axis<'a>,
    pub(super) cols: Axis<'a>,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Factor<'a> {
    /// The tensor at `data` as a matrix. Its rows are the indices of the first `row_dims`
    /// dimensions in row-major order, and its columns those of the others. Strides count elements.
    ///
    /// Panics unless each side has a dimension, and its last one runs forward.
    ///
    /// # Safety
    /// Every element must be aligned and readable, and written by no one, for `'a`.
    pub unsafe fn from_raw(
        data: *const u8,
        element: Element,
        shape: &'a [usize],
        strides: &'a [isize],
        row_dims: usize,
    ) -> Self {
        assert_eq!(shape.len(), strides.len());
        let rows = Axis::over(&shape[..row_dims], &strides[..row_dims]);
        let cols = Axis::over(&shape[row_dims..], &strides[row_dims..]);
        Self { data, element, rows, cols, borrow: PhantomData }
    }

    /// A rectangle of the factor. Panics if it reaches outside.
    #[must_use]
    #[inline]
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self { rows: self.rows.part(rows), cols: self.cols.part(cols), ..self }
    }

    pub(super) fn transposed(self) -> Self {
        Self { rows: self.cols, cols: self.rows, ..self }
    }

    /// The address that is `offset` elements from the tensor's first.
    #[inline(always)]
    pub(super) fn address(self, offset: isize) -> *const u8 {
        self.data.wrapping_offset(offset * self.element.bytes() as isize)
    }

    /// The same elements as a matrix, if each side is one dimension.
    pub(super) fn as_matrix(self) -> Option<Matrix<'a>> {
        let Self { rows, cols, .. } = self;
        if !rows.outer_shape.is_empty() || !cols.outer_shape.is_empty() {
            return None;
        }
        let first = self.address((rows.start * rows.stride + cols.start * cols.stride) as isize);
        let shape = [rows.len, cols.len];
        // SAFETY: these are the factor's own elements.
        Some(unsafe {
            Matrix::from_raw_elements(first, self.element, shape, [rows.stride, cols.stride])
        })
    }
}

impl<'a> From<Matrix<'a>> for Factor<'a> {
    #[inline]
    fn from(matrix: Matrix<'a>) -> Self {
        Self {
            data: matrix.data,
            element: matrix.element,
            rows: Axis::plain(matrix.rows, matrix.row_stride),
            cols: Axis::plain(matrix.cols, matrix.col_stride),
            borrow: PhantomData,
        }
    }
}

/// The rows or the columns of a factor: a range of the indices of some dimensions.
#[derive(Clone, Copy, Debug)]
pub(super) struct Axis<'a> {
    start: usize,
    pub len: usize,
    /// The size and the stride of the innermost dimension.
    pub inner_size: usize,
    pub stride: usize,
    outer_shape: &'a [usize],
    outer_strides: &'a [isize],
}

/// Consecutive indices of an axis that lie one stride apart.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    /// The first index, counted from the start of the axis.
    pub index: usize,
    pub len: usize,
    /// Where that index lies, in elements.
    pub offset: isize,
}

impl<'a> Axis<'a> {
    fn plain(len: usize, stride: usize) -> Self {
        Self { start: 0, len, inner_size: len, stride, outer_shape: &[], outer_strides: &[] }
    }

    fn over(shape: &'a [usize], strides: &'a [isize]) -> Self {
        let (&inner_size, outer_shape) = shape.split_last().expect("a side has no dimension");
        let (&stride, outer_strides) = strides.split_last().expect("a side has no dimension");
        let stride = usize::try_from(stride).expect("an innermost dimension runs backwards");
        let len = shape.iter().product();
        Self { start: 0, len, inner_size, stride, outer_shape, outer_strides }
    }

    #[inline]
    fn part(self, part: Range<usize>) -> Self {
        assert!(part.start <= part.end && part.end <= self.len);
        Self { start: self.start + part.start, len: part.len(), ..self }
    }

    /// Its runs, in order.
    #[inline]
    pub(super) fn runs(self) -> impl Iterator<Item = Run> {
        let mut index = 0;
        std::iter::from_fn(move || {
            if index == self.len {
                return None;
            }
            let run = self.run_from(index);
            index += run.len;
            Some(run)
        })
    }

    #[inline]
    fn run_from(self, index: usize) -> Run {
        let mut inner = self.start + index;
        let mut offset = 0;
        if !self.outer_shape.is_empty() {
            let mut outer = inner / self.inner_size;
            inner %= self.inner_size;
            for (&size, &stride) in self.outer_shape.iter().zip(self.outer_strides).rev() {
                offset += (outer % size) as isize * stride;
                outer /= size;
            }
        }
        let len = (self.inner_size - inner).min(self.len - index);
        Run { index, len, offset: offset + (inner * self.stride) as isize }
    }

    /// Replaces `runs` with this axis's.
    pub(super) fn list_runs(self, runs: &mut Vec<Run>) {
        runs.clear();
        runs.extend(self.runs());
    }

    /// Replaces `offsets` with where each index lies.
    pub(super) fn list_offsets(self, offsets: &mut Vec<isize>) {
        offsets.clear();
        for run in self.runs() {
            offsets.extend((0..run.len).map(|step| run.offset + (step * self.stride) as isize));
        }
    }
}
