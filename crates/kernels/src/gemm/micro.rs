//! The micro-kernel: one tile of the product, held in registers.

use pulp::Simd;

use super::arithmetic::{Arithmetic, Vector};
use super::factor::Run;
use crate::Matrix;
use crate::isa::prefetch;

/// The rows of `a` that a tile reads. Distances count bytes.
pub(super) struct Strip<const ROWS: usize> {
    pub data: *const u8,
    pub row_offsets: [isize; ROWS],
    /// The distance between the words of a run.
    pub word_stride: usize,
}

/// The other operands of one tile. Strides count words.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    pub rows: usize,
    pub cols: usize,
    /// The words of each row of the strip: how many lie from each offset, in bytes, on.
    pub runs: &'a [Run],
    /// Their count.
    pub words: usize,
    /// A row for each word of the runs, readable up to a whole number of vectors.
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
    /// Positions and lengths count bytes.
    run: *const u8,
    position: usize,
    run_length: usize,
    run_stride: usize,
    runs_left: usize,
    lines_per_step: usize,
}

/// The depth that the kernel advances between two steps of the lookahead.
pub(super) const STEP: usize = 16;
const LINE_BYTES: usize = 64;
/// The `f32` in a cache line.
const LINE: usize = LINE_BYTES / 4;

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
        let run_length = block.cols * block.element.bytes();
        let lines = block.rows * run_length.div_ceil(LINE_BYTES);
        Self {
            run: block.data,
            position: 0,
            run_length,
            run_stride: block.row_stride * block.element.bytes(),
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
            self.position += LINE_BYTES;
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
/// The pointers of `strip` and `tile` must be valid for the tile's sizes, as their fields describe.
#[inline(always)]
pub(super) unsafe fn multiply<A: Arithmetic, const ROWS: usize, const VECTORS: usize>(
    arithmetic: A,
    strip: &Strip<ROWS>,
    tile: &Tile<'_>,
    lookahead: &mut Lookahead,
) {
    arithmetic.run(
        #[inline(always)]
        // SAFETY: the caller's promise is passed on.
        move || unsafe {
            let sums = accumulate::<A, ROWS, VECTORS>(arithmetic, strip, tile, lookahead);
            store(arithmetic.simd(), tile, sums);
        },
    );
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn accumulate<A: Arithmetic, const ROWS: usize, const VECTORS: usize>(
    arithmetic: A,
    strip: &Strip<ROWS>,
    tile: &Tile<'_>,
    lookahead: &mut Lookahead,
) -> [[Vector<A>; VECTORS]; ROWS] {
    let simd = arithmetic.simd();
    let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
    let Strip { data, row_offsets, word_stride } = *strip;
    let mut b = tile.b;
    let mut fetcher = Fetcher::new(tile);
    for run in tile.runs {
        let mut a = data.wrapping_offset(run.offset);
        let mut left = run.len;
        while left > 0 {
            lookahead.step();
            fetcher.step(tile, VECTORS * A::Simd::F32_LANES);
            let words = left.min(STEP);
            for _ in 0..words {
                // SAFETY: `a` and `b` are at a word of the run.
                unsafe {
                    let vectors = b.cast::<[Vector<A>; VECTORS]>().read_unaligned();
                    for row in 0..ROWS {
                        let word = a.wrapping_offset(row_offsets[row]).cast::<f32>();
                        let word = simd.splat_f32s(word.read_unaligned());
                        for (sum, vector) in sums[row].iter_mut().zip(vectors) {
                            *sum = arithmetic.multiply_add(word, vector, *sum);
                        }
                    }
                }
                a = a.wrapping_add(word_stride);
                b = b.wrapping_add(tile.b_stride);
            }
            left -= words;
        }
    }
    sums
}

/// Asks for the tile's rows in the output, in the addend, and in what an epilogue will read.
///
/// They are spread over the tile's steps. A burst of them would take all the buffers through which
/// the first-level cache is filled, and `b` would wait for memory behind it.
struct Fetcher {
    /// The output is 0, the addend 1, and the upcoming matrices follow.
    matrix: usize,
    row: usize,
    rows_per_step: usize,
}

impl Fetcher {
    #[inline(always)]
    fn new(tile: &Tile<'_>) -> Self {
        let has_addend = !tile.addend.is_null() && tile.addend != tile.c;
        let rows = tile.rows * (1 + usize::from(has_addend) + tile.upcoming.len());
        let mut rows_per_step = 1;
        while rows_per_step * tile.words < rows * STEP && rows_per_step < rows {
            rows_per_step += 1;
        }
        Self { matrix: 0, row: 0, rows_per_step }
    }

    #[inline(always)]
    fn step(&mut self, tile: &Tile<'_>, width: usize) {
        for _ in 0..self.rows_per_step {
            let first = match self.matrix {
                0 => tile.c.cast_const().wrapping_add(self.row * tile.c_stride),
                1 => tile.addend.wrapping_add(self.row * tile.addend_stride),
                later => match tile.upcoming.get(later - 2) {
                    Some(x) => x.address(tile.corner[0] + self.row, tile.corner[1]).cast(),
                    None => {
                        self.rows_per_step = 0;
                        return;
                    }
                },
            };
            for col in (0..width).step_by(LINE) {
                prefetch(first.wrapping_add(col));
            }
            self.row += 1;
            if self.row == tile.rows {
                self.row = 0;
                let lacks_addend = tile.addend.is_null() || tile.addend == tile.c;
                self.matrix += if self.matrix == 0 && lacks_addend { 2 } else { 1 };
            }
        }
    }
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    tile: &Tile<'_>,
    sums: [[S::f32s; VECTORS]; ROWS],
) {
    let lanes = S::F32_LANES;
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
