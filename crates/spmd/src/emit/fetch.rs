//! Fetches runs of a split dimension from the devices that hold them.

use std::ops::Range;

use meshloom_ir::{Builder, Scalar, Value};

use super::blocks::{Piece, Span, assemble};
use super::local::Split;
use crate::access::overlap;

/// Elements of a split dimension that one device wants, by their global indices.
pub(super) struct Run {
    /// The global index that belongs at the start of the device's buffer. It may be negative.
    pub(super) origin: i64,
    /// Those that lie outside the dimension are left out.
    pub(super) elements: Range<i64>,
}

/// Writes elements of `shard`'s split dimension over `buffer`. `wanted` gives the runs of the device
/// with an index in its group.
pub(super) fn fetch<Runs: IntoIterator<Item = Run>>(
    b: &mut Builder,
    shard: Value,
    split: &Split<'_>,
    buffer: Value,
    wanted: impl Fn(usize) -> Runs,
) -> Value {
    let shape = b.shape(shard).to_vec();
    let block = shape[split.dim];
    let mut pieces = Vec::new();
    for receiver in 0..split.axes.size() {
        for Run { origin, elements } in wanted(receiver) {
            let elements = overlap(&elements, &(0..split.size as i64));
            let mut next = elements.start as usize;
            // A run is cut at the borders of the senders' shards.
            while next < elements.end as usize {
                let source = next % block;
                let len = (block - source).min(elements.end as usize - next);
                let mut spans: Vec<_> = shape.iter().map(|&size| Span::new(0, 0, size)).collect();
                spans[split.dim] = Span::new(source, (next as i64 - origin) as usize, len);
                pieces.push(Piece { sender: next / block, receiver, spans });
                next += len;
            }
        }
    }
    let reason = format!("elements of dimension {} cross the borders of shards", split.dim);
    b.origin.reason = Some(reason.into());
    let result = assemble(b, shard, split.axes, pieces, buffer);
    b.origin.reason = None;
    result
}

/// A buffer of `fill` that is shaped like `shard`, but for one dimension.
pub(super) fn buffer_like(
    b: &mut Builder,
    shard: Value,
    dim: usize,
    len: usize,
    fill: Scalar,
) -> Value {
    let mut ty = b.ty(shard).clone();
    ty.shape[dim] = len;
    b.full(ty, fill)
}
