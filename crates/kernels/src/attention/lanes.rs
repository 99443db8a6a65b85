//! The elementwise steps of attention. Each lane of a vector is one query of the block.

use std::ops::Range;

use crate::isa::{Isa, vectorized};
use crate::math::{probability, tanh};

/// The queries in a block: two vectors of AVX-512.
pub(super) const BLOCK: usize = 32;
/// A number for each query of a block.
pub(super) type Lanes = [f32; BLOCK];

pub(super) fn as_lanes(buffer: &mut [f32]) -> &mut [Lanes] {
    buffer.as_chunks_mut().0
}

/// The keys within each query's bounds. A lane without a query has none.
#[derive(Clone, Copy, Default)]
pub(super) struct Bounds {
    starts: [u32; BLOCK],
    lengths: [u32; BLOCK],
}

impl Bounds {
    pub(super) fn set(&mut self, lane: usize, keys: Range<usize>) {
        self.starts[lane] = keys.start as u32;
        self.lengths[lane] = keys.len() as u32;
    }

    pub(super) fn is_empty(&self, lane: usize) -> bool {
        self.lengths[lane] == 0
    }

    /// One comparison tests both ends, since a key before the start wraps to a huge distance.
    #[inline(always)]
    fn hold(&self, lane: usize, key: u32) -> bool {
        key.wrapping_sub(self.starts[lane]) < self.lengths[lane]
    }
}

/// Replaces each `x` with `cap * tanh(x)`.
pub(super) fn scaled_tanh(isa: Isa, scores: &mut [f32], cap: f32) {
    vectorized!(isa, {
        for score in scores {
            *score = cap * tanh(*score);
        }
    });
}

/// Multiplies gradients by the slope of the cap, which follows from the capped scores.
pub(super) fn through_cap(isa: Isa, gradients: &mut [f32], capped: &[f32], cap: f32) {
    let inverse = cap.recip();
    vectorized!(isa, {
        for (gradient, capped) in gradients.iter_mut().zip(capped) {
            let tanh = capped * inverse;
            // A hidden key has no gradient, whatever its score.
            *gradient = if *gradient == 0.0 { 0.0 } else { *gradient * (1.0 - tanh * tanh) };
        }
    });
}

pub(super) fn add_bias(isa: Isa, scores: &mut [f32], bias: &[f32]) {
    vectorized!(isa, {
        for (score, &bias) in scores.iter_mut().zip(bias) {
            *score = if bias == f32::NEG_INFINITY { bias } else { *score + bias };
        }
    });
}

/// Raises each query's `greatest` to its greatest score with the keys from `first` on.
pub(super) fn raise_greatest(
    isa: Isa,
    scores: &[Lanes],
    first: usize,
    bounds: Bounds,
    mut greatest: Lanes,
) -> Lanes {
    vectorized!(isa, {
        for (key, scores) in (first as u32..).zip(scores) {
            for lane in 0..BLOCK {
                let greater = bounds.hold(lane, key) & (scores[lane] > greatest[lane]);
                greatest[lane] = if greater { scores[lane] } else { greatest[lane] };
            }
        }
        greatest
    })
}

/// Turns scores into `exp(score - offset)`, or zero out of bounds, and adds those to `totals`.
pub(super) fn exponentiate(
    isa: Isa,
    scores: &mut [Lanes],
    first: usize,
    bounds: Bounds,
    offsets: Lanes,
    mut totals: Lanes,
) -> Lanes {
    vectorized!(isa, {
        for (key, scores) in (first as u32..).zip(scores) {
            for lane in 0..BLOCK {
                let weight = probability(scores[lane] - offsets[lane]);
                scores[lane] = if bounds.hold(lane, key) { weight } else { 0.0 };
                totals[lane] += scores[lane];
            }
        }
        totals
    })
}

/// Divides each query's weighted values by its total weight. One without any gets zeros.
pub(super) fn normalize(isa: Isa, mixed: &mut [Lanes], totals: Lanes) {
    let factors = totals.map(f32::recip);
    vectorized!(isa, {
        for row in mixed {
            for lane in 0..BLOCK {
                row[lane] = if totals[lane] == 0.0 { 0.0 } else { row[lane] * factors[lane] };
            }
        }
    });
}

/// What the backward pass of softmax needs of each query.
#[derive(Clone, Copy)]
pub(super) struct Softmax {
    pub(super) bounds: Bounds,
    pub(super) lse: Lanes,
    /// `d_out · out - d_lse`.
    pub(super) deltas: Lanes,
}

/// Turns scores into weights, and the weights' gradient into the scores'.
pub(super) fn softmax_backward(
    isa: Isa,
    scores: &mut [Lanes],
    gradients: &mut [Lanes],
    first: usize,
    softmax: Softmax,
) {
    let Softmax { bounds, lse, deltas } = softmax;
    vectorized!(isa, {
        for (key, (scores, gradients)) in (first as u32..).zip(scores.iter_mut().zip(gradients)) {
            // Copies, so that the compiler knows that the two do not overlap.
            let mut weights = *scores;
            let mut slopes = *gradients;
            for lane in 0..BLOCK {
                let weight = probability(weights[lane] - lse[lane]);
                let slope = weight * (slopes[lane] - deltas[lane]);
                weights[lane] = if bounds.hold(lane, key) { weight } else { 0.0 };
                slopes[lane] = if bounds.hold(lane, key) { slope } else { 0.0 };
            }
            *scores = weights;
            *gradients = slopes;
        }
    });
}

/// Zeroes the weights whose hash is below `threshold`, and multiplies the others by `factor`.
pub(super) fn drop_out(
    isa: Isa,
    weights: &mut [Lanes],
    query_seeds: [u32; BLOCK],
    key_seeds: &[u32],
    threshold: u32,
    factor: f32,
) {
    vectorized!(isa, {
        for (weights, key_seed) in weights.iter_mut().zip(key_seeds) {
            for lane in 0..BLOCK {
                let kept = murmur_finalizer(query_seeds[lane] ^ key_seed) >= threshold;
                weights[lane] = if kept { weights[lane] * factor } else { 0.0 };
            }
        }
    });
}

#[inline(always)]
pub(super) fn murmur_finalizer(word: u32) -> u32 {
    let word = (word ^ word >> 16).wrapping_mul(0x85EB_CA6B);
    let word = (word ^ word >> 13).wrapping_mul(0xC2B2_AE35);
    word ^ word >> 16
}
