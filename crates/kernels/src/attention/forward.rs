//! The forward pass.

use super::block::{Scorer, columns, compact, rows_of, store_rows};
use super::lanes::{self, BLOCK, Lanes, as_lanes};
use super::{ForwardHead, FusedAttention, Queries, WORK};
use crate::scratch::with_scratch;
use crate::{Addend, Gemm, Isa, Matrix, MatrixMut};

impl FusedAttention<'_> {
    /// Computes each head's output.
    pub fn forward(&self, isa: Isa, heads: &mut dyn Iterator<Item = ForwardHead<'_>>) {
        if self.ends.len() == 1 {
            for head in heads {
                self.forward_one_query(isa, head);
            }
            return;
        }
        let seen = self.seen_by(0..self.ends.len());
        let key_size = self.keys.cols;
        let value_size = self.values.cols;
        let lengths = [
            seen.end * key_size,
            seen.end * value_size,
            key_size * BLOCK,
            key_size * BLOCK,
            seen.len() * BLOCK,
            value_size * BLOCK,
        ];
        with_scratch(&WORK, lengths, |[keys, values, query_rows, query_columns, scores, mixed]| {
            let keys = compact(isa, self.keys, &seen, keys);
            let values = compact(isa, self.values, &seen, values);
            for ForwardHead { rows: Queries { queries, mut out, mut lse }, options } in heads {
                for block in self.blocks(queries.rows, options.bias) {
                    let queries = block.rows_of(isa, queries, query_rows);
                    let queries = columns(isa, queries, query_columns);
                    let scorer =
                        Scorer { isa, attention: self, options, block: &block, keys, queries };
                    let of_block = attend(&scorer, values, scores, mixed);
                    store_rows(isa, mixed, &mut out, block.queries.clone());
                    for (lane, query) in block.queries.enumerate() {
                        lse.row(query)[0] = of_block[lane];
                    }
                }
            }
        });
    }
}

/// Writes a block's output to `mixed`, with a column for each query, and returns their log-sum-exp.
fn attend(scorer: &Scorer<'_>, values: Matrix<'_>, scores: &mut [f32], mixed: &mut [f32]) -> Lanes {
    let Scorer { isa, block, .. } = *scorer;
    let mut greatest = [f32::NEG_INFINITY; BLOCK];
    for run in &block.runs {
        scorer.products(run, scores);
        scorer.add_bias(run, scores);
        let scores = as_lanes(run.of(scores));
        greatest = lanes::raise_greatest(isa, scores, run.keys.start, block.bounds, greatest);
    }
    // Subtracting minus infinity, for a query that sees nothing, would give NaN.
    let offsets = greatest.map(|score| if score == f32::NEG_INFINITY { 0.0 } else { score });

    let mut totals = [0.0; BLOCK];
    let mut addend = Addend::Zero;
    for run in &block.runs {
        let weights = as_lanes(run.of(scores));
        totals = lanes::exponentiate(isa, weights, run.keys.start, block.bounds, offsets, totals);
        scorer.drop_out(run, scores);
        Gemm::new(
            rows_of(values, &run.keys).transposed(),
            Matrix::new(run.of(scores), run.shape()),
        )
        .plus(addend)
        .run(isa, MatrixMut::new(mixed, [values.cols, BLOCK]));
        addend = Addend::Output;
    }
    lanes::normalize(isa, as_lanes(mixed), totals);
    std::array::from_fn(|lane| offsets[lane] + totals[lane].ln())
}
