//! A block of queries: which keys it sees, and its scores with them.

use std::ops::Range;

use super::lanes::{self, BLOCK, Bounds, as_lanes};
use super::{FusedAttention, HeadOptions};
use crate::{Gemm, Isa, Matrix, MatrixMut, copy_matrix};

/// Keys are skipped in tiles of this many. Smaller ones would give more, and shorter, products.
const KEY_TILE: usize = 32;

/// At most [`BLOCK`] consecutive queries of one head.
pub(super) struct Block {
    pub(super) queries: Range<usize>,
    pub(super) bounds: Bounds,
    /// The keys that some query sees, in ascending order.
    pub(super) runs: Vec<Run>,
}

impl Block {
    /// A contiguous copy, in `f32`, of the block's rows of a matrix that has one for each query.
    pub(super) fn rows_of<'a>(&self, isa: Isa, from: Matrix<'_>, to: &'a mut [f32]) -> Matrix<'a> {
        compact(isa, rows_of(from, &self.queries), &(0..self.queries.len()), to)
    }
}

/// Consecutive keys of a block.
pub(super) struct Run {
    pub(super) keys: Range<usize>,
    /// Their rows in the block's scores, where the runs follow each other without gaps.
    pub(super) rows: Range<usize>,
}

impl Run {
    /// Its part of a buffer that is shaped like the scores.
    pub(super) fn of<'a>(&self, scores: &'a mut [f32]) -> &'a mut [f32] {
        &mut scores[self.rows.start * BLOCK..self.rows.end * BLOCK]
    }

    /// The shape of that part.
    pub(super) fn shape(&self) -> [usize; 2] {
        [self.keys.len(), BLOCK]
    }
}

impl FusedAttention<'_> {
    /// The keys within a query's bounds.
    fn keys_of(&self, query: usize) -> Range<usize> {
        let clamp =
            |bound: i32| usize::try_from(bound).map_or(0, |bound| bound.min(self.keys.rows));
        clamp(self.starts[query])..clamp(self.ends[query])
    }

    /// The keys from the first that one of `queries` sees to the last.
    pub(super) fn seen_by(&self, queries: Range<usize>) -> Range<usize> {
        let seen = queries.map(|query| self.keys_of(query)).filter(|keys| !keys.is_empty());
        seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
    }

    /// The blocks of a head of `count` queries.
    pub(super) fn blocks(
        &self,
        count: usize,
        bias: Option<Matrix<'_>>,
    ) -> impl Iterator<Item = Block> {
        assert!(self.starts.len() == count && self.ends.len() == count, "each query needs bounds");
        (0..count)
            .step_by(BLOCK)
            .map(move |first| self.block(first..count.min(first + BLOCK), bias))
    }

    fn block(&self, queries: Range<usize>, bias: Option<Matrix<'_>>) -> Block {
        let mut bounds = Bounds::default();
        for (lane, query) in queries.clone().enumerate() {
            bounds.set(lane, self.keys_of(query));
        }
        let sees_some = |query: usize, tile: &Range<usize>| {
            let keys = self.keys_of(query);
            let shared = keys.start.max(tile.start)..keys.end.min(tile.end);
            let is_unmasked = |bias: Matrix<'_>| {
                bias.row(query)[shared.clone()].iter().any(|&x| x != f32::NEG_INFINITY)
            };
            !shared.is_empty() && bias.is_none_or(is_unmasked)
        };
        let seen = self.seen_by(queries.clone());
        let mut runs: Vec<Run> = Vec::new();
        let mut rows = 0;
        for first in seen.clone().step_by(KEY_TILE) {
            let tile = first..seen.end.min(first + KEY_TILE);
            if !queries.clone().any(|query| sees_some(query, &tile)) {
                continue;
            }
            rows += tile.len();
            match runs.last_mut() {
                Some(run) if run.keys.end == tile.start => {
                    run.keys.end = tile.end;
                    run.rows.end = rows;
                }
                _ => runs.push(Run { rows: rows - tile.len()..rows, keys: tile }),
            }
        }
        Block { queries, bounds, runs }
    }
}

