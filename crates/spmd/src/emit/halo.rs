//! Ops whose parts need elements of their neighbours.

use std::collections::BTreeMap;
use std::ops::Range;

use meshloom_ir::FactorKind::{Exchange, Sum};
use meshloom_ir::{
    BinaryOp, Builder, DType, Direction, Op, Padding, Reducer, Rule, Scalar, Value, Values,
    WindowDim,
};

use super::blocks::{Piece, assemble};
use super::device::{filler, lookup, window};
use super::local::{Split, Task};
use crate::access::{Access, overlap};

/// An operand of a concatenation: the elements from `start` of a split dimension of `size`.
pub(super) struct Part {
    pub(super) local: Value,
    pub(super) size: usize,
    pub(super) start: usize,
}

impl Task<'_> {
    /// Each device fetches what its windows cover, and then runs the op without outer padding.
    pub(super) fn sliding(self, b: &mut Builder, mut x: Values) -> Values {
        let mut op = self.node.op.resized(&self.local_shape());
        let tensors = self.node.results.len();
        for operand in 0..tensors {
            let dtype = self.operand(operand).dtype;
            let fill = match self.node.op {
                Op::Pad(_) | Op::ReduceWindow { reducer: Reducer::Region, .. } => {
                    x[tensors + operand]
                }
                Op::ReduceWindow { reducer, .. } => b.scalar(dtype, reducer.identity(dtype)),
                _ => b.scalar(dtype, 0),
            };
            for split in self.splits(operand, Exchange).chain(self.splits(operand, Sum)) {
                let Some(access) = self.access(operand, split.dim) else { continue };
                let (fetched, padding) = covered(b, x[operand], &split, &access, fill);
                x[operand] = fetched;
                match &mut op {
                    Op::Slice { start, .. } => start[split.dim] = 0,
                    Op::Pad(all) => all[split.dim] = padding,
                    Op::ReduceWindow { window, .. } => window[split.dim].padding = padding,
                    Op::Conv { window, .. } => {
                        let size = b.shape(x[1])[split.dim - 1];
                        window[split.dim - 1] =
                            WindowDim { size, padding, ..window[split.dim - 1] };
                    }
                    _ => {}
                }
            }
        }
        b.node(op, &x, self.node.regions.clone())
    }

    /// The parts of one tensor travel together, so that a rotation is a single permute.
    pub(super) fn concat(self, b: &mut Builder, parts: &[Part], dim: usize) -> Value {
        let mut joined =
            b.full(self.result().with_shape(self.local_shape()), filler(self.result().dtype));
        let (block, mut before) = (b.shape(joined)[dim] as i64, 0);
        // For each tensor, its parts' elements, and the index in it at which the result would start.
        let mut sources = BTreeMap::<_, Vec<_>>::new();
        for (operand, &Part { local, size, start }) in parts.iter().enumerate() {
            let (start, len) = (start as i64, self.operand(operand).shape[dim] as i64);
            sources.entry((local, size)).or_default().push((start - before, start..start + len));
            before += len;
        }
        for ((local, size), runs) in sources {
            let split = Split { dim, axes: &self.strategy.factors[dim], size };
            joined = fetch(b, local, &split, joined, |index| {
                runs.iter().map(move |(shift, elements)| {
                    let origin = index as i64 * block + shift;
                    (origin, overlap(elements, &(origin..origin + block)))
                })
            });
        }
        joined
    }

    /// An unevenly split factor has other shards than the dimensions that it is the major part of,
    /// so data moves into the factor's shards before the reshape, and out of them after it.
    pub(super) fn reshape(self, b: &mut Builder, mut x: Value) -> Value {
        let uneven = |dims, shape: &[usize]| {
            let splits = self.strategy.divided().filter_map(|(factor, axes)| {
                let (dim, size) = (Rule::dim_of(dims, factor)?, self.rule.factors[factor].size);
                let block = size.div_ceil(axes.size()) * (shape[dim] / size);
                (!size.is_multiple_of(axes.size()))
                    .then_some((Split { dim, axes, size: shape[dim] }, block))
            });
            splits.collect::<Vec<_>>()
        };
        for (split, block) in uneven(&self.rule.operands[0], &self.operand(0).shape) {
            x = retile(b, x, &split, block);
        }
        let (after, mut shape) =
            (uneven(&self.rule.results[0], &self.result().shape), self.local_shape());
        after.iter().for_each(|(split, block)| shape[split.dim] = *block);
        x = b.reshape(x, &shape);
        after.iter().fold(x, |x, (split, _)| retile(b, x, split, split.block()))
    }

    /// Each device computes every window that touches its shard, and keeps what lands there.
    pub(super) fn select_and_scatter(
        self,
        b: &mut Builder,
        windows: &[WindowDim],
        select: Direction,
        x: &[Value],
    ) -> Value {
        let (mut x, mut source, mut windows) = (x[0], x[1], windows.to_vec());
        let dtype = self.operand(0).dtype;
        let (keep, sign) = if matches!(select, Direction::Ge | Direction::Gt) {
            (BinaryOp::Max, -1.0)
        } else {
            (BinaryOp::Min, 1.0)
        };
        if self.splits(0, Exchange).any(|split| windows[split.dim].padding != Padding::default()) {
            // Padding becomes an infinity that never wins, so no real element may be that.
            x = b.with_scalar(keep, x, sign * largest(dtype));
        }
        let mut crops = Vec::new();
        for (split, of_source) in self.splits(0, Exchange).zip(self.splits(1, Exchange)) {
            let own = &mut windows[split.dim];
            let (block, stride, reach) =
                (split.block() as i64, own.stride as i64, own.span() as i64);
            let low = std::mem::take(&mut own.padding).low;
            let touching = |index: usize| {
                let start = index as i64 * block + low;
                (start - reach).div_euclid(stride) + 1..(start + block - 1).div_euclid(stride) + 1
            };
            let parts = 0..split.axes.size();
            // Windows that lie apart may leave the start of a shard uncovered.
            let first = |index: usize| {
                touching(index).start.min((index as i64 * block + low).div_euclid(stride))
            };
            let inset = |index: usize| index as i64 * block + low - first(index) * stride;
            let len = |i: usize| {
                ((touching(i).end - first(i) - 1) * stride + reach).max(inset(i) + block)
            };
            let len = parts.clone().map(len).max().unwrap_or(0).max(reach);

            let blank = blank_like(b, source, split.dim, own.count(len as usize), 0.into());
            source = fetch(b, source, &of_source, blank, |index| [(first(index), touching(index))]);
            let blank = blank_like(b, x, split.dim, len as usize, (sign * f64::INFINITY).into());
            x = fetch(b, x, &split, blank, |index| {
                let read = touching(index).start * stride - low
                    ..(touching(index).end - 1) * stride + reach - low;
                [(first(index) * stride - low, read)]
            });
            crops.push((
                split.dim,
                lookup(b, split.axes, &parts.map(inset).collect::<Vec<_>>()),
                split.block(),
            ));
        }
        let spread = b.op(Op::SelectAndScatter { window: windows, select }, &[x, source]);
        crops.into_iter().fold(spread, |x, (dim, start, len)| window(b, x, dim, start, len))
    }

    fn access(self, operand: usize, dim: usize) -> Option<Access> {
        let operands: Vec<_> = (0..self.node.operands.len()).map(|i| self.operand(i)).collect();
        Access::of(&self.node.op, &operands, self.result(), operand, dim)
    }
}

