//! Matrix products.
//!
//! A block of `b` is packed into panels that stay in the second-level cache while every row of
//! `a` streams past them. `a` is read where it lies unless its layout would waste cache lines.

mod micro;

use std::ops::Range;

use pulp::Simd;

use self::micro::{Lookahead, Tile};
use crate::isa::{Isa, Level};
use crate::scratch::{Scratch, with_scratch};
use crate::{Matrix, MatrixMut, copy_matrix};

/// The product `alpha * a * b + addend`.
#[derive(Clone, Copy, Debug)]
pub struct Gemm<'a> {
    a: Matrix<'a>,
    b: Matrix<'a>,
    alpha: f32,
    addend: Addend<'a>,
    upcoming: &'a [Matrix<'a>],
}

/// What is added to a product.
#[derive(Clone, Copy, Debug)]
pub enum Addend<'a> {
    /// Nothing: the output is overwritten.
    Zero,
    /// What the output already holds.
    Output,
    /// A matrix with contiguous rows. With a row stride of zero it is a bias.
    Matrix(Matrix<'a>),
}

/// Called with the rows and columns of each finished block of the output, while it is in cache.
pub type Epilogue<'a> = &'a mut dyn FnMut(Range<usize>, Range<usize>);

impl<'a> Gemm<'a> {
    /// The plain product. Panics if the inner sizes differ.
    pub fn new(a: Matrix<'a>, b: Matrix<'a>) -> Self {
        assert_eq!(a.cols, b.rows, "the inner sizes differ");
        Self { a, b, alpha: 1.0, addend: Addend::Zero, upcoming: &[] }
    }

    /// Multiplies the product by `alpha`.
    #[must_use]
    pub fn scaled(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// Adds `addend` to the product. Panics if a matrix has the wrong shape or strided rows.
    #[must_use]
    pub fn plus(self, addend: Addend<'a>) -> Self {
        if let Addend::Matrix(matrix) = addend {
            assert_eq!([matrix.rows, matrix.cols], [self.a.rows, self.b.cols]);
            assert!(matrix.col_stride == 1 || matrix.cols <= 1, "the addend's rows are strided");
        }
        Self { addend, ..self }
    }

    /// Names matrices, shaped like the output, that an epilogue is going to read. Each tile of
    /// them is fetched from memory while that tile of the product is computed.
    #[must_use]
    pub fn prefetching(self, upcoming: &'a [Matrix<'a>]) -> Self {
        Self { upcoming, ..self }
    }

    /// The product that gives one rectangle of the output. Threads share work by rectangles.
    #[must_use]
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let addend = match self.addend {
            Addend::Matrix(matrix) => Addend::Matrix(matrix.block(rows.clone(), cols.clone())),
            other => other,
        };
        let depth = self.a.cols;
        Self { a: self.a.block(rows, 0..depth), b: self.b.block(0..depth, cols), addend, ..self }
    }

    /// Writes the result to `c`. Panics if it has the wrong shape.
    pub fn run(self, isa: Isa, c: MatrixMut<'_>) {
        self.run_with(isa, c, &mut |_, _| {});
    }

    /// Like [`Gemm::run`], and calls `epilogue` on blocks that cover the output exactly once.
    pub fn run_with(self, isa: Isa, c: MatrixMut<'_>, epilogue: Epilogue<'_>) {
        assert_eq!([c.rows, c.cols], [self.a.rows, self.b.cols], "the output has the wrong shape");
        if c.rows == 0 || c.cols == 0 {
            return;
        }
        match isa.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(simd) => blocked::<_, 8>(simd, isa, self, &c, epilogue),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(simd) => blocked::<_, 4>(simd, isa, self, &c, epilogue),
            #[cfg(target_arch = "aarch64")]
            Level::Neon(simd) => blocked::<_, 8>(simd, isa, self, &c, epilogue),
            Level::Portable => blocked::<_, 4>(pulp::Scalar128b, isa, self, &c, epilogue),
        }
    }
}

/// The vectors across a tile.
const VECTORS: usize = 3;
/// The most depth that one pass over the output accumulates.
const MAX_DEPTH: usize = 768;
/// The most rows that share one packed block of `b`.
const MAX_ROWS: usize = 1024;
/// Elements of a packed block of `b` for each lane: wider processors have larger caches.
const BLOCK_PER_LANE: usize = 4608;
/// Rows at most this far apart are as good as packed.
const COMPACT: usize = 128;
/// An epilogue is given whole multiples of the rows that fit in this many elements.
const EPILOGUE_BLOCK: usize = 1024;

