//! Attention, shared among threads by batch and key head.

use std::ops::Range;
use std::sync::Arc;

use meshloom_backend::Result;
use meshloom_ir::{Attention, AttentionGradient, AttentionOperands};
use meshloom_kernels::{
    BackwardHead, Dropout, ForwardHead, FusedAttention, HeadOptions, MatrixMut, Queries,
    QueryGradients,
};

use super::dot::matrix;
use super::{Address, DeviceThreads, Frame};
use crate::plan::Task;
use crate::pool::Pool;
use crate::view::View;

/// A score costs about as much as this many elements of a simple loop.
const ELEMENTS_PER_SCORE: usize = 4;

pub(super) fn forward(
    threads: &mut DeviceThreads<'_>,
    frame: Frame<'_>,
    task: &Task,
    op: &Attention,
) {
    let [out, lse] = &task.writes[..] else { unreachable!("attention has two results") };
    let inputs = Inputs::new(frame, op, task);
    let isa = threads.isa;
    let out = query_heads(out);
    let lse = statistics(lse);
    threads.share(inputs.key_heads(), inputs.cost_of_key_head(), |_, key_heads| {
        for key_head in key_heads {
            let mut heads = inputs.heads_of(key_head).map(|head| {
                let mut forward = ForwardHead::from(Queries {
                    queries: matrix(frame, &inputs.queries, head),
                    out: matrix_mut(frame.address(&out), &out, head),
                    lse: matrix_mut(frame.address(&lse), &lse, head),
                });
                forward.options = inputs.options(head);
                forward
            });
            inputs.attention(key_head).forward(isa, &mut heads);
        }
    });
}

pub(super) fn backward(
    threads: &mut DeviceThreads<'_>,
    pool: &Arc<Pool>,
    frame: Frame<'_>,
    task: &Task,
    op: &AttentionGradient,
) -> Result<()> {
    let [d_queries, d_keys, d_values, d_bias @ ..] = &task.writes[..] else {
        unreachable!("attention has three gradients")
    };
    let inputs = Inputs::new(frame, &op.attention, task);
    let isa = threads.isa;
    let outcome = AttentionGradient::outcome(&task.reads);
    let [out, d_out, d_queries] = [outcome.out, outcome.d_out, d_queries].map(query_heads);
    let [lse, d_lse] = [outcome.lse, outcome.d_lse].map(statistics);
    let [d_keys, d_values] = [d_keys, d_values].map(key_heads);

    // Heads that share a bias add to the same gradient, so each thread sums in a copy of its own.
    let mut bias_sums = Vec::new();
    if let [d_bias] = d_bias {
        for _ in 0..threads.parts(inputs.key_heads(), inputs.cost_of_key_head()) {
            let mut sum = pool.take(d_bias.bytes())?;
            sum.bytes_mut().fill(0);
            bias_sums.push(sum);
        }
    }
    let bias_heads = d_bias.first().map(|d_bias| inputs.for_each_head(d_bias, d_bias.shape[3]));

    threads.share(inputs.key_heads(), inputs.cost_of_key_head(), |thread, key_heads| {
        for key_head in key_heads {
            let mut heads = inputs.heads_of(key_head).map(|head| {
                let mut backward = BackwardHead::from(QueryGradients {
                    queries: matrix(frame, &inputs.queries, head),
                    out: matrix(frame, &out, head),
                    lse: matrix(frame, &lse, head),
                    d_out: matrix(frame, &d_out, head),
                    d_queries: matrix_mut(frame.address(&d_queries), &d_queries, head),
                });
                backward.options = inputs.options(head);
                backward.d_lse = Some(matrix(frame, &d_lse, head));
                if let Some(view) = &bias_heads {
                    backward.d_bias =
                        Some(matrix_mut(Address(bias_sums[thread].address()), view, head));
                }
                backward
            });
            let [d_keys, d_values] =
                [&d_keys, &d_values].map(|view| matrix_mut(frame.address(view), view, key_head));
            inputs.attention(key_head).backward(isa, &mut heads, d_keys, d_values);
        }
    });

    if let [d_bias] = d_bias {
        let totals = frame.write::<f32>(d_bias, 0..d_bias.elements());
        totals.fill(0.0);
        for sum in &bias_sums {
            for (total, term) in totals.iter_mut().zip(bytemuck::cast_slice::<_, f32>(sum.bytes()))
            {
                *total += term;
            }
        }
    }
    Ok(())
}

