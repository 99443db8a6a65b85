//! Ops that give the same elements other global indices, so that some cross to other devices:
//! concatenations along a split dimension, and reshapes of an unevenly split one.

use std::collections::BTreeMap;
use std::ops::Range;

use meshloom_ir::{Builder, FactorsOfDims, Rule, Value};

use super::device::filler;
use super::fetch::{Run, buffer_like, fetch};
use super::local::{ShardedOp, Split};
use crate::access::overlap;

/// An operand of a concatenation: the elements from `start` of a split dimension of `size`.
pub(super) struct Part {
    pub(super) local: Value,
    pub(super) size: usize,
    pub(super) start: usize,
}

/// The tensor that some parts come from.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Source {
    shard: Value,
    size: usize,
}

/// Where one part is in its source.
struct Placed {
    elements: Range<i64>,
    /// An element's index in the source, less its index in the result.
    shift: i64,
}

/// A dimension, and the size that its shards have when they follow a factor.
struct Retiling<'a> {
    split: Split<'a>,
    block: usize,
}

impl<'a> ShardedOp<'a> {
    /// The parts of one tensor travel together, so that a rotation is a single permute.
    pub(super) fn concat(self, b: &mut Builder, parts: &[Part], dim: usize) -> Value {
        let mut sources = BTreeMap::<Source, Vec<Placed>>::new();
        let mut joined_so_far = 0;
        for (operand, part) in parts.iter().enumerate() {
            let start = part.start as i64;
            let len = self.operand(operand).shape[dim] as i64;
            let placed = Placed { elements: start..start + len, shift: start - joined_so_far };
            sources.entry(Source { shard: part.local, size: part.size }).or_default().push(placed);
            joined_so_far += len;
        }
        let ty = self.result().with_shape(self.local_shape());
        let block = ty.shape[dim] as i64;
        let mut joined = b.full(ty, filler(self.result().dtype));
        for (Source { shard, size }, parts) in sources {
            let split = Split { dim, axes: &self.strategy.factors[dim], size };
            joined = fetch(b, shard, &split, joined, |device| {
                parts.iter().map(move |part| {
                    let origin = device as i64 * block + part.shift;
                    Run { origin, elements: overlap(&part.elements, &(origin..origin + block)) }
                })
            });
        }
        joined
    }

    /// An unevenly split factor has other shards than a dimension of which it is the major part.
    /// Three heads of 4 on two devices are 8 and 4 elements, while 12 elements are 6 and 6. So data
    /// moves into the factor's shards before the reshape, and out of them after it.
    pub(super) fn reshape(self, b: &mut Builder, mut shard: Value) -> Value {
        for Retiling { split, block } in self.uneven(&self.rule.operands[0], &self.operand(0).shape)
        {
            shard = retile(b, shard, &split, block);
        }
        let afterwards = self.uneven(&self.rule.results[0], &self.result().shape);
        let mut shape = self.local_shape();
        for Retiling { split, block } in &afterwards {
            shape[split.dim] = *block;
        }
        shard = b.reshape(shard, &shape);
        for Retiling { split, .. } in &afterwards {
            shard = retile(b, shard, split, split.block());
        }
        shard
    }

    /// The dimensions of a tensor that have an unevenly split factor.
    fn uneven(self, dims: &FactorsOfDims, shape: &[usize]) -> Vec<Retiling<'a>> {
        let mut found = Vec::new();
        for (factor, axes) in self.strategy.divided() {
            let size = self.rule.factors[factor].size;
            if let Some(dim) = Rule::dim_of(dims, factor)
                && !size.is_multiple_of(axes.size())
            {
                let block = size.div_ceil(axes.size()) * (shape[dim] / size);
                found.push(Retiling { split: Split { dim, axes, size: shape[dim] }, block });
            }
        }
        found
    }
}

/// Cuts a dimension into blocks of another size.
fn retile(b: &mut Builder, shard: Value, split: &Split<'_>, block: usize) -> Value {
    if b.shape(shard)[split.dim] == block {
        return shard;
    }
    let buffer = buffer_like(b, shard, split.dim, block, filler(b.ty(shard).dtype));
    fetch(b, shard, split, buffer, |device| {
        let origin = (device * block) as i64;
        [Run { origin, elements: origin..origin + block as i64 }]
    })
}
