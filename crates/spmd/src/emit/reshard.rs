//! Emits the steps of a route.

use std::ops::Range;

use hashbrown::HashMap;
use meshloom_ir::{Builder, Collective, Direction, Op, Type, Value};
use meshloom_mesh::{Axes, Axis};
use meshloom_sharding::Sharding;

use super::blocks::{Piece, assemble};
use super::device::{collective, filler, offset, resize, window};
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
    if ty.elements() == 0
        || b.splat(x).is_some_and(|only| {
            only.float() == 0.0 && from.pending.is_empty() && !to.pending.is_empty()
        })
    {
        return b.full(ty.with_shape(to.padded_shape(&ty.shape)), 0);
    }
    let mut before = from.clone();
    for Step { kind, axes, after } in route(&ty.shape, from, to) {
        let shape = after.padded_shape(&ty.shape);
        let divisible = |b: &mut Builder, dim: usize| resize(b, x, dim, shape[dim] * axes.size());
        x = match kind {
            StepKind::Slice(dim) => {
                let (padded, start) = (divisible(b, dim), offset(b, &axes, shape[dim]));
                window(b, padded, dim, start, shape[dim])
            }
            StepKind::Collective(kind) => {
                let operand = match kind {
                    Collective::ReduceScatter(split) | Collective::AllToAll { split, .. } => {
                        divisible(b, split)
                    }
                    _ => x,
                };
                let received = collective(b, kind, &axes, operand);
                b.slice(received, &vec![0; shape.len()], &shape)
            }
            StepKind::Blocks => {
                let group = Axes::from(Axis::new(1, devices)).without(&after.pending);
                let blank = b.full(ty.with_shape(shape), filler(ty.dtype));
                assemble(b, x, &group, pieces(&ty.shape, &before, &after, &group), blank)
            }
            StepKind::MakePending => {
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
    let tile =
        |member: usize| from.dims.iter().map(|axes| axes.index(group.member(0, member))).collect();
    let mut holders: HashMap<Vec<usize>, Vec<usize>> = HashMap::new();
    (0..group.size()).for_each(|member| holders.entry(tile(member)).or_default().push(member));

    let (mut pieces, mut asked) = (Vec::new(), vec![0; group.size()]);
    for receiver in 0..group.size() {
        let wanted = to.region(shape, group.member(0, receiver));
        let touched = |(range, &block): (&Range<usize>, _)| match range.is_empty() {
            true => 0..0,
            false => range.start / block..range.end.div_ceil(block),
        };
        for tile in combinations(wanted.iter().zip(&block).map(touched)) {
            let by_load = |&&holder: &&usize| (holder != receiver, asked[holder]);
            let Some(&sender) = holders[&tile].iter().min_by_key(by_load) else { continue };
            asked[sender] += usize::from(sender != receiver);
            let mut piece = Piece { sender, receiver, ..Piece::default() };
            for ((range, index), block) in wanted.iter().zip(tile).zip(&block) {
                let start = range.start.max(index * block);
                piece.push_dim(
                    start - index * block,
                    start - range.start,
                    range.end.min((index + 1) * block) - start,
                );
            }
            pieces.push(piece);
        }
    }
    pieces
}

fn combinations(ranges: impl Iterator<Item = Range<usize>>) -> Vec<Vec<usize>> {
    ranges.fold(vec![Vec::new()], |heads, range| {
        heads
            .iter()
            .flat_map(|head| range.clone().map(move |last| [&head[..], &[last]].concat()))
            .collect()
    })
}
