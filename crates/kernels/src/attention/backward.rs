//! The backward pass.

use super::block::{Block, Run, Scorer, columns, compact, rows_of, store_rows};
use super::lanes::{self, BLOCK, Softmax, as_lanes};
use super::{BackwardHead, FusedAttention, WORK};
use crate::scratch::with_scratch;
use crate::{Addend, Gemm, Isa, Matrix, MatrixMut, copy_matrix, dot};

/// The working memory for one head of keys.
struct Buffers<'a> {
    /// Contiguous copies.
    keys: Matrix<'a>,
    values: Matrix<'a>,
    /// The sums over all queries so far, with a row for each key.
    d_keys: &'a mut [f32],
    d_values: &'a mut [f32],
    /// A block's queries and the gradient of its output, in both orientations.
    query_rows: &'a mut [f32],
    query_columns: &'a mut [f32],
    d_out_rows: &'a mut [f32],
    d_out_columns: &'a mut [f32],
    /// A block's result, with a column for each query.
    d_queries: &'a mut [f32],
    /// These have a row for each key that a block sees. The last is used only with a soft cap.
    weights: &'a mut [f32],
    d_scores: &'a mut [f32],
    capped: &'a mut [f32],
}

impl FusedAttention<'_> {
    /// Computes the gradient of each head's queries, and of the keys and values over all heads.
    pub fn backward(
        &self,
        isa: Isa,
        heads: &mut dyn Iterator<Item = BackwardHead<'_>>,
        d_keys: MatrixMut<'_>,
        d_values: MatrixMut<'_>,
    ) {
        let seen = self.seen_by(0..self.ends.len());
        let key_shape = [self.keys.rows, self.keys.cols];
        let value_shape = [self.keys.rows, self.values.cols];
        let [k, v] = [key_shape, value_shape].map(|[rows, cols]| rows * cols);
        let [q, o, s] = [self.keys.cols, self.values.cols, seen.len()].map(|rows| rows * BLOCK);
        let capped = if self.soft_cap.is_some() { s } else { 0 };
        with_scratch(&WORK, [k, v, k, v, q, q, o, o, q, s, s, capped], |work| {
            let mut work = work.into_iter();
            let mut next = || work.next().expect("there is a length for each buffer");
            let mut buffers = Buffers {
                keys: compact(isa, self.keys, &seen, next()),
                values: compact(isa, self.values, &seen, next()),
                d_keys: next(),
                d_values: next(),
                query_rows: next(),
                query_columns: next(),
                d_out_rows: next(),
                d_out_columns: next(),
                d_queries: next(),
                weights: next(),
                d_scores: next(),
                capped: next(),
            };
            buffers.d_keys.fill(0.0);
            buffers.d_values.fill(0.0);
            for mut head in heads {
                for block in self.blocks(head.rows.queries.rows, head.options.bias) {
                    self.pull_back(isa, &mut head, &block, &mut buffers);
                }
            }
            copy_matrix(isa, Matrix::new(buffers.d_keys, key_shape), d_keys);
            copy_matrix(isa, Matrix::new(buffers.d_values, value_shape), d_values);
        });
    }

    /// Writes the gradient of a block's queries, and adds its part to the other gradients.
    fn pull_back(
        &self,
        isa: Isa,
        head: &mut BackwardHead<'_>,
        block: &Block,
        work: &mut Buffers<'_>,
    ) {
        let d_out = block.rows_of(isa, head.rows.d_out, work.d_out_rows);
        // The buffer for the columns is free until they are made.
        let out = block.rows_of(isa, head.rows.out, work.d_out_columns);
        let softmax = softmax_of(isa, head, block, out, d_out);
        block.rows_of(isa, head.rows.queries, work.query_rows);
        let queries = live_rows(work.query_rows, block, &softmax);
        let d_out = live_rows(work.d_out_rows, block, &softmax);
        let d_out_columns = columns(isa, d_out, work.d_out_columns);
        let scorer = Scorer {
            isa,
            attention: self,
            options: head.options,
            block,
            keys: work.keys,
            queries: columns(isa, queries, work.query_columns),
        };
        if block.runs.is_empty() {
            work.d_queries.fill(0.0);
        }
        let mut addend = Addend::Zero;
        for run in &block.runs {
            scorer.products(run, work.weights);
            if self.soft_cap.is_some() {
                run.of(work.capped).copy_from_slice(run.of(work.weights));
            }
            scorer.add_bias(run, work.weights);
            Gemm::new(rows_of(work.values, &run.keys), d_out_columns)
                .run(isa, MatrixMut::new(run.of(work.d_scores), run.shape()));
            scorer.drop_out(run, work.d_scores);
            let [weights, d_scores] = [run.of(work.weights), run.of(work.d_scores)].map(as_lanes);
            lanes::softmax_backward(isa, weights, d_scores, run.keys.start, softmax);
            scorer.drop_out(run, work.weights);
            if let Some(d_bias) = &mut head.d_bias {
                add_to_bias(d_bias, block, run, work.d_scores);
            }
            if let Some(cap) = self.soft_cap {
                lanes::through_cap(isa, run.of(work.d_scores), run.of(work.capped), cap);
            }

            let weights = Matrix::new(run.of(work.weights), run.shape());
            let d_scores = Matrix::new(run.of(work.d_scores), run.shape());
            add_over_queries(isa, weights, d_out, 1.0, run, work.d_values);
            add_over_queries(isa, d_scores, queries, self.scale, run, work.d_keys);
            Gemm::new(rows_of(work.keys, &run.keys).transposed(), d_scores)
                .scaled(self.scale)
                .plus(addend)
                .run(isa, MatrixMut::new(work.d_queries, [queries.cols, BLOCK]));
            addend = Addend::Output;
        }
        store_rows(isa, work.d_queries, &mut head.rows.d_queries, block.queries.clone());
    }
}

