//! Attention for one head, a block of queries at a time.
//!
//! Scores are held with one row for each key and one column for each query of the block. Softmax
//! then needs no sums across a vector, and the scores feed the next product without packing.

use std::ops::Range;

use crate::isa::{Isa, vectorized};
use crate::math::probability;
use crate::scratch::{Scratch, with_scratch};
use crate::{Addend, Gemm, Matrix, MatrixMut, copy_matrix, dot};

/// One head of keys and values, and which of them each query sees.
///
/// Several heads of queries may share it. Working memory is linear in the number of keys, and keys
/// that no query of a block sees are never read. The methods panic if shapes disagree.
#[derive(Clone, Copy, Debug)]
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

/// A head of queries, and where its results go.
#[derive(Debug)]
pub struct Queries<'a> {
    /// One row for each query.
    pub queries: Matrix<'a>,
    /// The weighted values: zero for a query that sees nothing.
    pub out: MatrixMut<'a>,
    /// A column of the log-sum-exp of each query's scores.
    pub lse: MatrixMut<'a>,
}

/// A head of queries with its forward results, and where its gradient goes.
#[derive(Debug)]
pub struct QueryGradients<'a> {
    /// One row for each query.
    pub queries: Matrix<'a>,
    /// [`Queries::out`].
    pub out: Matrix<'a>,
    /// [`Queries::lse`].
    pub lse: Matrix<'a>,
    /// The gradient of `out`.
    pub d_out: Matrix<'a>,
    /// The gradient of `queries`.
    pub d_queries: MatrixMut<'a>,
}

/// The queries in a block.
const BLOCK: usize = 32;
type Lanes = [f32; BLOCK];

thread_local!(static WORK: Scratch = const { Scratch::new(Vec::new()) });

