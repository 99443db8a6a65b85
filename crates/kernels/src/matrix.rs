//! Strided views of matrices.

use std::marker::PhantomData;
use std::ops::Range;

use crate::Element;

/// A read-only matrix with any strides. A stride of zero repeats a row or a column.
///
/// It holds `f32`, unless it is made [of other elements](Self::from_raw_elements).
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    pub(crate) data: *const u8,
    pub(crate) element: Element,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) row_stride: usize,
    pub(crate) col_stride: usize,
    borrow: PhantomData<&'a [f32]>,
}

/// A writable matrix whose rows are contiguous.
#[derive(Debug)]
pub struct MatrixMut<'a> {
    pub(crate) data: *mut f32,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) row_stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

impl<'a> Matrix<'a> {
    /// The row-major matrix at the start of `data`. Panics if `data` is too short.
    pub fn new(data: &'a [f32], shape: [usize; 2]) -> Self {
        Self::strided(data, shape, [shape[1], 1])
    }

    /// The matrix with these strides, in elements. Panics if `data` is too short.
    pub fn strided(data: &'a [f32], shape: [usize; 2], strides: [usize; 2]) -> Self {
        assert!(span(shape, strides) <= data.len(), "the matrix reaches past its slice");
        // SAFETY: every element was just shown to lie in `data`.
        unsafe { Self::from_raw(data.as_ptr(), shape, strides) }
    }

    /// The matrix at `data`.
    ///
    /// # Safety
    /// Every element must be readable, and written by no one, for `'a`.
    pub unsafe fn from_raw(data: *const f32, shape: [usize; 2], strides: [usize; 2]) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::from_raw_elements(data.cast(), Element::F32, shape, strides) }
    }

    /// The matrix of `element`s at `data`. Products, copies and attention can read any kind.
    ///
    /// # Safety
    /// Every element must be aligned and readable, and written by no one, for `'a`.
    pub unsafe fn from_raw_elements(
        data: *const u8,
        element: Element,
        [rows, cols]: [usize; 2],
        [row_stride, col_stride]: [usize; 2],
    ) -> Self {
        Self { data, element, rows, cols, row_stride, col_stride, borrow: PhantomData }
    }

    /// The same elements with rows and columns exchanged.
    #[must_use]
    pub fn transposed(self) -> Self {
        let Self { rows, cols, row_stride, col_stride, .. } = self;
        Self { rows: cols, cols: rows, row_stride: col_stride, col_stride: row_stride, ..self }
    }

    /// A rectangle of the matrix. Panics if it reaches outside.
    #[must_use]
    #[inline]
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        let data = self.address(rows.start, cols.start);
        Self { data, rows: rows.len(), cols: cols.len(), ..self }
    }

    /// A row. Panics unless it exists, is contiguous and holds `f32`.
    #[inline]
    pub(crate) fn row(self, row: usize) -> &'a [f32] {
        assert_eq!(self.element, Element::F32);
        assert!(row < self.rows && (self.col_stride == 1 || self.cols <= 1));
        // A matrix without elements may have any strides, so its rows have no address.
        if self.cols == 0 {
            return &[];
        }
        // SAFETY: the row's elements belong to the matrix and are adjacent.
        unsafe { std::slice::from_raw_parts(self.address(row, 0).cast(), self.cols) }
    }

    #[inline(always)]
    pub(crate) fn address(self, row: usize, col: usize) -> *const u8 {
        let index = row * self.row_stride + col * self.col_stride;
        self.data.wrapping_add(index * self.element.bytes())
    }
}

impl<'a> MatrixMut<'a> {
    /// The row-major matrix at the start of `data`. Panics if `data` is too short.
    pub fn new(data: &'a mut [f32], shape: [usize; 2]) -> Self {
        Self::strided(data, shape, shape[1])
    }

    /// The matrix whose rows start `row_stride` apart. Panics if they overlap or `data` is too short.
    pub fn strided(data: &'a mut [f32], shape: [usize; 2], row_stride: usize) -> Self {
        assert!(shape[0] <= 1 || row_stride >= shape[1], "the rows overlap");
        assert!(span(shape, [row_stride, 1]) <= data.len(), "the matrix reaches past its slice");
        // SAFETY: the elements were just shown to be distinct and to lie in `data`.
        unsafe { Self::from_raw(data.as_mut_ptr(), shape, row_stride) }
    }

    /// The matrix at `data`.
    ///
    /// # Safety
    /// The elements must be distinct, writable, and used by no one else for `'a`.
    pub unsafe fn from_raw(data: *mut f32, [rows, cols]: [usize; 2], row_stride: usize) -> Self {
        Self { data, rows, cols, row_stride, borrow: PhantomData }
    }

    pub(crate) fn rows(&mut self, rows: Range<usize>) -> MatrixMut<'_> {
        assert!(rows.end <= self.rows);
        MatrixMut { data: self.at(rows.start, 0), rows: rows.len(), ..*self }
    }

    #[inline]
    pub(crate) fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        if self.cols == 0 {
            return &mut [];
        }
        // SAFETY: the row's elements belong to the matrix, which is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.at(row, 0), self.cols) }
    }

    #[inline(always)]
    pub(crate) fn at(&self, row: usize, col: usize) -> *mut f32 {
        self.data.wrapping_add(row * self.row_stride + col)
    }
}

/// The distance from the first element to just past the last.
fn span([rows, cols]: [usize; 2], [row_stride, col_stride]: [usize; 2]) -> usize {
    if rows == 0 || cols == 0 {
        return 0;
    }
    let last_row = (rows - 1).saturating_mul(row_stride);
    last_row.saturating_add((cols - 1).saturating_mul(col_stride)).saturating_add(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rows_of_an_empty_matrix_are_valid_slices_whatever_its_strides() {
        // The second row would start at address 0.
        let row = Matrix::strided(&[], [2, 0], [usize::MAX, 1]).row(1);
        assert!(row.is_empty() && row.as_ptr().addr() != 0);
        let mut matrix = MatrixMut::strided(&mut [], [2, 0], usize::MAX);
        assert!(matrix.row(1).is_empty() && matrix.row(1).as_ptr().addr() != 0);
    }
}