/// A block's statistics, from its rows of the output and of its gradient. A query whose keys are
/// all masked gets empty bounds.
fn softmax_of(
    isa: Isa,
    head: &BackwardHead<'_>,
    block: &Block,
    out: Matrix<'_>,
    d_out: Matrix<'_>,
) -> Softmax {
    let mut softmax = Softmax { bounds: block.bounds, lse: [0.0; BLOCK], deltas: [0.0; BLOCK] };
    for (lane, query) in block.queries.clone().enumerate() {
        softmax.lse[lane] = head.rows.lse.row(query)[0];
        if softmax.lse[lane] == f32::NEG_INFINITY {
            softmax.bounds.set(lane, 0..0);
        }
        let d_lse = head.d_lse.map_or(0.0, |d_lse| d_lse.row(query)[0]);
        softmax.deltas[lane] = dot(isa, out.row(lane), d_out.row(lane)) as f32 - d_lse;
    }
    softmax
}

/// The rows in a block's buffer, with zeros for queries that see nothing: those may be padding.
fn live_rows<'a>(rows: &'a mut [f32], block: &Block, softmax: &Softmax) -> Matrix<'a> {
    let width = rows.len() / BLOCK;
    for lane in (0..block.queries.len()).filter(|&lane| softmax.bounds.is_empty(lane)) {
        rows[lane * width..][..width].fill(0.0);
    }
    Matrix::new(rows, [block.queries.len(), width])
}

/// Adds to each key of a run, in `totals`, the block's `rows` under that key's `weights`.
fn add_over_queries(
    isa: Isa,
    weights: Matrix<'_>,
    rows: Matrix<'_>,
    scale: f32,
    run: &Run,
    totals: &mut [f32],
) {
    let totals =
        MatrixMut::new(&mut totals[run.keys.start * rows.cols..], [run.keys.len(), rows.cols]);
    Gemm::new(weights.block(0..run.keys.len(), 0..rows.rows), rows)
        .scaled(scale)
        .plus(Addend::Output)
        .run(isa, totals);
}

/// Adds the gradient of a run's scores to the bias's.
fn add_to_bias(d_bias: &mut MatrixMut<'_>, block: &Block, run: &Run, d_scores: &mut [f32]) {
    let d_scores = as_lanes(run.of(d_scores));
    for (lane, query) in block.queries.clone().enumerate() {
        let row = d_bias.row(if d_bias.rows == 1 { 0 } else { query });
        for (total, of_key) in row[run.keys.clone()].iter_mut().zip(&*d_scores) {
            *total += of_key[lane];
        }
    }
}
