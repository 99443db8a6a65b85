//! The micro-kernel: one tile of the product, held in registers.

use pulp::Simd;

use crate::Matrix;
use crate::isa::prefetch;

/// The operands of one tile. Strides count elements.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    pub rows: usize,
    pub cols: usize,
    pub depth: usize,
    pub a: *const f32,
    pub a_row_stride: usize,
    pub a_depth_stride: usize,
    /// `depth` rows, each readable up to a whole number of vectors.
    pub b: *const f32,
    pub b_stride: usize,
    pub alpha: f32,
    /// Null if nothing is added. It may be `c` itself.
    pub addend: *const f32,
    pub addend_stride: usize,
    pub c: *mut f32,
    pub c_stride: usize,
    /// Matrices to prefetch, and the tile's place in them.
    pub upcoming: &'a [Matrix<'a>],
    pub corner: [usize; 2],
}

/// Walks over the operand that will be packed next, fetching it from memory while the arithmetic
/// units are busy with the current one.
#[derive(Clone, Copy)]
pub(super) struct Lookahead {
    run: *const f32,
    position: usize,
    run_length: usize,
    run_stride: usize,
    runs_left: usize,
    lines_per_step: usize,
}

/// The depth that the kernel advances between two steps of the lookahead.
pub(super) const STEP: usize = 16;
const LINE: usize = 16;

impl Lookahead {
    pub(super) const IDLE: Self = Self {
        run: std::ptr::null(),
        position: 0,
        run_length: 0,
        run_stride: 0,
        runs_left: 0,
        lines_per_step: 0,
    };

    /// Covers `block` in about `steps` steps.
    pub(super) fn new(block: Matrix<'_>, steps: usize) -> Self {
        let block = if block.col_stride == 1 { block } else { block.transposed() };
        if block.col_stride != 1 {
            return Self::IDLE;
        }
        let lines = block.rows * block.cols.div_ceil(LINE);
        Self {
            run: block.data,
            position: 0,
            run_length: block.cols,
            run_stride: block.row_stride,
            runs_left: block.rows,
            lines_per_step: lines.div_ceil(steps.max(1)).min(STEP),
        }
    }

    #[inline(always)]
    fn step(&mut self) {
        for _ in 0..self.lines_per_step {
            if self.runs_left == 0 {
                self.lines_per_step = 0;
                return;
            }
            prefetch(self.run.wrapping_add(self.position));
            self.position += LINE;
            if self.position >= self.run_length {
                self.position = 0;
                self.run = self.run.wrapping_add(self.run_stride);
                self.runs_left -= 1;
            }
        }
    }
}

/// Computes `c = alpha * a * b + addend` on at most `ROWS` rows and exactly `VECTORS` vectors of
/// columns, of which the last may be partial.
///
/// # Safety
/// The pointers of `tile` must be valid for its sizes, as its fields describe.
#[inline(always)]
pub(super) unsafe fn multiply<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    tile: &Tile<'_>,
    lookahead: &mut Lookahead,
) {
    let lanes = S::F32_LANES;
    let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
    // Missing rows repeat the last one, and are not stored.
    let mut offsets = [0; ROWS];
    for (row, offset) in offsets.iter_mut().enumerate() {
        *offset = row.min(tile.rows - 1) * tile.a_row_stride;
    }
    let mut a = tile.a;
    let mut b = tile.b;
    let mut left = tile.depth;
    let mut fetched = 0;
    while left > 0 {
        lookahead.step();
        if fetched < tile.rows {
            for col in (0..VECTORS * lanes).step_by(LINE) {
                prefetch(tile.c.wrapping_add(fetched * tile.c_stride + col));
                if !tile.addend.is_null() && tile.addend != tile.c {
                    prefetch(tile.addend.wrapping_add(fetched * tile.addend_stride + col));
                }
            }
            for matrix in tile.upcoming {
                let row = matrix.at(tile.corner[0] + fetched, tile.corner[1]);
                for col in (0..VECTORS * lanes).step_by(LINE) {
                    prefetch(row.wrapping_add(col));
                }
            }
            fetched += 1;
        }
        let run = left.min(STEP);
        for _ in 0..run {
            // SAFETY: `a` and `b` are at a depth below `tile.depth`.
            unsafe {
                let vectors = b.cast::<[S::f32s; VECTORS]>().read_unaligned();
                for row in 0..ROWS {
                    let scalar = simd.splat_f32s(*a.add(offsets[row]));
                    for (sum, vector) in sums[row].iter_mut().zip(vectors) {
                        *sum = simd.mul_add_e_f32s(scalar, vector, *sum);
                    }
                }
            }
            a = a.wrapping_add(tile.a_depth_stride);
            b = b.wrapping_add(tile.b_stride);
        }
        left -= run;
    }

    if tile.rows < ROWS || tile.cols < VECTORS * lanes {
        let spilled = sums;
        // SAFETY: the caller's promise is passed on.
        return unsafe {
            store_edge(tile, bytemuck::cast_slice(spilled.as_flattened()), VECTORS * lanes)
        };
    }
    let alpha = simd.splat_f32s(tile.alpha);
    let Tile { addend, addend_stride, c, c_stride, .. } = *tile;
    for (row, sums) in sums.into_iter().enumerate() {
        for (vector, sum) in sums.into_iter().enumerate() {
            // SAFETY: the tile is whole, so the vector is inside `c` and `addend`.
            unsafe {
                let result = if addend.is_null() {
                    simd.mul_f32s(alpha, sum)
                } else {
                    let addend = addend.add(row * addend_stride + vector * lanes);
                    simd.mul_add_e_f32s(alpha, sum, addend.cast::<S::f32s>().read_unaligned())
                };
                c.add(row * c_stride + vector * lanes).cast::<S::f32s>().write_unaligned(result);
            }
        }
    }
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn store_edge(tile: &Tile<'_>, sums: &[f32], width: usize) {
    for (row, sums) in sums.chunks_exact(width).take(tile.rows).enumerate() {
        for (col, sum) in sums[..tile.cols].iter().enumerate() {
            // SAFETY: the position is inside the tile.
            unsafe {
                *tile.c.add(row * tile.c_stride + col) = if tile.addend.is_null() {
                    tile.alpha * sum
                } else {
                    tile.alpha.mul_add(*sum, *tile.addend.add(row * tile.addend_stride + col))
                };
            }
        }
    }
}
