//! Norms and cross-entropy, shared among threads by rows.

use std::ops::Range;
use std::sync::Mutex;

use bytemuck::{cast_slice, cast_slice_mut};
use meshloom_ir::DType;
use meshloom_kernels::{self as kernels, Isa, Moments, Narrow};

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
    threads.share(shape.rows, shape.width, |_, rows| {
        let [mut x, mut scale, mut y] = [x, scale, y].map(|view| Rows::new(isa, frame, view));
        let mut shift = shift.first().map(|view| Rows::new(isa, frame, view));
        let scale = scale.read(0);
        let shift = shift.as_mut().map(|shift| shift.read(0));
        for row in rows {
            let moments =
                y.write(row, |y| kernels::norm(isa, x.read(row), scale, shift, epsilon, y));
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
    let [mean, rstd] = [mean, rstd].map(|view| frame.read::<f32>(view));
    // For each thread, its sums for the scale and then for the shift.
    let totals: Vec<_> =
        (0..threads.parts(shape.rows, width)).map(|_| Mutex::new(vec![0.0; 2 * width])).collect();
    threads.share(shape.rows, width, |thread, rows| {
        let [mut x, mut scale, mut dy, mut dx] =
            [x, scale, dy, dx].map(|view| Rows::new(isa, frame, view));
        let scale = scale.read(0);
        let mut sums = vec![0.0; 2 * width];
        for row in rows.clone() {
            let (scale_sums, shift_sums) = sums.split_at_mut(width);
            let inputs = [x.read(row), scale, dy.read(row)];
            let moments = Moments { mean: mean[row], rstd: rstd[row] };
            dx.write(row, |dx| {
                kernels::norm_backward(isa, inputs, moments, centred, [dx, scale_sums, shift_sums])
            });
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
    let targets = frame.read::<i32>(targets);
    let valid =
        usize::try_from(frame.read::<i32>(valid)[0]).map_or(0, |valid| valid.min(shape.width));
    threads.share(shape.rows, shape.width, |_, rows| {
        let mut logits = Rows::new(isa, frame, logits);
        for row in rows {
            let logits = &logits.read(row)[..valid];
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
    threads.share(shape.rows, shape.width, |_, rows| {
        let [logits, mut d_logits] = [logits, d_logits].map(|view| Rows::new(isa, frame, view));
        for row in rows {
            d_logits.write(row, |gradient| {
                logits.read_into(row, gradient);
                kernels::scaled_softmax(isa, gradient, lse[row], d_lse[row]);
                if let Ok(target) = usize::try_from(targets[row])
                    && let Some(of_target) = gradient.get_mut(target)
                {
                    *of_target += d_picked[row];
                }
            });
        }
    });
}

/// One thread's access to the rows of a dense tensor, as `f32`. Rows of bf16 pass through a buffer.
struct Rows<'a> {
    isa: Isa,
    frame: Frame<'a>,
    view: &'a View,
    shape: RowShape,
    buffer: Vec<f32>,
}

impl<'a> Rows<'a> {
    fn new(isa: Isa, frame: Frame<'a>, view: &'a View) -> Self {
        let shape = RowShape::of(view);
        let buffer = if view.dtype == DType::BF16 { vec![0.0; shape.width] } else { Vec::new() };
        Self { isa, frame, view, shape, buffer }
    }

    fn read(&mut self, row: usize) -> &[f32] {
        if self.view.dtype != DType::BF16 {
            return self.frame.read_part(self.view, self.shape.row(row));
        }
        let stored = self.frame.read_part::<u16>(self.view, self.shape.row(row));
        Narrow::Bf16.widen(self.isa, cast_slice(stored), cast_slice_mut(&mut self.buffer));
        &self.buffer
    }

    /// `to` may be the row itself, as it is for a result that overwrites this tensor.
    fn read_into(&self, row: usize, to: &mut [f32]) {
        let part = self.shape.row(row);
        if self.view.dtype == DType::BF16 {
            let stored = self.frame.read_part::<u16>(self.view, part);
            Narrow::Bf16.widen(self.isa, cast_slice(stored), cast_slice_mut(to));
        } else if self.frame.address(self.view).cast::<f32>().wrapping_add(part.start)
            != to.as_mut_ptr()
        {
            to.copy_from_slice(self.frame.read_part(self.view, part));
        }
    }

    fn write<R>(&mut self, row: usize, fill: impl FnOnce(&mut [f32]) -> R) -> R {
        if self.view.dtype != DType::BF16 {
            return fill(self.frame.write(self.view, self.shape.row(row)));
        }
        let result = fill(&mut self.buffer);
        let stored = self.frame.write::<u16>(self.view, self.shape.row(row));
        Narrow::Bf16.narrow(self.isa, cast_slice(&self.buffer), cast_slice_mut(stored));
        result
    }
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
