//! Norms and cross-entropy, shared among threads by rows.

use std::ops::Range;
use std::sync::Mutex;

use meshloom_kernels::{self as kernels, Moments};

use super::{Frame, Team};
use crate::lock;
use crate::plan::Task;

/// The rows whose gradients are summed in `f32` before they join an `f64` total.
const ROW_RUN: usize = 64;

pub(super) fn norm(team: &mut Team<'_>, frame: Frame<'_>, task: &Task, epsilon: f32) {
    let (isa, (rows, width)) = (team.isa, rows_and_width(task));
    let (x, scale) = (frame.read(&task.reads[0]), frame.read(&task.reads[1]));
    let shift = task.reads.get(2).map(|view| frame.read(view));
    team.share(rows, width, |_, own| {
        for row in own {
            let y = frame.write(&task.writes[0], span(row, width));
            let Moments { mean, rstd } =
                kernels::norm(isa, &x[span(row, width)], scale, shift, epsilon, y);
            frame.write(&task.writes[1], span(row, 1))[0] = mean;
            frame.write(&task.writes[2], span(row, 1))[0] = rstd;
        }
    });
}

pub(super) fn norm_backward(team: &mut Team<'_>, frame: Frame<'_>, task: &Task, centred: bool) {
    let (isa, (rows, width)) = (team.isa, rows_and_width(task));
    let [x, scale, mean, rstd, dy] =
        std::array::from_fn(|index| frame.read::<f32>(&task.reads[index]));
    let parts: Vec<_> =
        (0..team.parts(rows, width)).map(|_| Mutex::new(vec![0.0; 2 * width])).collect();
    team.share(rows, width, |part, own| {
        let mut sums = vec![0.0; 2 * width];
        for row in own.clone() {
            let (dscale, dshift) = sums.split_at_mut(width);
            let inputs = [&x[span(row, width)], scale, &dy[span(row, width)]];
            let dx = frame.write(&task.writes[0], span(row, width));
            let moments = Moments { mean: mean[row], rstd: rstd[row] };
            kernels::norm_backward(isa, inputs, moments, centred, [dx, dscale, dshift]);
            if row + 1 == own.end || (row + 1).is_multiple_of(ROW_RUN) {
                kernels::accumulate(isa, &mut lock(&parts[part]), &sums);
                sums.fill(0.0);
            }
        }
    });
    let parts: Vec<_> = parts.iter().map(lock).collect();
    let outputs = task.writes[1..].iter().flat_map(|view| frame.write::<f32>(view, 0..width));
    for (at, out) in outputs.enumerate() {
        *out = parts.iter().map(|totals| totals[at]).sum::<f64>() as f32;
    }
}

pub(super) fn cross_entropy(team: &mut Team<'_>, frame: Frame<'_>, task: &Task) {
    let (isa, (rows, width)) = (team.isa, rows_and_width(task));
    let (logits, targets) = (frame.read::<f32>(&task.reads[0]), frame.read::<i32>(&task.reads[1]));
    let valid =
        usize::try_from(frame.read::<i32>(&task.reads[2])[0]).map_or(0, |valid| valid.min(width));
    team.share(rows, width, |_, own| {
        for row in own {
            let logits = &logits[row * width..][..valid];
            let picked = usize::try_from(targets[row]).ok().and_then(|target| logits.get(target));
            frame.write(&task.writes[0], span(row, 1))[0] = kernels::log_sum_exp(isa, logits);
            frame.write(&task.writes[1], span(row, 1))[0] = picked.copied().unwrap_or(0.0);
        }
    });
}

pub(super) fn cross_entropy_backward(team: &mut Team<'_>, frame: Frame<'_>, task: &Task) {
    let (isa, (rows, width)) = (team.isa, rows_and_width(task));
    let targets = frame.read::<i32>(&task.reads[1]);
    let [lse, d_lse, d_picked] = [2, 3, 4].map(|index| frame.read::<f32>(&task.reads[index]));
    let in_place = frame.address(&task.reads[0]) == frame.address(&task.writes[0]);
    team.share(rows, width, |_, own| {
        for row in own {
            let out = frame.write(&task.writes[0], span(row, width));
            if !in_place {
                out.copy_from_slice(&frame.read(&task.reads[0])[span(row, width)]);
            }
            kernels::scaled_softmax(isa, out, lse[row], d_lse[row]);
            if let Some(picked) =
                usize::try_from(targets[row]).ok().and_then(|target| out.get_mut(target))
            {
                *picked += d_picked[row];
            }
        }
    });
}

fn rows_and_width(task: &Task) -> (usize, usize) {
    let x = &task.reads[0];
    let width = x.shape[x.rank() - 1];
    (x.elements() / width, width)
}

fn span(row: usize, width: usize) -> Range<usize> {
    row * width..(row + 1) * width
}
