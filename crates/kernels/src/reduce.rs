//! Reductions of slices.

use crate::isa::{Isa, vectorized};

/// The sum of `values`. Its error does not grow with their number: short runs are summed in many
/// `f32` lanes, and the runs in `f64`.
pub fn sum(isa: Isa, values: &[f32]) -> f64 {
    vectorized!(isa, sum_by(values, values, |x, _| x))
}

/// The sum of the products of `a` and `b`, as accurate as [`sum`]. Panics if the lengths differ.
pub fn dot(isa: Isa, a: &[f32], b: &[f32]) -> f64 {
    vectorized!(isa, sum_by(a, b, |a, b| a * b))
}

/// The greatest of `values`: NaN if any is, and negative infinity if there are none.
pub fn max(isa: Isa, values: &[f32]) -> f32 {
    vectorized!(isa, {
        // As integers in this encoding, floats order as usual and NaN is the greatest.
        let encode = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
        let mut greatest = encode(f32::NEG_INFINITY.to_bits() as i32);
        for value in values {
            greatest = greatest.max(if value.is_nan() {
                i32::MAX
            } else {
                encode(value.to_bits() as i32)
            });
        }
        f32::from_bits(encode(greatest) as u32)
    })
}

/// Adds each of `values` to its own total. Panics if the lengths differ.
pub fn accumulate(isa: Isa, totals: &mut [f64], values: &[f32]) {
    assert_eq!(totals.len(), values.len());
    vectorized!(isa, {
        for (total, value) in totals.iter_mut().zip(values) {
            *total += f64::from(*value);
        }
    });
}

const LANES: usize = 64;
const RUN: usize = 32 * LANES;

/// The sum of `term` over the pairs of `a` and `b`.
#[inline(always)]
pub(crate) fn sum_by(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f64 {
    assert_eq!(a.len(), b.len());
    let mut total = 0.0;
    for (a, b) in a.chunks(RUN).zip(b.chunks(RUN)) {
        let (a, a_rest) = a.as_chunks::<LANES>();
        let (b, b_rest) = b.as_chunks::<LANES>();
        let mut lanes = [0.0; LANES];
        for (a, b) in a.iter().zip(b) {
            for lane in 0..LANES {
                lanes[lane] += term(a[lane], b[lane]);
            }
        }
        for ((lane, a), b) in lanes.iter_mut().zip(a_rest).zip(b_rest) {
            *lane += term(*a, *b);
        }
        for width in [32, 16, 8, 4, 2, 1] {
            for lane in 0..width {
                lanes[lane] += lanes[lane + width];
            }
        }
        total += f64::from(lanes[0]);
    }
    total
}