fn largest(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 65504.0,
        DType::BF16 => f32::from_bits(0x7F7F_0000).into(),
        DType::F32 => f32::MAX.into(),
        _ => f64::MAX,
    }
}

/// The elements that this device's windows cover, and the padding that lines them up.
fn covered(
    b: &mut Builder,
    x: Value,
    split: &Split<'_>,
    access: &Access,
    fill: Value,
) -> (Value, Padding) {
    let (parts, interior) = (split.axes.size(), access.window.padding.interior);
    let (reach, step) = (access.reach(access.count.div_ceil(parts)), interior as i64 + 1);
    let first = |index| access.element_from(access.start(index, parts));
    // With base dilation, a device's windows may begin in a hole.
    let holes: Vec<_> =
        (0..parts).map(|index| first(index) * step - access.start(index, parts)).collect();
    let len = holes.iter().map(|holes| access.element_from(reach - holes)).fold(1, i64::max);

    let mut shape = b.shape(x).to_vec();
    shape[split.dim] = len as usize;
    let blank = b.broadcast(fill, &shape, &[]);
    let rows = fetch(b, x, split, blank, |index| [(first(index), access.needed(index, parts))]);
    let dilated = (len - 1) * step + 1;
    if holes.iter().all(|&own| own == holes[0]) {
        return (rows, Padding { low: holes[0], high: reach - holes[0] - dilated, interior });
    }
    let mut padding = vec![Padding::default(); shape.len()];
    padding[split.dim] = Padding { low: step - 1, high: (reach - dilated).max(0), interior };
    let padded = b.op(Op::Pad(padding), &[rows, fill]);
    let start =
        lookup(b, split.axes, &holes.iter().map(|holes| step - 1 - holes).collect::<Vec<_>>());
    (window(b, padded, split.dim, start, reach as usize), Padding::default())
}

/// Cuts a dimension into blocks of another size.
fn retile(b: &mut Builder, x: Value, split: &Split<'_>, block: usize) -> Value {
    if b.shape(x)[split.dim] == block {
        return x;
    }
    let blank = blank_like(b, x, split.dim, block, filler(b.ty(x).dtype));
    let start = |index: usize| (index * block) as i64;
    fetch(b, x, split, blank, |index| [(start(index), start(index)..start(index + 1))])
}

fn blank_like(b: &mut Builder, x: Value, dim: usize, len: usize, fill: Scalar) -> Value {
    let mut ty = b.ty(x).clone();
    ty.shape[dim] = len;
    b.full(ty, fill)
}

/// Writes elements of a split dimension over `base`. For each device, `wanted` gives runs: the
/// global index of the start of `base`, and the indices to fetch, of which those that exist are.
fn fetch<Runs: IntoIterator<Item = (i64, Range<i64>)>>(
    b: &mut Builder,
    x: Value,
    split: &Split<'_>,
    base: Value,
    wanted: impl Fn(usize) -> Runs,
) -> Value {
    let shape = b.shape(x).to_vec();
    let (block, mut pieces) = (shape[split.dim], Vec::new());
    let runs = |receiver| wanted(receiver).into_iter().map(move |run| (receiver, run));
    for (receiver, (origin, needed)) in (0..split.axes.size()).flat_map(runs) {
        let needed = overlap(&needed, &(0..split.size as i64));
        let (mut at, end) = (needed.start as usize, needed.end as usize);
        while at < end {
            let (sender, len) = (at / block, (block - at % block).min(end - at));
            let mut piece = Piece { sender, receiver, ..Piece::default() };
            for (dim, &size) in shape.iter().enumerate() {
                match dim == split.dim {
                    true => piece.push_dim(at % block, (at as i64 - origin) as usize, len),
                    false => piece.push_dim(0, 0, size),
                }
            }
            pieces.push(piece);
            at += len;
        }
    }
    b.origin.reason =
        Some(format!("elements of dimension {} cross the borders of shards", split.dim).into());
    let result = assemble(b, x, split.axes, pieces, base);
    b.origin.reason = None;
    result
}
