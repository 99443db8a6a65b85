//! Copies blocks of a factor into the layouts that the micro-kernel reads.
//!
//! Here a block has a row for each row or column of the output, which is called a lane, and a column
//! for each term of the sums. So the right factor comes transposed. Elements are converted on the
//! way, and no factor is ever widened or narrowed as a whole.

use bytemuck::cast_slice_mut;

use super::factor::{Factor, Run};
use super::steps;
use crate::element::{fill, for_element};
use crate::isa::{Isa, vectorized};
use crate::{Element, Matrix, MatrixMut, copy_matrix};

/// What each 32 bits that the micro-kernel reads hold. Words are moved as `f32` in either case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Word {
    /// One term.
    F32,
    /// Two consecutive terms, the first in the low half. An odd count of terms ends with a zero.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86 multiplies pairs"))]
    Bf16Pair,
}

impl Word {
    /// The terms in a word.
    pub(super) const fn terms(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16Pair => 2,
        }
    }

    /// Whether a block holds such words already, with each row's a fixed distance apart.
    pub(super) fn is_in(self, block: Factor<'_>) -> bool {
        let terms = block.cols;
        match self {
            Self::F32 => block.element == Element::F32,
            Self::Bf16Pair => {
                block.element == Element::Bf16
                    && terms.stride == 1
                    && terms.runs().all(|run| run.len.is_multiple_of(2))
            }
        }
    }
}

/// The lanes that are transposed at a time. They fill a cache line of the result.
const BAND: usize = 16;

/// Packs blocks, and keeps its tables between them.
#[derive(Default)]
pub(super) struct Packer {
    runs: Vec<Run>,
    offsets: Vec<isize>,
    band: Vec<f32>,
}

impl Packer {
    /// Writes the words of each lane, one lane after the other.
    pub(super) fn rows(&mut self, isa: Isa, word: Word, block: Factor<'_>, to: &mut [f32]) {
        block.rows.list_offsets(&mut self.offsets);
        block.cols.list_runs(&mut self.runs);
        let words = block.cols.len.div_ceil(word.terms());
        if words == 0 {
            return;
        }
        let to = &mut to[..block.rows.len * words];
        match word {
            Word::F32 => self.convert_rows(isa, block, to, words, |term| term),
            Word::Bf16Pair => {
                let high_half = |term: f32| (term.to_bits() >> 16) as u16;
                self.convert_rows(isa, block, cast_slice_mut(to), 2 * words, high_half)
            }
        }
    }

    /// The tables must be the block's.
    fn convert_rows<T: Copy + Default>(
        &self,
        isa: Isa,
        block: Factor<'_>,
        to: &mut [T],
        row_len: usize,
        convert: impl Fn(f32) -> T,
    ) {
        let stride = block.cols.stride;
        for_element!(ELEMENT = block.element, {
            vectorized!(isa, {
                for (row, lane) in to.chunks_exact_mut(row_len).zip(&self.offsets) {
                    row[row_len - 1] = T::default();
                    for run in &self.runs {
                        let first = block.address(lane + run.offset);
                        // SAFETY: this is only asked for the elements of the run.
                        let term = |at: usize| convert(unsafe { ELEMENT.read(first, at) });
                        let to = &mut row[run.index..][..run.len];
                        if stride == 1 { fill(to, term) } else { fill(to, |at| term(at * stride)) }
                    }
                }
            })
        });
    }

    /// Writes panels of `width` lanes, one after the other. A panel has the first word of each of
    /// its lanes, then the second, and so on. Lanes that the last one lacks are zero.
    pub(super) fn panels(
        &mut self,
        isa: Isa,
        word: Word,
        block: Factor<'_>,
        width: usize,
        to: &mut [f32],
    ) {
        let panel_len = width * block.cols.len.div_ceil(word.terms());
        if !block.rows.len.is_multiple_of(width) {
            to[block.rows.len / width * panel_len..][..panel_len].fill(0.0);
        }
        if block.rows.stride <= block.cols.stride {
            self.panels_along_lanes(isa, word, block, width, to);
        } else {
            self.panels_by_transposing(isa, word, block, width, to);
        }
    }

