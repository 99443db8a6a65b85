//! Ops that read indices from tensors.

use std::ops::Range;

use meshloom_ir::{IndexDims, Reducer};

use super::number::with_number;
use super::strided::Walk;
use super::{Address, DeviceThreads, Frame};
use crate::plan::Task;
use crate::view::{View, coalesce};

/// About what finding one slice costs, in elements of a simple loop.
const LOOKUP_COST: usize = 8;

pub(super) fn dynamic_slice(frame: Frame<'_>, task: &Task) {
    let out = &task.writes[0];
    let from = block(frame, &task.reads[0], &task.reads[1..], &out.shape);
    Walk::new(&from, out).copy(frame.address(&from), frame.address(out));
}

pub(super) fn dynamic_update(frame: Frame<'_>, task: &Task) {
    let update = &task.reads[0];
    let to = block(frame, &task.writes[0], &task.reads[1..], &update.shape);
    Walk::new(update, &to).copy(frame.address(update), frame.address(&to));
}

/// The block of `whole` at the clamped starts.
fn block(frame: Frame<'_>, whole: &View, starts: &[View], shape: &[usize]) -> View {
    starts.iter().enumerate().fold(whole.clone(), |view, (dim, start)| {
        let start = usize::try_from(frame.read::<i32>(start)[0]).unwrap_or(0);
        view.sliced(dim, start.min(whole.shape[dim] - shape[dim]), shape[dim], 1)
    })
}

pub(super) fn gather(
    threads: &mut DeviceThreads<'_>,
    frame: Frame<'_>,
    task: &Task,
    dims: &IndexDims,
) {
    let lookup = Lookup::new(frame, &task.reads[0], &task.writes[0], &task.reads[1..], dims);
    let walk = Walk::new(&lookup.slice, &lookup.entry);
    let is_single = lookup.entry.elements() == 1;
    threads.share(lookup.count, lookup.entry.elements() + LOOKUP_COST, |_, entries| {
        match task.writes[0].dtype.bytes() {
            4 if is_single => gather_elements::<u32>(&lookup, &task.writes[0], entries),
            8 if is_single => gather_elements::<u64>(&lookup, &task.writes[0], entries),
            _ => {
                for at in entries {
                    walk.copy(lookup.slice_at(at).0, lookup.entry_at(at));
                }
            }
        }
    });
}

/// A gather whose slices are single elements, such as `take_along_axis`, needs no walk over them.
fn gather_elements<T: bytemuck::Pod>(lookup: &Lookup<'_>, list: &View, entries: Range<usize>) {
    for (out, at) in lookup.frame.write(list, entries.clone()).iter_mut().zip(entries) {
        // SAFETY: the indices are clamped, so this is an element of the table, and `T` has its size.
        *out = unsafe { lookup.slice_at(at).0.cast::<T>().read() };
    }
}

pub(super) fn scatter(frame: Frame<'_>, task: &Task, dims: &IndexDims, combine: Option<Reducer>) {
    let lookup = Lookup::new(frame, &task.writes[0], &task.reads[0], &task.reads[1..], dims);
    let walk = Walk::new(&lookup.entry, &lookup.slice);
    let Some(reducer) = combine else {
        return lookup.for_each_in_range(|entry, slice| walk.copy(entry, slice));
    };
    with_number!(task.writes[0].dtype, T => {
        lookup.for_each_in_range(|entry, slice| walk.combine::<T>(reducer, entry, slice));
    });
}

/// Pairs each entry of a dense list with the slice of a table that its indices select.
struct Lookup<'a> {
    frame: Frame<'a>,
    /// For each indexed dimension of the table: the indices, its size and its stride.
    indices: Vec<(&'a [i32], (usize, isize))>,
    /// How the table's batch dimensions move with the indices.
    batches: View,
    /// The number of entries.
    count: usize,
    /// The addresses of the first slice and the first entry.
    table_start: Address,
    list_start: Address,
    slice: View,
    entry: View,
}

impl<'a> Lookup<'a> {
    fn new(
        frame: Frame<'a>,
        table: &View,
        list: &View,
        indices: &[View],
        dims: &IndexDims,
    ) -> Self {
        let (of_table, of_indices): (Vec<_>, Vec<_>) = dims.batch.iter().copied().unzip();
        let slice = table.permuted(&dims.rest(table.rank()));
        let mut batches = [table.permuted(&of_table).broadcast(&indices[0].shape, &of_indices)];
        coalesce(&mut batches);
        let [batches] = batches;
        Self {
            frame,
            indices: indices
                .iter()
                .zip(&dims.indexed)
                .map(|(view, &dim)| (frame.read(view), table.dim(dim)))
                .collect(),
            batches,
            count: indices[0].elements(),
            table_start: frame.address(table),
            list_start: frame.address(list),
            entry: View { offset: list.offset, ..View::dense(list.slot, list.dtype, &slice.shape) },
            slice,
        }
    }

    /// The slice for the clamped indices at position `at`, and whether they were in range.
    #[inline]
    fn slice_at(&self, at: usize) -> (Address, bool) {
        let batches = &self.batches;
        let mut offset = if batches.varies() { batches.locate(batches.rank(), at) } else { 0 };
        let mut inside = true;
        for (indices, (size, stride)) in &self.indices {
            let index = (indices[at] as isize).clamp(0, *size as isize - 1);
            inside &= index == indices[at] as isize;
            offset += index * stride;
        }
        (self.table_start.step(offset, self.slice.dtype.bytes()), inside)
    }

    fn entry_at(&self, at: usize) -> Address {
        self.list_start.step(at as isize, self.entry.bytes())
    }

    /// Visits each entry whose indices are in range, in order, with its slice.
    fn for_each_in_range(&self, visit: impl Fn(Address, Address)) {
        for at in 0..self.count {
            if let (slice, true) = self.slice_at(at) {
                visit(self.entry_at(at), slice);
            }
        }
    }
}
