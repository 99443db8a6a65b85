//! Moves one tile between a view and a loop's working memory.

use bytemuck::cast_slice_mut;
use meshloom_ir::DType;
use meshloom_kernels::{self as kernels, Isa, Matrix, MatrixMut, Words};

use super::Address;
use super::narrow::{is_narrow, narrow, widen};
use super::strided::copy_row;
use crate::view::View;

/// A value of a loop on the current tile: a word for every element, or one for all.
#[derive(Clone, Copy)]
pub(super) enum Tile {
    At(*const u32),
    All(u32),
}

impl Tile {
    pub(super) fn words<'a>(self, len: usize) -> Words<'a> {
        match self {
            // SAFETY: it points to a register or an operand with a word for each element.
            Self::At(start) => Words::Each(unsafe { std::slice::from_raw_parts(start, len) }),
            Self::All(word) => Words::All(word),
        }
    }
}

/// A tile's place: an index of the outer dimensions, and a rectangle of the last two.
#[derive(Clone, Copy)]
pub(super) struct Area {
    pub plane: usize,
    pub corner: [usize; 2],
    pub shape: [usize; 2],
}

impl Area {
    pub(super) fn len(self) -> usize {
        self.shape[0] * self.shape[1]
    }

    /// This part of a view whose elements have `width` bytes and start at `first`.
    pub(super) fn of(self, view: &View, first: Address, width: usize) -> Patch {
        let outer = view.rank() - 2;
        let strides = [view.strides[outer], view.strides[outer + 1]];
        let within = self.corner[0] as isize * strides[0] + self.corner[1] as isize * strides[1];
        Patch {
            start: first.step(view.locate(outer, self.plane) + within, width),
            width,
            shape: self.shape,
            strides,
        }
    }
}

/// A view on the current tile.
#[derive(Clone, Copy)]
pub(super) struct Patch {
    start: Address,
    width: usize,
    shape: [usize; 2],
    strides: [isize; 2],
}

impl Patch {
    pub(super) fn is_uniform(self) -> bool {
        (0..2).all(|dim| self.shape[dim] == 1 || self.strides[dim] == 0)
    }

    fn is_dense(self) -> bool {
        let [rows, cols] = self.shape;
        (cols == 1 || self.strides[1] == 1) && (rows == 1 || self.strides[0] == cols as isize)
    }

    /// Whether `tile` is this very memory, as it is after a load that did not need to copy.
    pub(super) fn holds(self, tile: Tile) -> bool {
        matches!(tile, Tile::At(start) if start == self.start.cast())
    }

    /// A dense patch of the same shape.
    fn packed_at(self, start: *const u32) -> Self {
        Self {
            start: Address(start.cast_mut().cast()),
            strides: [self.shape[1] as isize, 1],
            ..self
        }
    }

    pub(super) fn row(self, row: usize) -> Address {
        self.start.step(row as isize * self.strides[0], self.width)
    }

    fn copy_to(self, isa: Isa, to: Self) {
        let [rows, cols] = self.shape;
        // SAFETY: each patch is inside its view or its register, and they do not overlap.
        unsafe {
            if self.width == 4
                && to.strides[1] == 1
                && self.strides[1] > 0
                // Without a contiguous dimension, the plain loop below is faster.
                && self.strides.contains(&1)
                && self.strides[0].min(to.strides[0]) >= 0
            {
                let from = Matrix::from_raw(
                    self.start.cast(),
                    self.shape,
                    self.strides.map(isize::unsigned_abs),
                );
                return kernels::copy_matrix(
                    isa,
                    from,
                    MatrixMut::from_raw(to.start.cast(), self.shape, to.strides[0] as usize),
                );
            }
            for row in 0..rows {
                copy_row(
                    self.width,
                    (self.row(row), self.strides[1]),
                    (to.row(row), to.strides[1]),
                    cols,
                );
            }
        }
    }

    /// Starts to fetch what follows a dense patch.
    pub(super) fn prefetch_next(self) {
        if self.is_dense() {
            let bytes = self.shape[0] * self.shape[1] * self.width;
            for at in (bytes..2 * bytes).step_by(64) {
                kernels::prefetch(self.start.0.wrapping_add(at));
            }
        }
    }

    /// The elements of a counter, whose addresses are their values.
    pub(super) fn count(self, out: &mut [u32]) -> Tile {
        for (row, out) in out.chunks_mut(self.shape[1]).enumerate() {
            let first = (self.row(row).0.addr() / self.width) as u32;
            let stride = self.strides[1] as u32;
            for (col, out) in (0u32..).zip(out) {
                *out = first.wrapping_add(col.wrapping_mul(stride));
            }
        }
        Tile::At(out.as_ptr())
    }

    pub(super) fn load(
        mut self,
        isa: Isa,
        dtype: DType,
        out: &mut [u32],
        staging: &mut [u32],
    ) -> Tile {
        let uniform = self.is_uniform();
        let len = if uniform { 1 } else { out.len() };
        if !uniform && !self.is_dense() {
            let packed = self.packed_at(if is_narrow(dtype) {
                staging.as_mut_ptr()
            } else {
                out.as_mut_ptr()
            });
            self.copy_to(isa, packed);
            self = packed;
        }
        let mut words = self.start.cast::<u32>().cast_const();
        if is_narrow(dtype) {
            // SAFETY: the patch is dense by now, with at least `len` elements.
            let bytes = unsafe { std::slice::from_raw_parts(self.start.0, len * self.width) };
            widen(isa, dtype, bytes, &mut out[..len]);
            words = out.as_ptr();
        }
        // SAFETY: a tile is never empty.
        if uniform { Tile::All(unsafe { *words }) } else { Tile::At(words) }
    }

    pub(super) fn store(self, isa: Isa, dtype: DType, words: &[u32], staging: &mut [u32]) {
        let mut from = self.packed_at(words.as_ptr());
        if is_narrow(dtype) {
            narrow(isa, dtype, words, &mut cast_slice_mut(staging)[..words.len() * self.width]);
            from = self.packed_at(staging.as_ptr());
        }
        if self.is_dense() {
            // SAFETY: both are dense runs of this length. They could only overlap by being the
            // same run, which the caller does not store.
            unsafe {
                self.start.0.copy_from_nonoverlapping(from.start.0, words.len() * self.width)
            };
        } else {
            from.copy_to(isa, self);
        }
    }
}