thread_local!(static PACKED: Scratch = const { Scratch::new(Vec::new()) });

fn blocked<S: Simd, const ROWS: usize>(
    simd: S,
    isa: Isa,
    gemm: Gemm<'_>,
    c: &MatrixMut<'_>,
    epilogue: Epilogue<'_>,
) {
    let Gemm { a, b, alpha, addend, upcoming } = gemm;
    let lanes = S::F32_LANES;
    let width = VECTORS * S::F32_LANES;
    let block_rows = even_step(c.rows, MAX_ROWS, ROWS);
    let block_depth = even_step(a.cols, MAX_DEPTH, 16);
    let block_cols = (BLOCK_PER_LANE * lanes / block_depth / width).max(1) * width;
    let block_cols = even_step(c.cols, block_cols, width);
    let pack_a = a.col_stride > COMPACT && c.cols > width;
    let pack_b = b.col_stride != 1 || b.row_stride > COMPACT || !c.cols.is_multiple_of(lanes);
    let lengths = [
        if pack_a { block_rows * block_depth } else { 0 },
        if pack_b { block_depth * block_cols } else { 0 },
    ];
    let (first_addend, first_stride) = match addend {
        Addend::Zero => (std::ptr::null(), 0),
        Addend::Output => (c.data.cast_const(), c.row_stride),
        Addend::Matrix(matrix) => (matrix.data, matrix.row_stride),
    };

    with_scratch(&PACKED, lengths, |[packed_a, packed_b]| {
        let blocks = steps(c.rows, block_rows).flat_map(|rows| {
            steps(a.cols, block_depth).flat_map(move |depth| {
                let rows = rows.clone();
                steps(c.cols, block_cols).map(move |cols| (rows.clone(), depth.clone(), cols))
            })
        });
        let mut blocks = blocks.peekable();
        while let Some((rows, depth, cols)) = blocks.next() {
            let a_block = a.block(rows.clone(), depth.clone());
            let b_block = b.block(depth.clone(), cols.clone());
            if pack_a && cols.start == 0 {
                pack_rows::<ROWS>(isa, a_block, packed_a);
            }
            if pack_b {
                pack_columns(isa, b_block, width, packed_b);
            }
            let tiles = rows.len().div_ceil(ROWS) * cols.len().div_ceil(width);
            let mut lookahead = match blocks.peek() {
                Some((_, next_depth, next_cols)) if pack_b => {
                    let next = b.block(next_depth.clone(), next_cols.clone());
                    Lookahead::new(next, tiles * depth.len().div_ceil(micro::STEP))
                }
                _ => Lookahead::IDLE,
            };
            let (addend, addend_stride) = match depth.start {
                0 => (first_addend, first_stride),
                _ => (c.data.cast_const(), c.row_stride),
            };
            let mut finished = rows.start;
            for strip in steps(rows.len(), ROWS) {
                let row = rows.start + strip.start;
                let (a, a_row_stride, a_depth_stride) = match pack_a {
                    true => (packed_a[strip.start * depth.len()..].as_ptr(), 1, ROWS),
                    false => (a_block.at(strip.start, 0), a.row_stride, a.col_stride),
                };
                for panel in steps(cols.len(), width) {
                    let col = cols.start + panel.start;
                    let (b, b_stride) = match pack_b {
                        true => (packed_b[panel.start * depth.len()..].as_ptr(), width),
                        false => (b_block.at(0, panel.start), b.row_stride),
                    };
                    let tile = Tile {
                        rows: strip.len(),
                        cols: panel.len(),
                        depth: depth.len(),
                        a,
                        a_row_stride,
                        a_depth_stride,
                        b,
                        b_stride,
                        alpha,
                        addend: match addend.is_null() {
                            true => addend,
                            false => addend.wrapping_add(row * addend_stride + col),
                        },
                        addend_stride,
                        c: c.at(row, col),
                        c_stride: c.row_stride,
                        upcoming: if depth.end == gemm.a.cols { upcoming } else { &[] },
                        corner: [row, col],
                    };
                    // SAFETY: the tile is inside `a`, `c` and the addend, whose shapes were
                    // checked. Its rows of `b` are whole vectors, or packed and padded to them.
                    unsafe {
                        match panel.len().div_ceil(lanes) {
                            1 => run_tile::<S, ROWS, 1>(simd, &tile, &mut lookahead),
                            2 => run_tile::<S, ROWS, 2>(simd, &tile, &mut lookahead),
                            _ => run_tile::<S, ROWS, VECTORS>(simd, &tile, &mut lookahead),
                        }
                    }
                }
                let mut end = row + strip.len();
                if end < rows.end {
                    end -= (end - finished) % (EPILOGUE_BLOCK / cols.len()).max(1);
                }
                if end > finished && depth.end == gemm.a.cols {
                    epilogue(finished..end, cols.clone());
                    finished = end;
                }
            }
        }
    });
}

