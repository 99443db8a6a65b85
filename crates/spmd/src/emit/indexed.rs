//! Lookups and updates in a dimension that is split: each device serves the indices that it holds.

use meshloom_ir::FactorKind::{Indexed, Merge};
use meshloom_ir::{
    BinaryOp, Builder, Collective, DType, Direction, IndexDims, Reducer, Value, Values,
};

use super::device::with_each;
use super::local::{ShardedOp, Split};

impl<'a> ShardedOp<'a> {
    /// Devices that lack a row give zeros, so the result is a partial sum.
    pub(super) fn gather(self, b: &mut Builder, dims: &IndexDims, mut shards: Values) -> Value {
        let (_, indices) = shards.split_at_mut(1);
        let mut held = Vec::new();
        for IndexedSplit { index_tensor, split } in self.indexed_splits(dims) {
            let global = b.clamp(indices[index_tensor], 0, split.size - 1);
            indices[index_tensor] = to_local(b, global, &split);
            held.push(within(b, indices[index_tensor], split.block()));
        }
        // The result's first dimensions are those of the indices.
        let index_dims: Vec<_> = (0..b.ty(indices[0]).rank()).collect();
        let mut rows = b.copy(self.node, &shards)[0];
        for is_held in held {
            rows = keep_along(b, rows, is_held, &index_dims);
        }
        rows
    }

    /// Updates of other devices' rows are out of range here, and so dropped.
    pub(super) fn scatter(
        self,
        b: &mut Builder,
        dims: &IndexDims,
        combine: Option<Reducer>,
        mut shards: Values,
    ) -> Value {
        // The table and the updates come first.
        const FIRST_INDICES: usize = 2;
        let indices = &mut shards[FIRST_INDICES..];
        for IndexedSplit { index_tensor, split } in self.indexed_splits(dims) {
            indices[index_tensor] = to_local(b, indices[index_tensor], &split);
        }
        let axes = self.merged_axes(FIRST_INDICES);
        let Some(reducer) = combine.filter(|_| !axes.is_empty()) else {
            return b.copy(self.node, &shards)[0];
        };
        // The updates of a maximum or a minimum are split, so the tables are merged. Padding among
        // the updates is sent out of range.
        let nowhere = b.scalar(DType::I32, -1);
        indices[0] = self.mask(b, FIRST_INDICES, Merge, indices[0], nowhere);
        let table = b.copy(self.node, &shards)[0];
        self.exchange(b, Collective::AllReduce(reducer), &axes, table)
    }

    /// Each device gives the elements that it holds and zeros for the others: a partial sum.
    pub(super) fn dynamic_slice(self, b: &mut Builder, shards: &[Value]) -> Value {
        let (&table, starts) = shards.split_first().expect("a slice has a tensor");
        let wanted = self.local_shape();
        // The dimensions that are not split are sliced first, and the others taken whole.
        let mut shape = wanted.clone();
        for split in self.splits(0, Indexed) {
            shape[split.dim] = split.block();
        }
        let mut rows = b.dynamic_slice(table, starts, &shape);
        for split in self.splits(0, Indexed) {
            let len = wanted[split.dim];
            let start = b.clamp(starts[split.dim], 0, split.size - len);
            let start = to_local(b, start, &split);
            let run = take_run(b, rows, split.dim, start, len);
            rows = keep_along(b, run.elements, run.exists, &[split.dim]);
        }
        rows
    }

    /// Rewrites only a window of the shard as large as the update.
    pub(super) fn dynamic_update(self, b: &mut Builder, shards: &[Value]) -> Value {
        let &[table, mut update, ref starts @ ..] = shards else {
            unreachable!("an update has two tensors")
        };
        let mut starts = starts.to_vec();
        let mut overlaps = Vec::new();
        for split in self.splits(0, Indexed) {
            let len = b.shape(update)[split.dim];
            let start = b.clamp(starts[split.dim], 0, split.size - len);
            let start = to_local(b, start, &split);
            // The window is moved into the shard, and takes the part of the update that is over it.
            starts[split.dim] = b.clamp(start, 0, split.block().saturating_sub(len));
            let skipped = b.sub(starts[split.dim], start);
            let run = take_run(b, update, split.dim, skipped, len.min(split.block()));
            update = run.elements;
            overlaps.push(run);
        }
        let shape = b.shape(update).to_vec();
        for run in overlaps {
            let old = b.dynamic_slice(table, &starts, &shape);
            let is_updated = b.broadcast(run.exists, &shape, &[run.dim]);
            update = b.select(is_updated, update, old);
        }
        b.dynamic_update(table, update, &starts)
    }

    fn indexed_splits(self, dims: &IndexDims) -> impl Iterator<Item = IndexedSplit<'a>> {
        self.splits(0, Indexed).filter_map(|split| {
            let index_tensor = dims.indexed.iter().position(|&dim| dim == split.dim)?;
            Some(IndexedSplit { index_tensor, split })
        })
    }
}

/// A split dimension of a table that indices select in.
struct IndexedSplit<'a> {
    /// Which of the op's index tensors does.
    index_tensor: usize,
    split: Split<'a>,
}

/// Global indices as indices into this device's shard.
pub(super) fn to_local(b: &mut Builder, indices: Value, split: &Split<'_>) -> Value {
    let offset = split.offset(b);
    with_each(b, BinaryOp::Sub, indices, offset)
}

/// Whether each index is from 0 to below `size`. As unsigned, a negative one is huge.
fn within(b: &mut Builder, indices: Value, size: usize) -> Value {
    let unsigned = b.bitcast(indices, DType::U32);
    b.compare_scalar(Direction::Lt, unsigned, size)
}

/// Consecutive indices of a dimension, of which some may lie outside the tensor.
struct Run {
    dim: usize,
    elements: Value,
    /// For each index, whether it lies within.
    exists: Value,
}

/// `len` elements of a dimension from a scalar `start`.
fn take_run(b: &mut Builder, x: Value, dim: usize, start: Value, len: usize) -> Run {
    let steps = b.iota(&[len], 0);
    let indices = with_each(b, BinaryOp::Add, steps, start);
    let rows = b.take(x, dim, indices);
    let size = b.shape(x)[dim];
    Run { dim, elements: b.move_dim(rows, 0, dim), exists: within(b, indices, size) }
}

fn keep_along(b: &mut Builder, x: Value, keep: Value, dims: &[usize]) -> Value {
    let keep = b.broadcast_like(keep, x, dims);
    b.mask(keep, x, 0)
}