/// The operands that both passes read. Heads are counted in row-major order: key heads over
/// `[B, G]`, and query heads over `[B, G, R]`.
struct Inputs<'a> {
    frame: Frame<'a>,
    op: &'a Attention,
    operands: AttentionOperands<&'a View>,
    /// `[B, G, R, S, D]`.
    queries: View,
    /// `[B, G, T, D]` and `[B, G, T, E]`.
    keys: View,
    values: View,
    /// `[B, G, R, S, T]`.
    bias: Option<View>,
    sizes: Sizes,
}

#[derive(Clone, Copy)]
struct Sizes {
    batch: usize,
    queries: usize,
    groups: usize,
    heads_per_group: usize,
    keys: usize,
}

impl<'a> Inputs<'a> {
    fn new(frame: Frame<'a>, op: &'a Attention, task: &'a Task) -> Self {
        let operands = op.operands(&task.reads);
        let [batch, queries, groups, heads_per_group, _] = operands.query.shape[..] else {
            unreachable!("queries have five dimensions")
        };
        let mut inputs = Self {
            frame,
            op,
            operands,
            queries: query_heads(operands.query),
            keys: key_heads(operands.key),
            values: key_heads(operands.value),
            bias: None,
            sizes: Sizes { batch, queries, groups, heads_per_group, keys: operands.key.shape[1] },
        };
        inputs.bias = operands.bias.map(|bias| inputs.for_each_head(bias, queries));
        inputs
    }

    fn key_heads(&self) -> usize {
        self.sizes.batch * self.sizes.groups
    }

    fn cost_of_key_head(&self) -> usize {
        let Sizes { queries, heads_per_group, keys, .. } = self.sizes;
        (ELEMENTS_PER_SCORE * heads_per_group * queries).saturating_mul(keys)
    }

    /// The query heads that a key head serves.
    fn heads_of(&self, key_head: usize) -> Range<usize> {
        key_head * self.sizes.heads_per_group..(key_head + 1) * self.sizes.heads_per_group
    }

    /// Something shaped like the bias, repeated for every head and for `rows` queries.
    fn for_each_head(&self, bias: &View, rows: usize) -> View {
        let Sizes { batch, groups, heads_per_group, keys, .. } = self.sizes;
        bias.broadcast(&[batch, groups, heads_per_group, rows, keys], &[0, 1, 2, 3, 4])
    }

    fn attention(&self, key_head: usize) -> FusedAttention<'a> {
        let row = key_head / self.sizes.groups;
        // Bounds that all rows share have a stride of zero.
        let [starts, ends] = [self.operands.starts, self.operands.ends].map(|bounds| {
            &self.frame.read::<i32>(bounds)[row * bounds.strides[0] as usize..]
                [..self.sizes.queries]
        });
        let [keys, values] =
            [&self.keys, &self.values].map(|view| matrix(self.frame, view, key_head));
        let mut attention = FusedAttention::new(keys, values, starts, ends, self.op.scale.0 as f32);
        attention.soft_cap = self.op.soft_cap.map(|cap| cap.0 as f32);
        attention
    }

    fn options(&self, head: usize) -> HeadOptions<'a> {
        let mut options = HeadOptions::default();
        options.bias = self.bias.as_ref().map(|bias| matrix(self.frame, bias, head));
        if let (Some(seeds), Some(rate)) = (self.operands.seeds, self.op.dropout) {
            let queries = self.sizes.queries;
            options.dropout = Some(Dropout {
                query_seeds: &self.frame.read(seeds.queries)[head * queries..][..queries],
                key_seeds: self.frame.read(seeds.keys),
                threshold: self.op.dropout_threshold(),
                factor: (1.0 - rate.0).recip() as f32,
            });
        }
        options
    }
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

/// The last two dimensions of `view`, whose first element is at `first`, for one head.
fn matrix_mut<'a>(first: Address, view: &View, head: usize) -> MatrixMut<'a> {
    let outer = view.rank() - 2;
    let start = first.step(view.locate(outer, head), size_of::<f32>());
    let shape = [view.shape[outer], view.shape[outer + 1]];
    // SAFETY: results are dense, and each head of them belongs to one thread. Heads that share a
    // bias's gradient are on one thread too, and the kernel is done with each before the next is made.
    unsafe { MatrixMut::from_raw(start.cast(), shape, view.strides[outer] as usize) }
}
