//! The forward pass for a single query, as in generating text.
//!
//! A block would leave all but one of its lanes empty. Here the lanes are keys, which are read where
//! they lie.

use super::block::rows_of;
use super::lanes;
use super::{ForwardHead, FusedAttention, Queries, WORK};
use crate::scratch::with_scratch;
use crate::{Gemm, Isa, Matrix, MatrixMut, max, scaled_softmax, sum};

impl FusedAttention<'_> {
    pub(super) fn forward_one_query(&self, isa: Isa, head: ForwardHead<'_>) {
        let ForwardHead { rows: Queries { queries, mut out, mut lse }, options } = head;
        assert!(queries.rows == 1 && self.starts.len() == 1, "each query needs bounds");
        let seen = self.seen_by(0..1);
        with_scratch(&WORK, [seen.len()], |[scores]| {
            Gemm::new(queries, rows_of(self.keys, &seen).transposed())
                .scaled(self.scale / self.soft_cap.unwrap_or(1.0))
                .run(isa, MatrixMut::new(scores, [1, seen.len()]));
            if let Some(cap) = self.soft_cap {
                lanes::scaled_tanh(isa, scores, cap);
            }
            if let Some(bias) = options.bias {
                lanes::add_bias(isa, scores, &bias.row(0)[seen.clone()]);
            }
            let greatest = max(isa, scores);
            if greatest == f32::NEG_INFINITY {
                out.row(0).fill(0.0);
                lse.row(0)[0] = greatest;
                return;
            }
            scaled_softmax(isa, scores, greatest, 1.0);
            let total = sum(isa, scores) as f32;
            lse.row(0)[0] = greatest + total.ln();
            if let Some(dropout) = options.dropout {
                for (weight, key_seed) in scores.iter_mut().zip(&dropout.key_seeds[seen.clone()]) {
                    let hash = lanes::murmur_finalizer(dropout.query_seeds[0] ^ key_seed);
                    *weight *= if hash >= dropout.threshold { dropout.factor } else { 0.0 };
                }
            }
            Gemm::new(Matrix::new(scores, [1, seen.len()]), rows_of(self.values, &seen))
                .scaled(total.recip())
                .run(isa, out);
        });
    }
}
