//! A product in blocks that suit the caches.
//!
//! A block of `b` is packed into panels that stay in the second-level cache while every row of
//! `a` streams past them, a strip at a time. `a` is read where it lies, unless it needs converting
//! or its layout would waste cache lines.

use std::cell::Cell;
use std::ops::Range;

use pulp::Simd;

use super::arithmetic::Arithmetic;
use super::factor::{Factor, Run};
use super::micro::{self, Lookahead, Strip, Tile};
use super::pack::{Packer, Word};
use super::{Epilogue, Gemm, steps};
use crate::scratch::{Scratch, with_scratch};
use crate::{Element, Isa, MatrixMut};

/// The most vectors across a tile.
const VECTORS: usize = 3;
/// The most words of depth that one pass over the output accumulates.
const MAX_DEPTH: usize = 768;
/// The most rows that share one packed block of `b`.
const MAX_ROWS: usize = 1024;
/// Words of a packed block of `b` for each lane: wider processors have larger caches.
const BLOCK_PER_LANE: usize = 4608;
/// Rows at most this far apart are as good as packed.
const COMPACT: usize = 128;
/// The micro-kernel would spend longer on starting a shorter run of terms than on the run.
const SHORTEST_RUN: usize = 6;
/// An epilogue is given whole multiples of the rows that fit in this many elements.
const EPILOGUE_BLOCK: usize = 1024;

thread_local! {
    static PACKED: Scratch = const { Scratch::new(Vec::new()) };
    static TABLES: Cell<Option<Box<Tables>>> = const { Cell::new(None) };
}

/// What a thread keeps between products, so that a small one allocates nothing.
#[derive(Default)]
struct Tables {
    packer: Packer,
    /// Where the rows and the terms of a block of `a` lie, if it is read in place.
    row_offsets: Vec<isize>,
    term_runs: Vec<Run>,
}

/// How the micro-kernel gets at `a`.
#[derive(Clone, Copy, PartialEq)]
enum Reading {
    InPlace,
    /// Each strip is packed row by row, just before its first use.
    PackedRows,
    /// Each block is packed into strips that are stored column by column.
    PackedColumns,
}

/// The part of the output, and of its sums, that is computed from one block of `b`.
struct Block {
    rows: Range<usize>,
    terms: Range<usize>,
    cols: Range<usize>,
}

/// How a product is cut.
#[derive(Clone, Copy)]
struct Blocking {
    rows: usize,
    words: usize,
    cols: usize,
    /// The columns of a tile.
    width: usize,
    a: Reading,
    packs_b: bool,
}

impl Blocking {
    fn new(a: Factor<'_>, b: Factor<'_>, word: Word, strip_rows: usize, lanes: usize) -> Self {
        let cols = b.cols.len;
        // Four vectors make two tiles of two: a tile of one loads more than it multiplies.
        let width = even_step(cols, VECTORS * lanes, lanes);
        let words = even_step(a.cols.len.div_ceil(word.terms()), MAX_DEPTH, 16);
        let most_cols = (BLOCK_PER_LANE * lanes / words / width).max(1) * width;

        let wastes_lines = a.cols.stride > COMPACT && cols > width;
        let has_short_runs = a.cols.inner_size < SHORTEST_RUN.min(a.cols.len);
        let reading = if !wastes_lines && !has_short_runs && word.is_in(a) {
            Reading::InPlace
        } else if a.cols.stride <= a.rows.stride {
            Reading::PackedRows
        } else {
            Reading::PackedColumns
        };
        let b_is_packed = word == Word::F32
            && cols.is_multiple_of(lanes)
            && b.as_matrix().is_some_and(|b| {
                b.element == Element::F32 && b.col_stride == 1 && b.row_stride <= COMPACT
            });
        Self {
            rows: even_step(a.rows.len, MAX_ROWS, strip_rows),
            words,
            cols: even_step(cols, most_cols, width),
            width,
            a: reading,
            packs_b: !b_is_packed,
        }
    }

    /// The blocks in the order in which they are computed.
    fn blocks(self, gemm: &Gemm<'_>, word: Word) -> impl Iterator<Item = Block> + use<> {
        let [all_rows, all_terms, all_cols] = [gemm.a.rows.len, gemm.a.cols.len, gemm.b.cols.len];
        steps(all_rows, self.rows).flat_map(move |rows| {
            steps(all_terms, self.words * word.terms()).flat_map(move |terms| {
                let rows = rows.clone();
                let block = move |cols| Block { rows: rows.clone(), terms: terms.clone(), cols };
                steps(all_cols, self.cols).map(block)
            })
        })
    }
}

