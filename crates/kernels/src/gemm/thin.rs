//! Products with a few rows, as in generating text.
//!
//! Each element of `b` is used only a few times, so the time goes into fetching it. It is read once,
//! in the order of memory, and never packed.

use super::pack::{Packer, Word};
use super::{Gemm, steps};
use crate::element::for_element;
use crate::isa::{Isa, prefetch, vectorized};
use crate::scratch::{Scratch, with_scratch};
use crate::{Element, Matrix, MatrixMut, copy_matrix};

/// With more rows, packing `b` pays.
const MOST_ROWS: usize = 4;
/// Shorter lines of `b` are mostly remainder.
const SHORTEST_LINE: usize = 64;
/// The sums that are kept side by side: enough to hide the latency of an addition.
const LANES: usize = 64;
/// How far ahead `b` is fetched. The processor's own prefetching stops at the end of each page.
const AHEAD_BYTES: usize = 2048;

thread_local!(static WORK: Scratch = const { Scratch::new(Vec::new()) });

/// The right factor, if the product suits this method.
pub(super) fn suits<'a>(gemm: &Gemm<'a>) -> Option<Matrix<'a>> {
    let b = gemm.b.as_matrix().filter(|_| gemm.a.rows.len <= MOST_ROWS)?;
    let has_long_rows = b.col_stride == 1 && b.cols >= SHORTEST_LINE && b.rows > 0;
    let has_long_columns = b.row_stride == 1 && b.rows >= SHORTEST_LINE;
    (has_long_rows || has_long_columns).then_some(b)
}

/// `c` has the product's shape, and is not empty.
pub(super) fn multiply(isa: Isa, gemm: &Gemm<'_>, b: Matrix<'_>, c: &MatrixMut<'_>) {
    with_scratch(&WORK, [c.rows * b.rows, c.rows * c.cols], |[a, sums]| {
        match gemm.a.as_matrix() {
            Some(matrix) => copy_matrix(isa, matrix, MatrixMut::new(a, [c.rows, b.rows])),
            None => Packer::default().rows(isa, Word::F32, gemm.a, a),
        }
        if b.row_stride == 1 {
            by_columns(isa, a, b, sums);
        } else {
            by_rows(isa, a, b, sums);
        }
        let addend = gemm.addend.matrix(c);
        for (row, sums) in sums.chunks_exact(c.cols).enumerate() {
            for (col, sum) in sums.iter().enumerate() {
                // SAFETY: the position is inside `c` and the addend, which holds `f32`.
                unsafe {
                    let start = addend.map_or(0.0, |x| *x.address(row, col).cast::<f32>());
                    *c.at(row, col) = gemm.alpha * sum + start;
                }
            }
        }
    });
}

/// Each sum is the dot product of a row of `a` with a contiguous column of `b`.
fn by_columns(isa: Isa, a: &[f32], b: Matrix<'_>, sums: &mut [f32]) {
    for_element!(ELEMENT = b.element, {
        vectorized!(isa, {
            for col in 0..b.cols {
                for (row, a) in a.chunks_exact(b.rows).enumerate() {
                    // SAFETY: a column of `b` is as long as a row of `a`.
                    sums[row * b.cols + col] = unsafe { dot(a, ELEMENT, b.address(0, col)) };
                }
            }
        })
    });
}

/// # Safety
/// `b` must start as many elements as `a` has.
#[inline(always)]
unsafe fn dot(a: &[f32], element: Element, b: *const u8) -> f32 {
    let mut lanes = [0.0; LANES];
    let (chunks, rest) = a.as_chunks::<LANES>();
    let mut b = b;
    for a in chunks {
        fetch_ahead(b, element);
        for lane in 0..LANES {
            // SAFETY: the caller's promise.
            lanes[lane] += a[lane] * unsafe { element.read(b, lane) };
        }
        b = b.wrapping_add(LANES * element.bytes());
    }
    for width in [32, 16, 8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] += lanes[lane + width];
        }
    }
    let mut sum = lanes[0];
    for (index, a) in rest.iter().enumerate() {
        // SAFETY: the caller's promise.
        sum += a * unsafe { element.read(b, index) };
    }
    sum
}

/// Each contiguous row of `b`, times an element of `a`, is added to a row of sums.
fn by_rows(isa: Isa, a: &[f32], b: Matrix<'_>, sums: &mut [f32]) {
    /// The rows of `b` that are added in one pass over the sums.
    const GROUP: usize = 4;
    sums.fill(0.0);
    for_element!(ELEMENT = b.element, {
        vectorized!(isa, {
            for terms in steps(b.rows, GROUP) {
                for (a, sums) in a.chunks_exact(b.rows).zip(sums.chunks_exact_mut(b.cols)) {
                    // SAFETY: these are rows of `b`, and each has an element for each sum.
                    unsafe {
                        if terms.len() == GROUP {
                            add_rows::<GROUP>(sums, a, ELEMENT, b, terms.start);
                        } else {
                            for term in terms.clone() {
                                add_rows::<1>(sums, a, ELEMENT, b, term);
                            }
                        }
                    }
                }
            }
        })
    });
}

/// Adds `N` rows of `b` from `first` on, each times its element of `a`.
///
/// # Safety
/// Those rows must exist, be contiguous, and be as long as `sums`.
#[inline(always)]
unsafe fn add_rows<const N: usize>(
    sums: &mut [f32],
    a: &[f32],
    element: Element,
    b: Matrix<'_>,
    first: usize,
) {
    let (chunks, rest) = sums.as_chunks_mut::<LANES>();
    let whole = chunks.len() * LANES;
    for (index, sums) in chunks.iter_mut().enumerate() {
        let mut lanes = *sums;
        for (term, factor) in (first..).zip(&a[first..first + N]) {
            let line = b.address(term, index * LANES);
            fetch(b.address(term + N, index * LANES), element);
            for (lane, sum) in lanes.iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                *sum += factor * unsafe { element.read(line, lane) };
            }
        }
        *sums = lanes;
    }
    for (term, factor) in (first..).zip(&a[first..first + N]) {
        for (index, sum) in rest.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *sum += factor * unsafe { element.read(b.address(term, whole), index) };
        }
    }
}

#[inline(always)]
fn fetch_ahead(chunk: *const u8, element: Element) {
    fetch(chunk.wrapping_add(AHEAD_BYTES), element);
}

/// Asks for the cache lines of one chunk.
#[inline(always)]
fn fetch(chunk: *const u8, element: Element) {
    for line in (0..LANES * element.bytes()).step_by(64) {
        prefetch(chunk.wrapping_add(line));
    }
}
