//! Copies between strided views.

use meshloom_ir::Reducer;

use super::Address;
use super::number::{Number, with_reducer};
use crate::view::{View, coalesce};

/// Visits two views of one shape in step, a row at a time.
pub(super) struct Walk([View; 2]);

impl Walk {
    pub(super) fn new(from: &View, to: &View) -> Self {
        let mut views = [from.clone(), to.clone()];
        coalesce(&mut views);
        if views[0].rank() == 0 {
            views = views.map(|view| view.with_dims([(1, 0)]));
        }
        Self(views)
    }

    /// Copies the elements, given the address of each view's first.
    pub(super) fn copy(&self, from: Address, to: Address) {
        let width = self.0[0].dtype.bytes();
        self.rows(from, to, |from, to, len| {
            // SAFETY: both rows are inside their views, which are in different slots.
            unsafe { copy_row(width, from, to, len) };
        });
    }

    /// Combines the elements of the first view, which are `T`, into those of the second.
    pub(super) fn combine<T: Number>(&self, reducer: Reducer, from: Address, to: Address) {
        assert_eq!(size_of::<T>(), self.0[0].dtype.bytes());
        self.rows(from, to, |(from, from_stride), (to, to_stride), len| {
            with_reducer!(reducer, REDUCER => {
                for index in 0..len as isize {
                    // SAFETY: as for `copy`.
                    unsafe {
                        let total = to.cast::<T>().offset(index * to_stride);
                        *total = (*total).combine(REDUCER, *from.cast::<T>().offset(index * from_stride));
                    }
                }
            });
        });
    }

    fn rows(&self, from: Address, to: Address, visit: impl Fn(Row, Row, usize)) {
        let [source, target] = &self.0;
        let last = source.rank() - 1;
        let width = source.dtype.bytes();
        for row in 0..source.shape[..last].iter().product() {
            let start = |view: &View, first: Address| {
                (first.step(view.locate(last, row), width), view.strides[last])
            };
            visit(start(source, from), start(target, to), source.shape[last]);
        }
    }
}

/// A first element, and the distance between neighbours in elements.
pub(super) type Row = (Address, isize);

/// # Safety
/// Both rows must have `len` elements of `width` bytes, and be the same row or not overlap.
#[inline]
pub(super) unsafe fn copy_row(width: usize, from: Row, to: Row, len: usize) {
    #[inline]
    unsafe fn typed<T: Copy>((from, from_stride): Row, (to, to_stride): Row, len: usize) {
        let from = from.cast::<T>();
        let to = to.cast::<T>();
        // SAFETY: the caller's promise.
        unsafe {
            match (from_stride, to_stride) {
                (1, 1) => std::ptr::copy(from.cast::<u8>(), to.cast(), len * size_of::<T>()),
                (0, 1) => {
                    let value = from.read_unaligned();
                    for index in 0..len {
                        to.add(index).write_unaligned(value);
                    }
                }
                _ => {
                    for index in 0..len as isize {
                        let value = from.offset(index * from_stride).read_unaligned();
                        to.offset(index * to_stride).write_unaligned(value);
                    }
                }
            }
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        match width {
            1 => typed::<u8>(from, to, len),
            2 => typed::<u16>(from, to, len),
            4 => typed::<u32>(from, to, len),
            _ => typed::<u64>(from, to, len),
        }
    }
}