/// The multiple of `unit` that cuts `total` into the fewest, most equal steps of about `limit`.
fn even_step(total: usize, limit: usize, unit: usize) -> usize {
    total.div_ceil(total.div_ceil(limit).max(1)).max(1).next_multiple_of(unit)
}

/// Computes a product in tiles of `ROWS` rows. `c` has the product's shape, and is not empty.
pub(super) fn multiply<A: Arithmetic, const ROWS: usize>(
    arithmetic: A,
    isa: Isa,
    gemm: &Gemm<'_>,
    c: &MatrixMut<'_>,
    epilogue: Epilogue<'_>,
) {
    let blocking = Blocking::new(gemm.a, gemm.b, A::WORD, ROWS, A::Simd::F32_LANES);
    // With one block of columns, no strip is read twice, and each can take the place of the last.
    let keeps_strips = blocking.a == Reading::PackedColumns || blocking.cols < c.cols;
    let packed_rows = match blocking.a {
        Reading::InPlace => 0,
        _ if keeps_strips => blocking.rows,
        _ => ROWS,
    };
    let packed_cols = if blocking.packs_b { blocking.cols } else { 0 };
    let lengths = [packed_rows * blocking.words, packed_cols * blocking.words];
    let mut tables = TABLES.take().unwrap_or_default();
    with_scratch(&PACKED, lengths, |[packed_a, packed_b]| {
        let tables = &mut *tables;
        let mut product = Product::<A, ROWS> {
            arithmetic,
            isa,
            gemm,
            c,
            blocking,
            keeps_strips,
            tables,
            packed_a,
            packed_b,
        };
        let mut blocks = blocking.blocks(gemm, A::WORD).peekable();
        while let Some(block) = blocks.next() {
            product.prepare(&block);
            product.compute(&block, blocks.peek(), epilogue);
        }
    });
    TABLES.set(Some(tables));
}

/// A product under way.
struct Product<'a, A, const ROWS: usize> {
    arithmetic: A,
    isa: Isa,
    gemm: &'a Gemm<'a>,
    c: &'a MatrixMut<'a>,
    blocking: Blocking,
    keeps_strips: bool,
    tables: &'a mut Tables,
    packed_a: &'a mut [f32],
    packed_b: &'a mut [f32],
}