impl Attention<'_> {
    /// Computes each head's output.
    pub fn forward<'q>(&self, isa: Isa, heads: impl Iterator<Item = Queries<'q>>) {
        let (seen, size, value_size) = (self.seen(), self.keys.cols, self.values.cols);
        let lengths =
            [seen * size, seen * value_size, size * BLOCK, seen * BLOCK, value_size * BLOCK];
        with_scratch(&WORK, lengths, |[keys, values, block, scores, mixed]| {
            let (keys, values) =
                (compact(isa, self.keys, seen, keys), compact(isa, self.values, seen, values));
            for Queries { queries, mut out, mut lse } in heads {
                for (rows, limits, seen) in self.blocks(queries.rows) {
                    let block = columns(isa, queries.block(rows.clone(), 0..size), block);
                    Gemm::new(keys.block(0..seen, 0..size), block)
                        .scaled(self.scale)
                        .run(isa, MatrixMut::new(scores, [seen, BLOCK]));
                    let (greatest, totals) = exponentiate(isa, &mut lanes(scores)[..seen], &limits);
                    let weights = Matrix::new(scores, [seen, BLOCK]);
                    Gemm::new(values.block(0..seen, 0..value_size).transposed(), weights)
                        .run(isa, MatrixMut::new(mixed, [value_size, BLOCK]));
                    normalize(isa, lanes(mixed), &totals, &limits);
                    store_rows(isa, mixed, &mut out, rows.clone());
                    for (lane, row) in rows.enumerate() {
                        lse.row(row)[0] = greatest[lane] + totals[lane].ln();
                    }
                }
            }
        });
    }

    /// Computes the gradient of each head's queries, and of the keys and values over all heads.
    pub fn backward<'q>(
        &self,
        isa: Isa,
        heads: impl Iterator<Item = QueryGradients<'q>>,
        d_keys: MatrixMut<'_>,
        d_values: MatrixMut<'_>,
    ) {
        let (seen, size, value_size) = (self.seen(), self.keys.cols, self.values.cols);
        let (key_shape, value_shape) = ([self.keys.rows, size], [self.keys.rows, value_size]);
        let (k, v) = (self.keys.rows * size, self.keys.rows * value_size);
        let (q, o, s) = (size * BLOCK, value_size * BLOCK, seen * BLOCK);
        with_scratch(&WORK, [k, v, k, v, q, q, o, o, s, s], |work| {
            let [keys, values, dk, dv, q_rows, q_cols, do_rows, do_cols, weights, d_scores] = work;
            let (keys, values) =
                (compact(isa, self.keys, seen, keys), compact(isa, self.values, seen, values));
            dk.fill(0.0);
            dv.fill(0.0);
            for QueryGradients { queries, out, lse, d_out, mut d_queries } in heads {
                for (rows, limits, seen) in self.blocks(queries.rows) {
                    let (keys, values) =
                        (keys.block(0..seen, 0..size), values.block(0..seen, 0..value_size));
                    let queries = live_rows(isa, queries, rows.clone(), &limits, q_rows);
                    let d_out = live_rows(isa, d_out, rows.clone(), &limits, do_rows);
                    let (mut offsets, mut deltas) = ([0.0; BLOCK], [0.0; BLOCK]);
                    for (lane, row) in rows.clone().enumerate() {
                        offsets[lane] = lse.row(row)[0];
                        deltas[lane] = dot(isa, out.row(row), d_out.row(lane)) as f32;
                    }
                    Gemm::new(keys, columns(isa, queries, q_cols))
                        .scaled(self.scale)
                        .run(isa, MatrixMut::new(weights, [seen, BLOCK]));
                    Gemm::new(values, columns(isa, d_out, do_cols))
                        .run(isa, MatrixMut::new(d_scores, [seen, BLOCK]));
                    let scores = [&mut lanes(weights)[..seen], &mut lanes(d_scores)[..seen]];
                    softmax_backward(isa, scores, &offsets, &deltas, &limits, self.scale);

                    let [weights, d_scores] =
                        [&*weights, d_scores].map(|m| Matrix::new(m, [seen, BLOCK]));
                    Gemm::new(weights.block(0..seen, 0..rows.len()), d_out)
                        .plus(Addend::Output)
                        .run(isa, MatrixMut::new(dv, [seen, value_size]));
                    Gemm::new(d_scores.block(0..seen, 0..rows.len()), queries)
                        .plus(Addend::Output)
                        .run(isa, MatrixMut::new(dk, [seen, size]));
                    Gemm::new(keys.transposed(), d_scores)
                        .run(isa, MatrixMut::new(q_cols, [size, BLOCK]));
                    store_rows(isa, q_cols, &mut d_queries, rows);
                }
            }
            copy_matrix(isa, Matrix::new(dk, key_shape), d_keys);
            copy_matrix(isa, Matrix::new(dv, value_shape), d_values);
        });
    }

    /// How many keys some query sees.
    fn seen(&self) -> usize {
        self.limits.iter().map(|&limit| self.clamp(limit)).max().unwrap_or(0) as usize
    }

    fn clamp(&self, limit: i32) -> i32 {
        limit.clamp(0, self.keys.rows.try_into().unwrap_or(i32::MAX))
    }

    /// For each block: its queries, their limits, and the greatest of those.
    fn blocks(&self, queries: usize) -> impl Iterator<Item = (Range<usize>, [i32; BLOCK], usize)> {
        assert_eq!(queries, self.limits.len(), "each query needs a limit");
        self.limits.chunks(BLOCK).enumerate().map(|(index, chunk)| {
            let limits = std::array::from_fn(|lane| chunk.get(lane).map_or(0, |&l| self.clamp(l)));
            let seen = limits.into_iter().max().unwrap_or(0) as usize;
            (index * BLOCK..index * BLOCK + chunk.len(), limits, seen)
        })
    }
}

fn lanes(buffer: &mut [f32]) -> &mut [Lanes] {
    buffer.as_chunks_mut().0
}