/// What it takes to compute the scores of one block.
pub(super) struct Scorer<'a> {
    pub(super) isa: Isa,
    pub(super) attention: &'a FusedAttention<'a>,
    pub(super) options: HeadOptions<'a>,
    pub(super) block: &'a Block,
    /// A contiguous copy of the keys.
    pub(super) keys: Matrix<'a>,
    /// The block's queries, as columns.
    pub(super) queries: Matrix<'a>,
}

impl Scorer<'_> {
    /// Writes a run's scaled products, capped if there is a cap.
    pub(super) fn products(&self, run: &Run, scores: &mut [f32]) {
        let cap = self.attention.soft_cap;
        Gemm::new(rows_of(self.keys, &run.keys), self.queries)
            .scaled(self.attention.scale / cap.unwrap_or(1.0))
            .run(self.isa, MatrixMut::new(run.of(scores), run.shape()));
        if let Some(cap) = cap {
            lanes::scaled_tanh(self.isa, run.of(scores), cap);
        }
    }

    /// Adds the bias, if there is one, to a run's scores.
    pub(super) fn add_bias(&self, run: &Run, scores: &mut [f32]) {
        let Some(bias) = self.options.bias else { return };
        // The bias has a row for each query, so it is transposed, a tile at a time.
        let mut tile = [0.0; KEY_TILE * BLOCK];
        for (index, scores) in run.of(scores).chunks_mut(KEY_TILE * BLOCK).enumerate() {
            let first = run.keys.start + index * KEY_TILE;
            let part = bias.block(self.block.queries.clone(), first..first + scores.len() / BLOCK);
            let transposed = MatrixMut::strided(&mut tile, [part.cols, part.rows], BLOCK);
            copy_matrix(self.isa, part.transposed(), transposed);
            lanes::add_bias(self.isa, scores, &tile);
        }
    }

    /// Applies dropout, if there is any, to a run of something that is shaped like the scores.
    pub(super) fn drop_out(&self, run: &Run, weights: &mut [f32]) {
        let Some(dropout) = self.options.dropout else { return };
        let mut query_seeds = [0; BLOCK];
        let seeds = &dropout.query_seeds[self.block.queries.clone()];
        query_seeds[..seeds.len()].copy_from_slice(seeds);
        let key_seeds = &dropout.key_seeds[run.keys.clone()];
        let weights = as_lanes(run.of(weights));
        lanes::drop_out(
            self.isa,
            weights,
            query_seeds,
            key_seeds,
            dropout.threshold,
            dropout.factor,
        );
    }
}

pub(super) fn rows_of<'a>(matrix: Matrix<'a>, rows: &Range<usize>) -> Matrix<'a> {
    matrix.block(rows.clone(), 0..matrix.cols)
}

/// A contiguous matrix in which `rows` are copies of those of `from`. Earlier rows hold anything.
pub(super) fn compact<'a>(
    isa: Isa,
    from: Matrix<'_>,
    rows: &Range<usize>,
    to: &'a mut [f32],
) -> Matrix<'a> {
    let target = MatrixMut::new(&mut to[rows.start * from.cols..], [rows.len(), from.cols]);
    copy_matrix(isa, rows_of(from, rows), target);
    Matrix::new(to, [rows.end, from.cols])
}

/// The transpose of at most a block of rows, padded with zeros.
pub(super) fn columns<'a>(isa: Isa, from: Matrix<'_>, to: &'a mut [f32]) -> Matrix<'a> {
    if from.rows < BLOCK {
        to.fill(0.0);
    }
    copy_matrix(isa, from.transposed(), MatrixMut::strided(to, [from.cols, from.rows], BLOCK));
    Matrix::new(to, [from.cols, BLOCK])
}

/// Undoes [`columns`].
pub(super) fn store_rows(isa: Isa, from: &[f32], to: &mut MatrixMut<'_>, rows: Range<usize>) {
    let from = Matrix::strided(from, [rows.len(), to.cols], [1, BLOCK]);
    copy_matrix(isa, from, to.rows(rows));
}