impl<A: Arithmetic, const ROWS: usize> Product<'_, A, ROWS> {
    /// Packs or locates what all strips of a block share.
    fn prepare(&mut self, block: &Block) {
        let Tables { packer, row_offsets, term_runs } = &mut *self.tables;
        if self.blocking.packs_b {
            let b = self.gemm.b.block(block.terms.clone(), block.cols.clone());
            packer.panels(self.isa, A::WORD, b.transposed(), self.blocking.width, self.packed_b);
        }
        if block.cols.start > 0 {
            return;
        }
        let a = self.gemm.a.block(block.rows.clone(), block.terms.clone());
        if self.blocking.a == Reading::InPlace {
            a.rows.list_offsets(row_offsets);
            a.cols.list_runs(term_runs);
            // The micro-kernel counts words and bytes.
            for run in term_runs {
                run.len /= A::WORD.terms();
                run.offset *= a.element.bytes() as isize;
            }
            return;
        }
        if self.blocking.a == Reading::PackedColumns {
            packer.panels(self.isa, A::WORD, a, ROWS, self.packed_a);
        }
        term_runs.clear();
        term_runs.push(Run { index: 0, len: words::<A>(block), offset: 0 });
    }

    /// Computes a block, and meanwhile fetches the `next` one's part of `b`.
    fn compute(&mut self, block: &Block, next: Option<&Block>, epilogue: Epilogue<'_>) {
        let Block { rows, terms, cols } = block;
        let tiles = rows.len().div_ceil(ROWS) * cols.len().div_ceil(self.blocking.width);
        let next = next.filter(|_| self.blocking.packs_b);
        let next = next.map(|next| self.gemm.b.block(next.terms.clone(), next.cols.clone()));
        let mut lookahead = match next.and_then(Factor::as_matrix) {
            Some(b) => Lookahead::new(b, tiles * words::<A>(block).div_ceil(micro::STEP)),
            None => Lookahead::IDLE,
        };
        let mut finished = rows.start;
        for strip_rows in steps(rows.len(), ROWS) {
            let strip = self.strip(block, strip_rows.clone());
            let first = rows.start + strip_rows.start;
            let mut end = rows.start + strip_rows.end;
            self.compute_strip(block, first..end, &strip, &mut lookahead);
            if end < rows.end {
                end -= (end - finished) % (EPILOGUE_BLOCK / cols.len()).max(1);
            }
            if end > finished && terms.end == self.gemm.a.cols.len {
                epilogue(finished..end, cols.clone());
                finished = end;
            }
        }
    }

    /// Locates some rows of a block of `a`, and packs them if it is time for that.
    fn strip(&mut self, block: &Block, rows: Range<usize>) -> Strip<ROWS> {
        const WORD_BYTES: usize = 4;
        let a = self.gemm.a;
        let words = words::<A>(block);
        let place = if self.keeps_strips { rows.start * words } else { 0 };
        // Missing rows repeat the last one, and are not stored.
        let offsets = |offset: &dyn Fn(usize) -> isize| {
            std::array::from_fn(|row| offset(row.min(rows.len() - 1)))
        };
        match self.blocking.a {
            Reading::InPlace => {
                let table = &self.tables.row_offsets[rows.clone()];
                let bytes = a.element.bytes();
                Strip {
                    data: a.data,
                    row_offsets: offsets(&|row| table[row] * bytes as isize),
                    word_stride: a.cols.stride * bytes * A::WORD.terms(),
                }
            }
            Reading::PackedRows => {
                let packed = &mut self.packed_a[place..];
                if block.cols.start == 0 {
                    let first = block.rows.start + rows.start;
                    let part = a.block(first..first + rows.len(), block.terms.clone());
                    self.tables.packer.rows(self.isa, A::WORD, part, packed);
                }
                Strip {
                    data: packed.as_ptr().cast(),
                    row_offsets: offsets(&|row| (row * words * WORD_BYTES) as isize),
                    word_stride: WORD_BYTES,
                }
            }
            Reading::PackedColumns => Strip {
                data: self.packed_a[place..].as_ptr().cast(),
                row_offsets: offsets(&|row| (row * WORD_BYTES) as isize),
                word_stride: ROWS * WORD_BYTES,
            },
        }
    }

    /// Multiplies a strip, which gives these `rows` of the output, by each panel of the block.
    fn compute_strip(
        &self,
        block: &Block,
        rows: Range<usize>,
        strip: &Strip<ROWS>,
        lookahead: &mut Lookahead,
    ) {
        let Self { arithmetic, gemm, c, blocking, .. } = *self;
        let addend = if block.terms.start == 0 { gemm.addend } else { super::Addend::Output };
        let addend = addend.matrix(c);
        let unpacked_b = if blocking.packs_b { None } else { gemm.b.as_matrix() };
        for panel in steps(block.cols.len(), blocking.width) {
            let col = block.cols.start + panel.start;
            let b = match unpacked_b {
                Some(b) => b.address(block.terms.start, col).cast(),
                None => self.packed_b[panel.start * words::<A>(block)..].as_ptr(),
            };
            let tile = Tile {
                rows: rows.len(),
                cols: panel.len(),
                runs: &self.tables.term_runs,
                words: words::<A>(block),
                b,
                b_stride: unpacked_b.map_or(blocking.width, |b| b.row_stride),
                alpha: gemm.alpha,
                addend: addend.map_or(std::ptr::null(), |x| x.address(rows.start, col).cast()),
                addend_stride: addend.map_or(0, |addend| addend.row_stride),
                c: c.at(rows.start, col),
                c_stride: c.row_stride,
                upcoming: if block.terms.end == gemm.a.cols.len { gemm.upcoming } else { &[] },
                corner: [rows.start, col],
            };
            // SAFETY: the tile is inside `a`, `c` and the addend, whose shapes were checked. Its
            // rows of `b` are whole vectors, or packed and padded to them.
            unsafe {
                match panel.len().div_ceil(A::Simd::F32_LANES) {
                    1 => micro::multiply::<A, ROWS, 1>(arithmetic, strip, &tile, lookahead),
                    2 => micro::multiply::<A, ROWS, 2>(arithmetic, strip, &tile, lookahead),
                    _ => micro::multiply::<A, ROWS, VECTORS>(arithmetic, strip, &tile, lookahead),
                }
            }
        }
    }
}

/// The words that a block's terms fill.
fn words<A: Arithmetic>(block: &Block) -> usize {
    block.terms.len().div_ceil(A::WORD.terms())
}