    /// For a block whose lanes are closer together than its terms.
    fn panels_along_lanes(
        &mut self,
        isa: Isa,
        word: Word,
        block: Factor<'_>,
        width: usize,
        to: &mut [f32],
    ) {
        let words = block.cols.len.div_ceil(word.terms());
        let stride = block.rows.stride;
        block.cols.list_offsets(&mut self.offsets);
        // The runs of lanes, cut where a panel ends. Their indices become places in `to`.
        self.runs.clear();
        for Run { mut index, mut len, mut offset } in block.rows.runs() {
            while len > 0 {
                let within = index % width;
                let piece = len.min(width - within);
                self.runs.push(Run {
                    index: (index - within) * words + within,
                    len: piece,
                    offset,
                });
                index += piece;
                len -= piece;
                offset += (piece * stride) as isize;
            }
        }
        if stride != 1 {
            return self.fill_panels(to, word, block, width, block.element, stride);
        }
        for_element!(ELEMENT = block.element, {
            let packer = &*self;
            vectorized!(isa, {
                match word {
                    Word::F32 => packer.fill_panels(to, Word::F32, block, width, ELEMENT, 1),
                    Word::Bf16Pair => {
                        packer.fill_panels(to, Word::Bf16Pair, block, width, ELEMENT, 1)
                    }
                }
            })
        });
    }

    /// The tables must be the block's, and `stride` that of its lanes. It is inlined so that the
    /// arguments can be constants.
    #[inline(always)]
    fn fill_panels(
        &self,
        to: &mut [f32],
        word: Word,
        block: Factor<'_>,
        width: usize,
        element: Element,
        stride: usize,
    ) {
        /// The lanes of a strip of the left factor. A loop of unknown length would dwarf their copy.
        const STRIP: usize = 8;
        // A few terms at a time, across all panels, so that both sides move through memory in runs.
        for (index, terms) in self.offsets.chunks(8 * word.terms()).enumerate() {
            for run in &self.runs {
                let mut place = run.index + 8 * index * width;
                let address = |term: &isize| {
                    block.data.wrapping_offset((run.offset + term) * element.bytes() as isize)
                };
                for terms in terms.chunks(word.terms()) {
                    let first = address(&terms[0]);
                    let second = terms.get(1).map(address);
                    // SAFETY: each term has an element for each lane of the run.
                    unsafe {
                        if run.len == STRIP {
                            fill_words(
                                &mut to[place..][..STRIP],
                                word,
                                element,
                                first,
                                second,
                                stride,
                            );
                        } else {
                            fill_words(
                                &mut to[place..][..run.len],
                                word,
                                element,
                                first,
                                second,
                                stride,
                            );
                        }
                    }
                    place += width;
                }
            }
        }
    }

    /// For a block whose terms are closer together than its lanes.
    fn panels_by_transposing(
        &mut self,
        isa: Isa,
        word: Word,
        block: Factor<'_>,
        width: usize,
        to: &mut [f32],
    ) {
        let words = block.cols.len.div_ceil(word.terms());
        let mut band = std::mem::take(&mut self.band);
        band.resize(band.len().max(BAND * words), 0.0);
        for panel in steps(block.rows.len, width) {
            for lanes in steps(panel.len(), BAND) {
                let first = panel.start + lanes.start;
                let part = block.block(first..first + lanes.len(), 0..block.cols.len);
                let rows = words_of(word, part).unwrap_or_else(|| {
                    self.rows(isa, word, part, &mut band);
                    Matrix::new(&band, [lanes.len(), words])
                });
                let to = &mut to[panel.start * words..][..width * words];
                let to = to.get_mut(lanes.start..).unwrap_or_default();
                let to = MatrixMut::strided(to, [words, lanes.len()], width);
                copy_matrix(isa, rows.transposed(), to);
            }
        }
        self.band = band;
    }
}

/// Makes a word for each lane from one term, or from two.
///
/// # Safety
/// Each term must have `to.len()` elements, `stride` apart.
#[inline(always)]
unsafe fn fill_words(
    to: &mut [f32],
    word: Word,
    element: Element,
    first: *const u8,
    second: Option<*const u8>,
    stride: usize,
) {
    // SAFETY: the caller's promise.
    let bits = |term, lane: usize| unsafe { element.read(term, lane * stride) }.to_bits();
    match (word, second) {
        (Word::F32, _) => fill(to, |lane| f32::from_bits(bits(first, lane))),
        (Word::Bf16Pair, None) => fill(to, |lane| f32::from_bits(bits(first, lane) >> 16)),
        (Word::Bf16Pair, Some(second)) => {
            fill(to, |lane| f32::from_bits(bits(first, lane) >> 16 | bits(second, lane)))
        }
    }
}

/// A block as a matrix of words, if it is one as it lies.
fn words_of(word: Word, block: Factor<'_>) -> Option<Matrix<'_>> {
    let matrix = block.as_matrix().filter(|_| word.is_in(block))?;
    if word == Word::F32 {
        return Some(matrix);
    }
    let first = matrix.data.cast::<f32>();
    if !first.is_aligned() || !matrix.row_stride.is_multiple_of(2) {
        return None;
    }
    let shape = [matrix.rows, matrix.cols / 2];
    // SAFETY: each word is two of the block's elements, and is aligned.
    Some(unsafe { Matrix::from_raw(first, shape, [matrix.row_stride / 2, 1]) })
}