/// # Safety
/// As for [`micro::multiply`].
#[inline(always)]
unsafe fn run_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    tile: &Tile<'_>,
    lookahead: &mut Lookahead,
) {
    simd.vectorize(
        #[inline(always)]
        // SAFETY: the caller's promise is passed on.
        move || unsafe { micro::multiply::<S, ROWS, VECTORS>(simd, tile, lookahead) },
    );
}

/// Packs `a` into strips of `ROWS` rows, each stored column by column.
fn pack_rows<const ROWS: usize>(isa: Isa, a: Matrix<'_>, packed: &mut [f32]) {
    let whole = if a.row_stride == 1 { a.rows / ROWS * ROWS } else { 0 };
    if whole > 0 {
        let columns = a.transposed();
        let packed = &mut *packed;
        crate::isa::vectorized!(isa, {
            // A few columns at a time, so that both sides move through memory in runs.
            for depth in steps(a.cols, 8) {
                for row in (0..whole).step_by(ROWS) {
                    let strip = &mut packed[row * a.cols + depth.start * ROWS..];
                    for (to, col) in strip.as_chunks_mut::<ROWS>().0.iter_mut().zip(depth.clone()) {
                        // SAFETY: these `ROWS` adjacent elements are inside `a`.
                        *to = unsafe { columns.at(col, row).cast::<[f32; ROWS]>().read() };
                    }
                }
            }
        });
    }
    for row in (whole..a.rows).step_by(ROWS) {
        let strip = a.block(row..a.rows.min(row + ROWS), 0..a.cols).transposed();
        let to = MatrixMut::strided(&mut packed[row * a.cols..], [strip.rows, strip.cols], ROWS);
        copy_matrix(isa, strip, to);
    }
}

/// Packs `b` into row-major panels of `width` columns, the last padded with zeros.
fn pack_columns(isa: Isa, b: Matrix<'_>, width: usize, packed: &mut [f32]) {
    let whole = b.cols / width * width;
    if whole < b.cols {
        packed[whole * b.rows..][..width * b.rows].fill(0.0);
    }
    // Contiguous rows are read a few at a time, across all panels.
    for rows in steps(b.rows, if b.col_stride == 1 { 16 } else { b.rows.max(1) }) {
        for cols in steps(b.cols, width) {
            let to = &mut packed[cols.start * b.rows + rows.start * width..];
            let to = MatrixMut::strided(to, [rows.len(), cols.len()], width);
            copy_matrix(isa, b.block(rows.clone(), cols), to);
        }
    }
}

/// The multiple of `unit` that cuts `total` into the fewest, most equal steps of about `limit`.
fn even_step(total: usize, limit: usize, unit: usize) -> usize {
    total.div_ceil(total.div_ceil(limit).max(1)).max(1).next_multiple_of(unit)
}

/// `0..total` in steps; one empty step if `total` is zero.
#[inline(always)]
fn steps(total: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..total.max(1)).step_by(step).map(move |start| start..total.min(start + step))
}

/// Runs `rounds` of independent multiply-adds on registers alone, and returns the FLOPs done.
/// Timing it gives a core's peak.
pub fn peak_flops(isa: Isa, rounds: usize) -> usize {
    fn spin<S: Simd>(simd: S, rounds: usize) -> usize {
        simd.vectorize(
            #[inline(always)]
            move || {
                let factor = std::hint::black_box(simd.splat_f32s(0.5));
                let mut sums = std::hint::black_box([factor; 12]).map(|sum| sum);
                for _ in 0..rounds {
                    for sum in &mut sums {
                        *sum = simd.mul_add_e_f32s(factor, factor, *sum);
                    }
                }
                std::hint::black_box(sums).len() * rounds * 2 * S::F32_LANES
            },
        )
    }
    match isa.0 {
        #[cfg(target_arch = "x86_64")]
        Level::Avx512(simd) => spin(simd, rounds),
        #[cfg(target_arch = "x86_64")]
        Level::Avx2(simd) => spin(simd, rounds),
        #[cfg(target_arch = "aarch64")]
        Level::Neon(simd) => spin(simd, rounds),
        Level::Portable => spin(pulp::Scalar128b, rounds),
    }
}
