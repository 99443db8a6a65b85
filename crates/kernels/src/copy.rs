//! Copies between layouts.

use crate::element::{fill, for_element};
use crate::isa::{Isa, vectorized};
use crate::{Element, Matrix, MatrixMut};

/// Copies `from` into `to`. An `f32` is copied bit for bit, and transposed in registers when the
/// columns are contiguous.
///
/// Panics if the shapes differ.
pub fn copy_matrix(isa: Isa, from: Matrix<'_>, mut to: MatrixMut<'_>) {
    assert_eq!([from.rows, from.cols], [to.rows, to.cols]);
    if from.col_stride == 1 {
        return for_element!(ELEMENT = from.element, {
            vectorized!(isa, {
                for row in 0..from.rows {
                    let first = from.address(row, 0);
                    // SAFETY: the row is contiguous, and as long as the one that is filled.
                    fill(to.row(row), |col| unsafe { ELEMENT.read(first, col) });
                }
            })
        });
    }
    let transposes = from.row_stride == 1 && from.element == Element::F32;
    let [rows, cols] = if transposes { transpose_blocks(isa, from, &to) } else { [0, 0] };
    for_element!(ELEMENT = from.element, {
        for row in if cols == from.cols { rows } else { 0 }..from.rows {
            let first = from.address(row, 0);
            for col in if row < rows { cols } else { 0 }..from.cols {
                // SAFETY: the position is inside both matrices.
                unsafe { *to.at(row, col) = ELEMENT.read(first, col * from.col_stride) };
            }
        }
    });
}

/// Copies the whole 8 by 8 blocks of a column-major matrix, and returns the shape that they cover.
#[cfg(target_arch = "x86_64")]
fn transpose_blocks(isa: Isa, from: Matrix<'_>, to: &MatrixMut<'_>) -> [usize; 2] {
    if matches!(isa.0, crate::isa::Level::Portable) {
        return [0, 0];
    }
    let [rows, cols] = [from.rows / 8 * 8, from.cols / 8 * 8];
    vectorized!(isa, {
        // Sixteen columns at a time fill whole cache lines of the destination.
        for band in (0..cols).step_by(16) {
            for row in (0..rows).step_by(8) {
                for col in [band, band + 8] {
                    if col < cols {
                        // SAFETY: the block is inside both matrices, and `isa` includes AVX.
                        unsafe {
                            transpose_8x8(
                                from.address(row, col).cast(),
                                from.col_stride,
                                to.at(row, col),
                                to.row_stride,
                            )
                        };
                    }
                }
            }
        }
    });
    [rows, cols]
}

#[cfg(not(target_arch = "x86_64"))]
fn transpose_blocks(_: Isa, _: Matrix<'_>, _: &MatrixMut<'_>) -> [usize; 2] {
    [0, 0]
}

/// # Safety
/// The processor must have AVX, and both pointers must start eight runs of eight elements.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn transpose_8x8(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
    use std::arch::x86_64::*;
    // SAFETY: all accesses are within the runs that the caller vouches for.
    unsafe {
        for half in [0, 4] {
            let mut pairs = [_mm256_setzero_ps(); 4];
            for (run, pair) in pairs.iter_mut().enumerate() {
                let low = from.add(run * from_stride + half);
                *pair = _mm256_loadu2_m128(low.add(4 * from_stride), low);
            }
            let [a, b, c, d] = pairs;
            let ab_low = _mm256_unpacklo_ps(a, b);
            let ab_high = _mm256_unpackhi_ps(a, b);
            let cd_low = _mm256_unpacklo_ps(c, d);
            let cd_high = _mm256_unpackhi_ps(c, d);
            let to = to.add(half * to_stride);
            _mm256_storeu_ps(to, _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
            _mm256_storeu_ps(to.add(to_stride), _mm256_shuffle_ps::<0xee>(ab_low, cd_low));
            _mm256_storeu_ps(to.add(2 * to_stride), _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
            _mm256_storeu_ps(to.add(3 * to_stride), _mm256_shuffle_ps::<0xee>(ab_high, cd_high));
        }
    }
}
