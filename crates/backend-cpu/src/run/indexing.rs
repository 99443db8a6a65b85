//! Ops that read indices from tensors.

use meshloom_ir::IndexDims;

use super::strided::Walk;
use super::{Address, DeviceThreads, Frame};
use crate::plan::Task;
use crate::view::View;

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
    threads.share(lookup.batches.elements(), lookup.entry.elements(), |_, entries| {
        for at in entries {
            walk.copy(lookup.slice_at(at).0, lookup.entry_at(at));
        }
    });
}

pub(super) fn scatter(frame: Frame<'_>, task: &Task, dims: &IndexDims, add: bool) {
    let lookup = Lookup::new(frame, &task.writes[0], &task.reads[0], &task.reads[1..], dims);
    let walk = Walk::new(&lookup.entry, &lookup.slice);
    for at in 0..lookup.batches.elements() {
        match lookup.slice_at(at) {
            (to, true) if add => walk.add(lookup.entry_at(at), to),
            (to, true) => walk.copy(lookup.entry_at(at), to),
            (_, false) => {}
        }
    }
}

/// Pairs each entry of a dense list with the slice of a table that its indices select.
struct Lookup<'a> {
    frame: Frame<'a>,
    /// For each indexed dimension of the table: the indices, its size and its stride.
    indices: Vec<(&'a [i32], (usize, isize))>,
    /// How the table's batch dimensions move with the indices.
    batches: View,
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
        Self {
            frame,
            indices: indices
                .iter()
                .zip(&dims.indexed)
                .map(|(view, &dim)| (frame.read(view), table.dim(dim)))
                .collect(),
            batches: table.permuted(&of_table).broadcast(&indices[0].shape, &of_indices),
            entry: View { offset: list.offset, ..View::dense(list.slot, list.dtype, &slice.shape) },
            slice,
        }
    }

    /// The slice for the clamped indices at position `at`, and whether they were in range.
    fn slice_at(&self, at: usize) -> (Address, bool) {
        let mut offset = self.batches.locate(self.batches.rank(), at);
        let mut inside = true;
        for (indices, (size, stride)) in &self.indices {
            let index = (indices[at] as isize).clamp(0, *size as isize - 1);
            inside &= index == indices[at] as isize;
            offset += index * stride;
        }
        (self.frame.address(&self.slice).step(offset, self.slice.dtype.bytes()), inside)
    }

    fn entry_at(&self, at: usize) -> Address {
        self.frame.address(&self.entry).step(at as isize, self.entry.bytes())
    }
}
