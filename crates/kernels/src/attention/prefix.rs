//! Attention in which each query sees the first keys.

#![expect(deprecated)]

use super::{FusedAttention, Queries, QueryGradients};
use crate::{Isa, Matrix, MatrixMut};

/// [`FusedAttention`] in which every query's keys start at 0.
#[derive(Clone, Copy, Debug)]
#[deprecated(note = "`FusedAttention` does the same, and more")]
pub struct Attention<'a> {
    /// One row for each key.
    pub keys: Matrix<'a>,
    /// One row for each key.
    pub values: Matrix<'a>,
    /// Query `s` sees the first `limits[s]` keys, clamped to their number.
    pub limits: &'a [i32],
    /// The factor of the scores.
    pub scale: f32,
}

impl Attention<'_> {
    /// Computes each head's output.
    pub fn forward<'q>(&self, isa: Isa, heads: impl Iterator<Item = Queries<'q>>) {
        let starts = vec![0; self.limits.len()];
        FusedAttention::new(self.keys, self.values, &starts, self.limits, self.scale)
            .forward(isa, &mut heads.map(Into::into));
    }

    /// Computes the gradient of each head's queries, and of the keys and values over all heads.
    pub fn backward<'q>(
        &self,
        isa: Isa,
        heads: impl Iterator<Item = QueryGradients<'q>>,
        d_keys: MatrixMut<'_>,
        d_values: MatrixMut<'_>,
    ) {
        let starts = vec![0; self.limits.len()];
        FusedAttention::new(self.keys, self.values, &starts, self.limits, self.scale).backward(
            isa,
            &mut heads.map(Into::into),
            d_keys,
            d_values,
        );
    }
}
