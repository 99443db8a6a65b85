//! Reads and writes a strided view of a storage's value, by ops that keep its sharding.
//!
//! PyTorch's view ops only compute a geometry. Whatever made it, a view whose elements do not overlap is
//! a short chain of transposes, reshapes and slices of the base. The keys in a fused `qkv`:
//!
//! ```text
//! base   [8, 128, 2304]                                        strides [294912, 2304, 1]
//! view   [8, 12, 128, 64] at 768                               strides [294912, 64, 2304, 1]
//! chain  slice to [8, 128, 768], reshape to [8, 128, 12, 64], transpose
//! ```
//!
//! A write goes down that chain, and comes back up through each step's inverse. A view that overlaps
//! itself, as `unfold` makes, is a gather or a scatter by each element's address.

use meshloom::ir::{BinaryOp, Builder, DType, IndexDims, Op, Padding, Type, Value};

use crate::geometry::Geometry;

/// The elements of `view`, given the `value` of the dense geometry `base`.
pub(crate) fn read(b: &mut Builder, value: Value, base: &Geometry, view: &Geometry) -> Value {
    let distinct = view.unexpanded();
    let elements = match chain(base, &distinct) {
        Some(steps) => steps.iter().fold(value, |value, step| step.forward(b, value)),
        None => {
            let flat = flatten(base).iter().fold(value, |value, step| step.forward(b, value));
            let addresses = addresses(b, &distinct);
            b.take(flat, 0, addresses)
        }
    };
    b.broadcast(elements, &view.shape, &Vec::from_iter(0..view.rank()))
}

/// `value` with `new` in the place of `view`.
pub(crate) fn write(
    b: &mut Builder,
    value: Value,
    base: &Geometry,
    view: &Geometry,
    new: Value,
) -> Value {
    let distinct = view.unexpanded();
    let mut new = b.slice(new, &vec![0; view.rank()], &distinct.shape);
    let direct = chain(base, &distinct);
    let is_direct = direct.is_some();
    let steps = direct.unwrap_or_else(|| flatten(base));

    let mut before_each = Vec::new();
    let mut old = value;
    for step in &steps {
        before_each.push(old);
        old = step.forward(b, old);
    }
    if !is_direct {
        let addresses = addresses(b, &distinct);
        let dims = IndexDims { indexed: vec![0], batch: Vec::new() };
        new = b.op(Op::Scatter { dims, combine: None }, &[old, new, addresses]);
    }
    for (step, before) in steps.iter().zip(before_each).rev() {
        new = step.backward(b, before, new);
    }
    new
}

enum Step {
    Transpose(Vec<usize>),
    Reshape(Vec<usize>),
    /// Adds zeros at the end of a dimension.
    Extend {
        dim: usize,
        by: usize,
    },
    Slice {
        dim: usize,
        start: usize,
        run: Run,
    },
}

/// `count` elements, `step` apart.
#[derive(Clone, Copy)]
struct Run {
    count: usize,
    step: usize,
}

impl Run {
    /// The distance from the first element to the last.
    fn reach(self) -> usize {
        (self.count - 1) * self.step
    }
}

impl Step {
    fn forward(&self, b: &mut Builder, x: Value) -> Value {
        match *self {
            Self::Transpose(ref order) => b.transpose(x, order),
            Self::Reshape(ref shape) => b.reshape(x, shape),
            Self::Extend { dim, by } => b.pad_dim(x, dim, Padding::edges(0, by as i64), 0),
            Self::Slice { dim, start, run: Run { count, step: 1 } } => {
                b.narrow(x, dim, start, count)
            }
            Self::Slice { dim, start: first, run } => {
                let mut shape = b.shape(x).to_vec();
                let mut start = vec![0; shape.len()];
                let mut strides = vec![1; shape.len()];
                shape[dim] = run.count;
                start[dim] = first;
                strides[dim] = run.step;
                b.op(Op::Slice { start, shape, strides }, &[x])
            }
        }
    }

    /// What `before` becomes if the step's result is to be `new`.
    fn backward(&self, b: &mut Builder, before: Value, new: Value) -> Value {
        let shape = b.shape(before).to_vec();
        match *self {
            Self::Transpose(ref order) => b.transpose(new, &inverse(order)),
            Self::Reshape(_) => b.reshape(new, &shape),
            Self::Extend { dim, .. } => b.narrow(new, dim, 0, shape[dim]),
            Self::Slice { dim, run, .. } if run.count == shape[dim] => new,
            Self::Slice { dim, start, run } => {
                let after = shape[dim] - start - run.reach() - 1;
                let padding =
                    Padding { low: start as i64, high: after as i64, interior: run.step - 1 };
                let placed = b.pad_dim(new, dim, padding, 0);
                let written = b.full(Type::new(DType::Bool, [run.count]), true);
                let written = b.pad_dim(written, 0, padding, false);
                let written = b.broadcast(written, &shape, &[dim]);
                b.select(written, placed, before)
            }
        }
    }
}

