//! Running totals along one dimension, in one pass. Floats are summed in `f64`.

use meshloom_ir::Reducer;

use super::number::{Number, with_number, with_reducer};
use super::{DeviceThreads, Frame};
use crate::plan::Task;

/// The most lines that are scanned side by side. Their totals stay in the first-level cache.
const BAND: usize = 256;

/// A dense tensor as `[blocks, size, columns]`, which is scanned along the middle.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    blocks: usize,
    size: usize,
    columns: usize,
    reverse: bool,
}

impl Lines {
    pub(super) fn along(shape: &[usize], dim: usize, reverse: bool) -> Self {
        let blocks = shape[..dim].iter().product();
        Self { blocks, size: shape[dim], columns: shape[dim + 1..].iter().product(), reverse }
    }
}

pub(super) fn run(
    threads: &mut DeviceThreads<'_>,
    frame: Frame<'_>,
    task: &Task,
    lines: Lines,
    reducer: Reducer,
) {
    let from = &task.reads[0];
    let to = &task.writes[0];
    let Lines { blocks, size, columns, reverse } = lines;
    let bands = columns.div_ceil(BAND);
    let identity = reducer.identity(from.dtype);
    threads.share(blocks * bands, size * columns.min(BAND), |_, items| {
        with_number!(from.dtype, T => {
            let elements: &[T] = frame.read(from);
            let identity = T::from_scalar(identity).to_total();
            if columns == 1 {
                let part = items.start * size..items.end * size;
                let lines = elements[part.clone()].chunks(size);
                for (line, out) in lines.zip(frame.write(to, part).chunks_mut(size)) {
                    scan_line(reducer, reverse, identity, line, out);
                }
                return;
            }
            for item in items {
                let first_column = item % bands * BAND;
                let width = BAND.min(columns - first_column);
                let totals = &mut [identity; BAND][..width];
                for step in 0..size {
                    let row = if reverse { size - 1 - step } else { step };
                    let start = (item / bands * size + row) * columns + first_column;
                    let part = start..start + width;
                    add_row(reducer, totals, &elements[part.clone()], frame.write(to, part));
                }
            }
        });
    });
}

fn scan_line<T: Number>(
    reducer: Reducer,
    reverse: bool,
    mut total: T::Total,
    line: &[T],
    out: &mut [T],
) {
    with_reducer!(reducer, REDUCER => {
        for step in 0..line.len() {
            let at = if reverse { line.len() - 1 - step } else { step };
            total = total.combine(REDUCER, line[at].to_total());
            out[at] = T::from_total(total);
        }
    });
}

/// Takes one step along each of several lines.
fn add_row<T: Number>(reducer: Reducer, totals: &mut [T::Total], row: &[T], out: &mut [T]) {
    with_reducer!(reducer, REDUCER => {
        for ((total, element), out) in totals.iter_mut().zip(row).zip(out) {
            *total = total.combine(REDUCER, element.to_total());
            *out = T::from_total(*total);
        }
    });
}
