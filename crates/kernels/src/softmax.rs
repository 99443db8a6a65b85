//! The two halves of softmax cross-entropy, on one row.

use crate::isa::{Isa, prefetch, vectorized};
use crate::math::probability;
use crate::reduce::{max, sum};

/// Few enough logits to be read twice from the first-level cache.
const RUN: usize = 1024;

/// `ln(sum(exp(logits)))`, without overflow, in one pass over memory. Negative infinity if empty.
pub fn log_sum_exp(isa: Isa, logits: &[f32]) -> f32 {
    let mut greatest = f32::NEG_INFINITY;
    let mut total = 0.0;
    let mut terms = [0.0; RUN];
    for run in logits.chunks(RUN) {
        let local = max(isa, run);
        if local.is_nan() {
            return local;
        } else if local == f32::NEG_INFINITY {
            continue;
        } else if local > greatest {
            total *= f64::from(greatest - local).exp();
            greatest = local;
        }
        let terms = &mut terms[..run.len()];
        terms.copy_from_slice(run);
        for line in (0..RUN).step_by(16) {
            prefetch(run.as_ptr().wrapping_add(2 * RUN + line));
        }
        scaled_softmax(isa, terms, greatest, 1.0);
        total += sum(isa, terms);
    }
    if greatest.is_infinite() { greatest } else { (f64::from(greatest) + total.ln()) as f32 }
}

/// Replaces each logit with `exp(logit - lse) * scale`.
pub fn scaled_softmax(isa: Isa, logits: &mut [f32], lse: f32, scale: f32) {
    vectorized!(isa, {
        for logit in logits {
            *logit = probability(*logit - lse) * scale;
        }
    });
}