/// The order that undoes a transpose by `order`.
pub(crate) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut undone = vec![0; order.len()];
    for (place, &dim) in order.iter().enumerate() {
        undone[dim] = place;
    }
    undone
}

fn flatten(base: &Geometry) -> Vec<Step> {
    vec![Step::Transpose(base.order()), Step::Reshape(vec![base.elements()])]
}

/// Each element's index in the storage.
fn addresses(b: &mut Builder, view: &Geometry) -> Value {
    let mut total = b.full(Type::new(DType::I32, &view.shape[..]), view.offset);
    for (dim, &stride) in view.strides.iter().enumerate() {
        let index = b.iota(&view.shape, dim);
        let distance = b.with_scalar(BinaryOp::Mul, index, stride);
        total = b.add(total, distance);
    }
    total
}

/// The steps from the base to a view that repeats nothing, unless the view overlaps itself.
fn chain(base: &Geometry, view: &Geometry) -> Option<Vec<Step>> {
    let moving = view.moving_dims();
    let runs: Vec<_> =
        moving.iter().map(|&dim| Run { count: view.shape[dim], step: view.strides[dim] }).collect();
    let blocks = blocks(base, &runs, view.offset)?;
    let mut shape: Vec<_> = blocks.iter().map(|block| block.count).collect();
    let mut steps = vec![Step::Transpose(base.order()), Step::Reshape(shape.clone())];
    // From the last, so that splitting a dimension does not move those still to come.
    for (dim, &block) in blocks.iter().enumerate().rev() {
        let start = view.offset / block.step % block.count;
        let within = |run: &Run| Run { step: run.step / block.step, ..*run };
        let runs: Vec<_> = runs_within(block, &runs).map(within).collect();
        select_runs(&mut steps, &mut shape, dim, start, &runs)?;
    }
    let order = view.order();
    steps.push(Step::Reshape(order.iter().map(|&dim| view.shape[dim]).collect()));
    steps.push(Step::Transpose(inverse(&order)));
    Some(steps)
}

/// The base's dimensions in memory order, merged where a run of the view crosses from one to the next.
fn blocks(base: &Geometry, runs: &[Run], offset: usize) -> Option<Vec<Run>> {
    let block_of = |dim: usize| Run { count: base.shape[dim], step: base.strides[dim] };
    let mut blocks: Vec<_> = base.moving_dims().into_iter().map(block_of).collect();
    let mut at = 0;
    while let Some(&block) = blocks.get(at) {
        let is_aligned = runs_within(block, runs).all(|run| run.step.is_multiple_of(block.step));
        let reach: usize = runs_within(block, runs).map(|run| run.reach() / block.step).sum();
        let stays_inside = offset / block.step % block.count + reach < block.count;
        if is_aligned && stays_inside {
            at += 1;
            continue;
        }
        // Every run is aligned with the innermost block, whose step is 1.
        let outer = if is_aligned { at.checked_sub(1)? } else { at };
        let inner = blocks.remove(outer + 1);
        blocks[outer] = Run { count: blocks[outer].count * inner.count, step: inner.step };
        at = outer;
    }
    Some(blocks)
}

fn runs_within(block: Run, runs: &[Run]) -> impl Iterator<Item = &Run> {
    runs.iter().filter(move |run| (block.step..block.step * block.count).contains(&run.step))
}

/// Adds the steps that turn dimension `dim` of `shape` into one dimension for each of the nested `runs`.
fn select_runs(
    steps: &mut Vec<Step>,
    shape: &mut Vec<usize>,
    dim: usize,
    start: usize,
    runs: &[Run],
) -> Option<()> {
    let [outer, inner @ ..] = runs else {
        return select_runs(steps, shape, dim, start, &[Run { count: 1, step: 1 }]);
    };
    if inner.is_empty() {
        steps.push(Step::Slice { dim, start, run: *outer });
        shape[dim] = outer.count;
        return Some(());
    }
    // The dimension is cut into rows of the outer run's step, and the inner runs select within a row.
    let inner_reach: usize = inner.iter().map(|run| run.reach()).sum();
    if inner_reach >= outer.step {
        return None;
    }
    let aligned = start % outer.step;
    let start_in_row = if aligned + inner_reach < outer.step { aligned } else { 0 };
    let first = start - start_in_row;
    let length = outer.count * outer.step;
    steps.push(Step::Extend { dim, by: (first + length).saturating_sub(shape[dim]) });
    steps.push(Step::Slice { dim, start: first, run: Run { count: length, step: 1 } });
    shape.splice(dim..=dim, [outer.count, outer.step]);
    steps.push(Step::Reshape(shape.clone()));
    select_runs(steps, shape, dim + 1, start_in_row, inner)
}
