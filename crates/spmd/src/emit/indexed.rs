//! Lookups and updates in a dimension that is split: each device serves the indices that it holds.

use meshloom_ir::FactorKind::{Indexed, Merge};
use meshloom_ir::{
    BinaryOp, Builder, Collective, DType, Direction, IndexDims, Reducer, Value, Values,
};

use super::device::with_each;
use super::local::{Split, Task};

impl<'a> Task<'a> {
    /// Devices that lack a row give zeros, so the result is a pending sum.
    pub(super) fn gather(self, b: &mut Builder, dims: &IndexDims, mut x: Values) -> Value {
        let mut mine = Vec::new();
        for (slot, split) in self.indexed(dims) {
            let global = b.clamp(x[1 + slot], 0, split.size - 1);
            x[1 + slot] = to_local(b, global, &split);
            mine.push(within(b, x[1 + slot], split.block()));
        }
        let rows = b.copy(self.node, &x)[0];
        let outer: Vec<_> = (0..b.ty(x[1]).rank()).collect();
        mine.into_iter().fold(rows, |rows, mine| keep_along(b, rows, mine, &outer))
    }

    /// Updates of other devices' rows are out of range here, and so dropped.
    pub(super) fn scatter(
        self,
        b: &mut Builder,
        dims: &IndexDims,
        combine: Option<Reducer>,
        mut x: Values,
    ) -> Value {
        for (slot, split) in self.indexed(dims) {
            x[2 + slot] = to_local(b, x[2 + slot], &split);
        }
        let axes = self.merged_axes(2);
        let Some(reducer) = combine.filter(|_| !axes.is_empty()) else {
            return b.copy(self.node, &x)[0];
        };
        let nowhere = b.scalar(DType::I32, -1);
        x[2] = self.mask(b, 2, Merge, x[2], nowhere);
        let own = b.copy(self.node, &x)[0];
        self.exchange(b, Collective::AllReduce(reducer), &axes, own)
    }

    pub(super) fn dynamic_slice(self, b: &mut Builder, x: &[Value]) -> Value {
        let (wanted, mut shape) = (self.local_shape(), self.local_shape());
        self.splits(0, Indexed).for_each(|split| shape[split.dim] = split.block());
        let mut rows = b.dynamic_slice(x[0], &x[1..], &shape);
        for split in self.splits(0, Indexed) {
            let len = wanted[split.dim];
            let start = b.clamp(x[1 + split.dim], 0, split.size - len);
            let start = to_local(b, start, &split);
            let (taken, mine) = take_run(b, rows, split.dim, start, len);
            rows = keep_along(b, taken, mine, &[split.dim]);
        }
        rows
    }

    /// Rewrites only a window of the shard as large as the update.
    pub(super) fn dynamic_update(self, b: &mut Builder, x: &[Value]) -> Value {
        let (mut update, mut starts, mut changed) = (x[1], x[2..].to_vec(), Vec::new());
        for split in self.splits(0, Indexed) {
            let len = b.shape(update)[split.dim];
            let start = b.clamp(starts[split.dim], 0, split.size - len);
            let start = to_local(b, start, &split);
            starts[split.dim] = b.clamp(start, 0, split.block().saturating_sub(len));
            let skipped = b.sub(starts[split.dim], start);
            let (taken, mine) = take_run(b, update, split.dim, skipped, len.min(split.block()));
            update = taken;
            changed.push((split.dim, mine));
        }
        let shape = b.shape(update).to_vec();
        for (dim, mine) in changed {
            let (old, mine) =
                (b.dynamic_slice(x[0], &starts, &shape), b.broadcast(mine, &shape, &[dim]));
            update = b.select(mine, update, old);
        }
        b.dynamic_update(x[0], update, &starts)
    }

    /// The split dimensions that are indexed, each with the place of its index tensor.
    fn indexed(self, dims: &IndexDims) -> impl Iterator<Item = (usize, Split<'a>)> {
        let slot = |split: Split<'a>| {
            Some((dims.indexed.iter().position(|&dim| dim == split.dim)?, split))
        };
        self.splits(0, Indexed).filter_map(slot)
    }
}

pub(super) fn to_local(b: &mut Builder, indices: Value, split: &Split<'_>) -> Value {
    let offset = split.offset(b);
    with_each(b, BinaryOp::Sub, indices, offset)
}

fn within(b: &mut Builder, indices: Value, size: usize) -> Value {
    let unsigned = b.bitcast(indices, DType::U32);
    b.compare_scalar(Direction::Lt, unsigned, size)
}

/// `len` elements of a dimension from a scalar `start`, and which of them exist.
fn take_run(b: &mut Builder, x: Value, dim: usize, start: Value, len: usize) -> (Value, Value) {
    let steps = b.iota(&[len], 0);
    let indices = with_each(b, BinaryOp::Add, steps, start);
    let (rows, size) = (b.take(x, dim, indices), b.shape(x)[dim]);
    (b.move_dim(rows, 0, dim), within(b, indices, size))
}

fn keep_along(b: &mut Builder, x: Value, keep: Value, dims: &[usize]) -> Value {
    let keep = b.broadcast_like(keep, x, dims);
    b.mask(keep, x, 0)
}
