//! Norms and cross-entropy, shared among threads by rows.

use std::ops::Range;
use std::sync::Mutex;

use meshloom_kernels::{self as kernels, Moments};

use super::{DeviceThreads, Frame};
use crate::lock;
use crate::plan::Task;
use crate::view::View;

/// The rows whose gradients are summed in `f32` before they join an `f64` total.
const ROWS_IN_F32: usize = 64;

pub(super) fn norm(threads: &mut DeviceThreads<'_>, frame: Frame<'_>, task: &Task, epsilon: f32) {
    let ([x, scale, shift @ ..], [y, mean, rstd]) = (&task.reads[..], &task.writes[..]) else {
        unreachable!("a norm has these operands and results")
    };
    let isa = threads.isa;
    let shape = RowShape::of(x);
    let [x, scale] = [x, scale].map(|view| frame.read(view));
    let shift = shift.first().map(|view| frame.read(view));
    threads.share(shape.rows, shape.width, |_, rows| {
        for row in rows {
            let y = frame.write(y, shape.row(row));
            let moments = kernels::norm(isa, &x[shape.row(row)], scale, shift, epsilon, y);
            set(frame, mean, row, moments.mean);
            set(frame, rstd, row, moments.rstd);
        }
    });
}

pub(super) fn norm_backward(
    threads: &mut DeviceThreads<'_>,
    frame: Frame<'_>,
    task: &Task,
    centred: bool,
) {
    let ([x, scale, mean, rstd, dy], [dx, d_scale, d_shift]) = (&task.reads[..], &task.writes[..])
    else {
        unreachable!("a norm's gradient has these operands and results")
    };
    let isa = threads.isa;
    let shape = RowShape::of(x);
    let width = shape.width;
    let [x, scale, mean, rstd, dy] = [x, scale, mean, rstd, dy].map(|view| frame.read::<f32>(view));
    // For each thread, its sums for the scale and then for the shift.
    let totals: Vec<_> =
        (0..threads.parts(shape.rows, width)).map(|_| Mutex::new(vec![0.0; 2 * width])).collect();
    threads.share(shape.rows, width, |thread, rows| {
        let mut sums = vec![0.0; 2 * width];
        for row in rows.clone() {
            let (scale_sums, shift_sums) = sums.split_at_mut(width);
            let inputs = [&x[shape.row(row)], scale, &dy[shape.row(row)]];
            let dx = frame.write(dx, shape.row(row));
            let moments = Moments { mean: mean[row], rstd: rstd[row] };
            kernels::norm_backward(isa, inputs, moments, centred, [dx, scale_sums, shift_sums]);
            if row + 1 == rows.end || (row + 1).is_multiple_of(ROWS_IN_F32) {
                kernels::accumulate(isa, &mut lock(&totals[thread]), &sums);
                sums.fill(0.0);
            }
        }
    });
    let totals: Vec<_> = totals.iter().map(lock).collect();
    let results =
        [d_scale, d_shift].into_iter().flat_map(|view| frame.write::<f32>(view, 0..width));
    for (column, result) in results.enumerate() {
        *result = totals.iter().map(|of_thread| of_thread[column]).sum::<f64>() as f32;
    }
}

pub(super) fn cross_entropy(threads: &mut DeviceThreads<'_>, frame: Frame<'_>, task: &Task) {
    let ([logits, targets, valid], [lse, picked]) = (&task.reads[..], &task.writes[..]) else {
        unreachable!("cross-entropy has these operands and results")
    };
    let isa = threads.isa;
    let shape = RowShape::of(logits);
    let logits = frame.read::<f32>(logits);
    let targets = frame.read::<i32>(targets);
    let valid =
        usize::try_from(frame.read::<i32>(valid)[0]).map_or(0, |valid| valid.min(shape.width));
    threads.share(shape.rows, shape.width, |_, rows| {
        for row in rows {
            let logits = &logits[shape.row(row)][..valid];
            let of_target =
                usize::try_from(targets[row]).ok().and_then(|target| logits.get(target));
            set(frame, lse, row, kernels::log_sum_exp(isa, logits));
            set(frame, picked, row, of_target.copied().unwrap_or(0.0));
        }
    });
}

pub(super) fn cross_entropy_backward(
    threads: &mut DeviceThreads<'_>,
    frame: Frame<'_>,
    task: &Task,
) {
    let ([logits, targets, lse, d_lse, d_picked], [d_logits]) = (&task.reads[..], &task.writes[..])
    else {
        unreachable!("cross-entropy's gradient has these operands and results")
    };
    let isa = threads.isa;
    let shape = RowShape::of(logits);
    let targets = frame.read::<i32>(targets);
    let [lse, d_lse, d_picked] = [lse, d_lse, d_picked].map(|view| frame.read::<f32>(view));
    let in_place = frame.address(logits) == frame.address(d_logits);
    threads.share(shape.rows, shape.width, |_, rows| {
        for row in rows {
            let gradient = frame.write(d_logits, shape.row(row));
            if !in_place {
                gradient.copy_from_slice(&frame.read(logits)[shape.row(row)]);
            }
            kernels::scaled_softmax(isa, gradient, lse[row], d_lse[row]);
            if let Ok(target) = usize::try_from(targets[row])
                && let Some(of_target) = gradient.get_mut(target)
            {
                *of_target += d_picked[row];
            }
        }
    });
}

/// A dense tensor as rows along its last dimension.
#[derive(Clone, Copy)]
struct RowShape {
    rows: usize,
    width: usize,
}

impl RowShape {
    fn of(view: &View) -> Self {
        let width = view.shape[view.rank() - 1];
        Self { rows: view.elements() / width, width }
    }

    fn row(self, row: usize) -> Range<usize> {
        row * self.width..(row + 1) * self.width
    }
}

/// Writes one row's statistic.
fn set(frame: Frame<'_>, statistics: &View, row: usize, value: f32) {
    frame.write(statistics, row..row + 1)[0] = value;
}