/// A contiguous copy of the first `rows` rows.
fn compact<'a>(isa: Isa, from: Matrix<'_>, rows: usize, to: &'a mut [f32]) -> Matrix<'a> {
    copy_matrix(isa, from.block(0..rows, 0..from.cols), MatrixMut::new(to, [rows, from.cols]));
    Matrix::new(to, [rows, from.cols])
}

/// A contiguous copy of `rows`, with zeros for queries that see nothing: those may be padding.
fn live_rows<'a>(
    isa: Isa,
    from: Matrix<'_>,
    rows: Range<usize>,
    limits: &[i32; BLOCK],
    to: &'a mut [f32],
) -> Matrix<'a> {
    let shape = [rows.len(), from.cols];
    compact(isa, from.block(rows, 0..from.cols), shape[0], to);
    for lane in (0..shape[0]).filter(|&lane| limits[lane] == 0) {
        to[lane * from.cols..][..from.cols].fill(0.0);
    }
    Matrix::new(to, shape)
}

/// The transpose of at most a block of rows, padded with zeros.
fn columns<'a>(isa: Isa, from: Matrix<'_>, to: &'a mut [f32]) -> Matrix<'a> {
    if from.rows < BLOCK {
        to.fill(0.0);
    }
    copy_matrix(isa, from.transposed(), MatrixMut::strided(to, [from.cols, from.rows], BLOCK));
    Matrix::new(to, [from.cols, BLOCK])
}

/// Undoes [`columns`].
fn store_rows(isa: Isa, from: &[f32], to: &mut MatrixMut<'_>, rows: Range<usize>) {
    let from = Matrix::strided(from, [rows.len(), to.cols], [1, BLOCK]);
    copy_matrix(isa, from, to.rows(rows));
}

/// Turns scores into unnormalised weights, and returns each query's greatest score and total.
fn exponentiate(isa: Isa, scores: &mut [Lanes], limits: &[i32; BLOCK]) -> (Lanes, Lanes) {
    let limits = *limits;
    vectorized!(isa, {
        let (mut greatest, mut totals) = ([f32::NEG_INFINITY; BLOCK], [0.0; BLOCK]);
        for (key, scores) in (0..).zip(&*scores) {
            for lane in 0..BLOCK {
                let greater = (key < limits[lane]) & (scores[lane] > greatest[lane]);
                greatest[lane] = if greater { scores[lane] } else { greatest[lane] };
            }
        }
        for (key, scores) in (0..).zip(scores) {
            for lane in 0..BLOCK {
                let weight = probability(scores[lane] - greatest[lane]);
                scores[lane] = if key < limits[lane] { weight } else { 0.0 };
                totals[lane] += scores[lane];
            }
        }
        (greatest, totals)
    })
}

fn normalize(isa: Isa, mixed: &mut [Lanes], totals: &Lanes, limits: &[i32; BLOCK]) {
    let (factors, limits) = (totals.map(f32::recip), *limits);
    vectorized!(isa, {
        for row in mixed {
            for lane in 0..BLOCK {
                row[lane] = if limits[lane] > 0 { row[lane] * factors[lane] } else { 0.0 };
            }
        }
    });
}

/// Turns scores into weights, and the weights' gradient into that of the unscaled scores.
fn softmax_backward(
    isa: Isa,
    [scores, gradients]: [&mut [Lanes]; 2],
    lse: &Lanes,
    deltas: &Lanes,
    limits: &[i32; BLOCK],
    scale: f32,
) {
    let (lse, deltas, limits) = (*lse, *deltas, *limits);
    vectorized!(isa, {
        for (key, (scores, gradients)) in (0..).zip(scores.iter_mut().zip(gradients)) {
            let (mut weights, mut slopes) = (*scores, *gradients);
            for lane in 0..BLOCK {
                let weight = probability(weights[lane] - lse[lane]);
                let slope = weight * (slopes[lane] - deltas[lane]) * scale;
                weights[lane] = if key < limits[lane] { weight } else { 0.0 };
                slopes[lane] = if key < limits[lane] { slope } else { 0.0 };
            }
            (*scores, *gradients) = (weights, slopes);
        }
    });
}
