//! Emits the steps of a route.

use std::ops::Range;

use hashbrown::HashMap;
use meshloom_ir::{Builder, Collective, Direction, Op, Scalar, Type, Value};
use meshloom_mesh::{Axes, Axis};
use meshloom_sharding::Sharding;

use super::blocks::{Piece, Span, assemble};
use super::device::{collective, dynamic_narrow, filler, offset, resize};
use crate::route::{Step, StepKind, route};

/// Takes the shard `x` of a tensor of type `ty` from one layout to another.
pub(super) fn reshard(
    b: &mut Builder,
    mut x: Value,
    ty: &Type,
    from: &Sharding,
    to: &Sharding,
    devices: usize,
) -> Value {
    if from == to {
        return x;
    }
    // Zeros are their own partial sums.
    let becomes_partial = from.pending.is_empty() && !to.pending.is_empty();
    let is_zero = b.splat(x).is_some_and(|only| only.float() == 0.0);
    if ty.elements() == 0 || (is_zero && becomes_partial) {
        return b.full(ty.with_shape(to.padded_shape(&ty.shape)), 0);
    }
    let mut before = from.clone();
    for Step { kind, axes, after } in route(&ty.shape, from, to) {
        let shape = after.padded_shape(&ty.shape);
        // Pads a dimension, so that it can be cut into equal shards.
        let divisible =
            |b: &mut Builder, dim: usize, fill| resize(b, x, dim, shape[dim] * axes.size(), fill);
        x = match kind {
            StepKind::Slice(dim) => {
                let padded = divisible(b, dim, filler(ty.dtype));
                let start = offset(b, &axes, shape[dim]);
                dynamic_narrow(b, padded, dim, start, shape[dim])
            }
            StepKind::Collective(kind) => {
                let operand = match kind {
                    // Zeros, which a backend can leave out of the sums.
                    Collective::ReduceScatter(dim) => divisible(b, dim, Scalar::Int(0)),
                    Collective::AllToAll { split, .. } => divisible(b, split, filler(ty.dtype)),
                    _ => x,
                };
                let received = collective(b, kind, &axes, operand);
                // A dimension that has been gathered drops its padding.
                b.slice(received, &vec![0; shape.len()], &shape)
            }
            StepKind::Blocks => {
                let group = Axes::from(Axis::new(1, devices)).without(&after.pending);
                let blank = b.full(ty.with_shape(shape), filler(ty.dtype));
                assemble(b, x, &group, pieces(&ty.shape, &before, &after, &group), blank)
            }
            StepKind::MakePartial => {
                let index = b.op(Op::AxisIndex(axes), &[]);
                let first = b.compare_scalar(Direction::Eq, index, 0);
                let first = b.broadcast_like(first, x, &[]);
                b.mask(first, x, 0)
            }
        };
        before = after;
    }
    x
}

/// Where old and new shards overlap. A device serves itself if it can, and else asks the holder that
/// has been asked least.
fn pieces(shape: &[usize], from: &Sharding, to: &Sharding, group: &Axes) -> Vec<Piece> {
    let block = from.padded_shape(shape);
    // A tile is an old shard, named by its index along each dimension. Its replicas hold it.
    let mut holders: HashMap<Vec<usize>, Vec<usize>> = HashMap::new();
    for member in 0..group.size() {
        let tile = from.dims.iter().map(|axes| axes.index(group.member(0, member))).collect();
        holders.entry(tile).or_default().push(member);
    }

    let mut pieces = Vec::new();
    let mut times_asked = vec![0; group.size()];
    for receiver in 0..group.size() {
        let wanted = to.region(shape, group.member(0, receiver));
        for tile in tiles_under(&wanted, &block) {
            let preference = |&&holder: &&usize| (holder != receiver, times_asked[holder]);
            let sender =
                *holders[&tile].iter().min_by_key(preference).expect("a tile has a holder");
            if sender != receiver {
                times_asked[sender] += 1;
            }
            let mut spans = Vec::new();
            for (dim, range) in wanted.iter().enumerate() {
                let tile_start = tile[dim] * block[dim];
                let start = range.start.max(tile_start);
                let end = range.end.min(tile_start + block[dim]);
                spans.push(Span::new(start - tile_start, start - range.start, end - start));
            }
            pieces.push(Piece { sender, receiver, spans });
        }
    }
    pieces
}

/// The tiles of the shape `block` that a region overlaps, in row-major order.
fn tiles_under(region: &[Range<usize>], block: &[usize]) -> Vec<Vec<usize>> {
    if region.iter().any(Range::is_empty) {
        return Vec::new();
    }
    let mut tiles = vec![Vec::new()];
    for (range, &size) in region.iter().zip(block) {
        let mut longer = Vec::new();
        for tile in &tiles {
            for index in range.start / size..range.end.div_ceil(size) {
                longer.push([&tile[..], &[index]].concat());
            }
        }
        tiles = longer;
    }
    tiles
}
