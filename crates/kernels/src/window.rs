//! One window of a pooling, over many channels at once.
//!
//! A window is a list of places in a tensor. From each place, the channels follow each other. All
//! routines panic if a place's channels reach past the tensor.

use crate::isa::{Isa, vectorized};
use crate::math;

/// The channels that are held in registers at a time.
const CHUNK: usize = 64;
/// Long sums are taken in parts of this many terms, which keeps their error small.
const TERMS_IN_PART: usize = 256;

/// Places in a tensor.
#[derive(Clone, Copy, Debug)]
pub struct Window<'a> {
    tensor: &'a [f32],
    places: &'a [usize],
}

/// Runs `$body` with `$channels` as each chunk of `0..$count`. For whole chunks, the compiler knows
/// the length.
macro_rules! for_chunks {
    ($channels:ident in $count:expr, $body:expr) => {{
        let whole = $count / CHUNK * CHUNK;
        for first in (0..whole).step_by(CHUNK) {
            let $channels = Chunk { first, len: CHUNK };
            $body
        }
        if whole < $count {
            let $channels = Chunk { first: whole, len: $count - whole };
            $body
        }
    }};
}

#[derive(Clone, Copy)]
struct Chunk {
    first: usize,
    len: usize,
}

impl Chunk {
    #[inline(always)]
    fn at(self, tensor: &[f32], place: usize) -> &[f32] {
        &tensor[place + self.first..][..self.len]
    }

    #[inline(always)]
    fn at_mut(self, tensor: &mut [f32], place: usize) -> &mut [f32] {
        &mut tensor[place + self.first..][..self.len]
    }
}

impl<'a> Window<'a> {
    /// The window of these places, each the index of a first channel.
    pub fn new(tensor: &'a [f32], places: &'a [usize]) -> Self {
        Self { tensor, places }
    }

    /// Writes each channel's greatest element: NaN if any is, and minus infinity if there is none.
    pub fn max(self, isa: Isa, out: &mut [f32]) {
        vectorized!(isa, self.fold(out, f32::NEG_INFINITY, math::maximum))
    }

    /// Likewise the least element.
    pub fn min(self, isa: Isa, out: &mut [f32]) {
        vectorized!(isa, self.fold(out, f32::INFINITY, math::minimum))
    }

    #[inline(always)]
    fn fold(self, out: &mut [f32], start: f32, combine: impl Fn(f32, f32) -> f32) {
        for_chunks!(channels in out.len(), {
            let mut totals = [start; CHUNK];
            for &place in self.places {
                for (total, &x) in totals.iter_mut().zip(channels.at(self.tensor, place)) {
                    *total = combine(*total, x);
                }
            }
            channels.at_mut(out, 0).copy_from_slice(&totals[..channels.len]);
        })
    }

    /// Writes each channel's sum.
    pub fn sum(self, isa: Isa, out: &mut [f32]) {
        vectorized!(isa, self.sum_by(self, out, |x, _| x))
    }

    /// Writes each channel's sum of products with `weights`, as a depthwise convolution does.
    /// Panics unless both have as many places.
    pub fn dot(self, isa: Isa, weights: Self, out: &mut [f32]) {
        assert_eq!(self.places.len(), weights.places.len());
        vectorized!(isa, self.sum_by(weights, out, |x, weight| x * weight))
    }

    #[inline(always)]
    fn sum_by(self, other: Self, out: &mut [f32], term: impl Fn(f32, f32) -> f32) {
        out.fill(0.0);
        let parts = self.places.chunks(TERMS_IN_PART).zip(other.places.chunks(TERMS_IN_PART));
        for (places, other_places) in parts {
            for_chunks!(channels in out.len(), {
                let mut sums = [0.0; CHUNK];
                for (&place, &other_place) in places.iter().zip(other_places) {
                    let x = channels.at(self.tensor, place);
                    let y = channels.at(other.tensor, other_place);
                    for ((sum, &x), &y) in sums.iter_mut().zip(x).zip(y) {
                        *sum += term(x, y);
                    }
                }
                for (total, sum) in channels.at_mut(out, 0).iter_mut().zip(sums) {
                    *total += sum;
                }
            })
        }
    }

    /// The gradient of max-pooling. For each channel, chooses a place, and adds that channel of
    /// `amounts` there in `totals`, which is laid out like the window's tensor.
    ///
    /// The first place is the choice for as long as `keeps(choice, candidate)` holds for the next.
    #[inline]
    pub fn scatter_to_choice(
        self,
        isa: Isa,
        keeps: impl Fn(f32, f32) -> bool,
        amounts: &[f32],
        totals: &mut [f32],
    ) {
        let Some((&first, later)) = self.places.split_first() else { return };
        vectorized!(isa, {
            for_chunks!(channels in amounts.len(), {
                let mut values = [0.0; CHUNK];
                values[..channels.len].copy_from_slice(channels.at(self.tensor, first));
                let mut choices = [0u32; CHUNK];
                for (index, &place) in (1..).zip(later) {
                    let candidates = channels.at(self.tensor, place);
                    for ((value, choice), &x) in values.iter_mut().zip(&mut choices).zip(candidates) {
                        let is_kept = keeps(*value, x);
                        *value = if is_kept { *value } else { x };
                        *choice = if is_kept { *choice } else { index };
                    }
                }
                values[..channels.len].copy_from_slice(channels.at(amounts, 0));
                for (index, &place) in (0..).zip(self.places) {
                    let totals = channels.at_mut(totals, place);
                    for ((total, &choice), &amount) in totals.iter_mut().zip(&choices).zip(&values) {
                        *total += if choice == index { amount } else { 0.0 };
                    }
                }
            })
        })
    }
}
