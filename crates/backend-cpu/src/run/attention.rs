//! Attention, shared among threads by batch and key head.

use meshloom_kernels::{Attention, MatrixMut, Queries, QueryGradients};

use super::dot::matrix;
use super::{Frame, Team};
use crate::plan::Task;
use crate::view::View;

pub(super) fn forward(team: &mut Team<'_>, frame: Frame<'_>, task: &Task, scale: f32) {
    let [queries, out] = [&task.reads[0], &task.writes[0]].map(query_heads);
    let (isa, lse) = (team.isa, statistics(&task.writes[1]));
    for_each_group(team, frame, task, scale, |attention, _, heads| {
        let head = |head| Queries {
            queries: matrix(frame, &queries, head),
            out: matrix_mut(frame, &out, head),
            lse: matrix_mut(frame, &lse, head),
        };
        attention.forward(isa, heads.map(head));
    });
}

pub(super) fn backward(team: &mut Team<'_>, frame: Frame<'_>, task: &Task, scale: f32) {
    let (x, results) = (&task.reads, &task.writes);
    let [queries, out, d_out, d_queries] = [&x[0], &x[4], &x[6], &results[0]].map(query_heads);
    let [d_keys, d_values] = [&results[1], &results[2]].map(key_heads);
    let (isa, lse) = (team.isa, statistics(&x[5]));
    for_each_group(team, frame, task, scale, |attention, group, heads| {
        let head = |head| QueryGradients {
            queries: matrix(frame, &queries, head),
            out: matrix(frame, &out, head),
            lse: matrix(frame, &lse, head),
            d_out: matrix(frame, &d_out, head),
            d_queries: matrix_mut(frame, &d_queries, head),
        };
        let [d_keys, d_values] = [&d_keys, &d_values].map(|view| matrix_mut(frame, view, group));
        attention.backward(isa, heads.map(head), d_keys, d_values);
    });
}

/// Calls `job` with each key head of each sequence, its index, and those of its query heads.
fn for_each_group(
    team: &mut Team<'_>,
    frame: Frame<'_>,
    task: &Task,
    scale: f32,
    job: impl Fn(Attention<'_>, usize, std::ops::Range<usize>) + Sync,
) {
    let [batch, queries, groups, heads, _] = task.reads[0].shape[..] else {
        unreachable!("queries have five dimensions")
    };
    let [keys, values] = [&task.reads[1], &task.reads[2]].map(key_heads);
    team.share(batch * groups, 4 * heads * queries * keys.shape[2], |_, own| {
        for group in own {
            let (keys, values) = (matrix(frame, &keys, group), matrix(frame, &values, group));
            let attention = Attention { keys, values, limits: frame.read(&task.reads[3]), scale };
            job(attention, group, group * heads..(group + 1) * heads);
        }
    });
}

/// `[B, S, G, R, D]` as `[B, G, R, S, D]`.
fn query_heads(view: &View) -> View {
    view.permuted(&[0, 2, 3, 1, 4])
}

/// `[B, T, G, D]` as `[B, G, T, D]`.
fn key_heads(view: &View) -> View {
    view.permuted(&[0, 2, 1, 3])
}

/// `[B, S, G, R]` as `[B, G, R, S, 1]`.
fn statistics(view: &View) -> View {
    view.with_dims([view.dim(0), view.dim(2), view.dim(3), view.dim(1), (1, 0)])
}

fn matrix_mut<'a>(frame: Frame<'a>, view: &View, item: usize) -> MatrixMut<'a> {
    let outer = view.rank() - 2;
    let start = frame.address(view).step(view.locate(outer, item), size_of::<f32>());
    // SAFETY: results are dense, and each head of them belongs to one thread.
    unsafe {
        MatrixMut::from_raw(
            start.cast(),
            [view.shape[outer], view.shape[outer + 1]],
            view.strides[outer] as usize,
        )
    }
}
