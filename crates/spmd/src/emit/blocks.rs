//! Moves arbitrary blocks between the devices of a group, by permutes.
//!
//! This one mechanism serves halos, shifts, uneven reshapes and the reshards that no single
//! collective covers. Only the elements that a device lacks are sent to it.

use std::cmp::Reverse;

use hashbrown::HashSet;
use meshloom_ir::{Builder, Collective, Direction, Padding, Value};
use meshloom_mesh::Axes;

use super::device::{block, collective, compare_index, lookup};

/// A block of one member's tensor, and its place in another's, or its own, result.
#[derive(Default)]
pub(super) struct Piece {
    pub(super) sender: usize,
    pub(super) receiver: usize,
    pub(super) dims: Vec<Span>,
}

#[derive(Clone, Copy)]
pub(super) struct Span {
    source: i64,
    target: i64,
    len: i64,
}

impl Piece {
    pub(super) fn push_dim(&mut self, source: usize, target: usize, len: usize) {
        self.dims.push(Span { source: source as i64, target: target as i64, len: len as i64 });
    }
}

/// Writes pieces of the members' `x` over `base`.
pub(super) fn assemble(
    b: &mut Builder,
    x: Value,
    axes: &Axes,
    pieces: Vec<Piece>,
    base: Value,
) -> Value {
    let (held, shape) = (b.shape(x).to_vec(), b.shape(base).to_vec());
    let rounds: Vec<_> =
        rounds(pieces).into_iter().map(|pieces| Round::new(pieces, &held)).collect();
    // A message can be larger than the piece in it, and so overhang the result's edges.
    let overhang = |dim: usize| {
        let placed =
            rounds.iter().flat_map(|round| round.pieces.iter().map(move |piece| (round, piece)));
        placed.fold(Padding::default(), |pad, (round, piece)| {
            let start = round.landing(piece, dim);
            Padding::edges(
                pad.low.max(-start),
                pad.high.max(start + round.shape[dim] as i64 - shape[dim] as i64),
            )
        })
    };
    let margins: Vec<_> = (0..shape.len()).map(overhang).collect();
    let mut result = b.pad(base, &margins, 0);
    for round in &rounds {
        result = round.deliver(b, x, axes, result, &margins);
    }
    b.slice(result, &margins.iter().map(|pad| pad.low as usize).collect::<Vec<_>>(), &shape)
}

/// Groups the pieces so that in each group a member sends at most one and receives at most one.
/// Those that stay where they are come first; the large ones travel together.
fn rounds(mut pieces: Vec<Piece>) -> Vec<Vec<Piece>> {
    pieces.sort_by_key(|piece| Reverse(piece.dims.iter().map(|span| span.len).product::<i64>()));
    let (own, foreign) = pieces.into_iter().partition(|piece| piece.sender == piece.receiver);
    let group = |pieces: Vec<Piece>| {
        let (mut rounds, mut busy) = (Vec::new(), HashSet::new());
        for piece in pieces {
            let ends = |round: usize| [(round, piece.sender, true), (round, piece.receiver, false)];
            let is_free = |&round: &usize| !ends(round).iter().any(|end| busy.contains(end));
            let round = (0..rounds.len()).find(is_free).unwrap_or(rounds.len());
            busy.extend(ends(round));
            rounds.resize_with(rounds.len().max(round + 1), Vec::new);
            rounds[round].push(piece);
        }
        rounds
    };
    [own, foreign].into_iter().flat_map(group).collect()
}

/// Pieces that travel in one permute, each in a message of the same shape.
struct Round<'a> {
    pieces: Vec<Piece>,
    shape: Vec<usize>,
    held: &'a [usize],
}

impl<'a> Round<'a> {
    fn new(pieces: Vec<Piece>, held: &'a [usize]) -> Self {
        let widest =
            |dim: usize| pieces.iter().map(|piece| piece.dims[dim].len as usize).max().unwrap_or(0);
        Self { shape: (0..held.len()).map(widest).collect(), pieces, held }
    }

    /// Where a piece starts within its message, which must lie within the sender's tensor.
    fn inset(&self, piece: &Piece, dim: usize) -> i64 {
        (piece.dims[dim].source - (self.held[dim] - self.shape[dim]) as i64).max(0)
    }

    /// Where a piece's message starts in the result.
    fn landing(&self, piece: &Piece, dim: usize) -> i64 {
        piece.dims[dim].target - self.inset(piece, dim)
    }

    fn deliver(
        &self,
        b: &mut Builder,
        x: Value,
        axes: &Axes,
        result: Value,
        margins: &[Padding],
    ) -> Value {
        // A scalar for each device, from the piece at whose `end` it is. The others get `idle`, or
        // without that the first piece's, which keeps the scalar a constant where it can be.
        let scalar = |b: &mut Builder,
                      end: fn(&Piece) -> usize,
                      idle: Option<i64>,
                      of: &dyn Fn(&Piece) -> i64| {
            let mut table = vec![idle.unwrap_or_else(|| of(&self.pieces[0])); axes.size()];
            self.pieces.iter().for_each(|piece| table[end(piece)] = of(piece));
            lookup(b, axes, &table)
        };
        let dims = 0..self.shape.len();
        let start = |dim: usize| {
            scalar(b, |p| p.sender, None, &|p| p.dims[dim].source - self.inset(p, dim))
        };
        let starts: Vec<_> = dims.clone().map(start).collect();
        let mut message = block(b, x, &starts, &self.shape);
        if self.pieces[0].sender != self.pieces[0].receiver && b.splat(x).is_none() {
            let mut pairs: Vec<_> =
                self.pieces.iter().map(|piece| (piece.sender, piece.receiver)).collect();
            pairs.sort_unstable();
            message = collective(b, Collective::Permute(pairs), axes, message);
        }

        let landing = |dim: usize| {
            scalar(b, |p| p.receiver, None, &|p| self.landing(p, dim) + margins[dim].low)
        };
        let landings: Vec<_> = dims.clone().map(landing).collect();
        let mut conditions = Vec::new();
        for dim in dims {
            let end = |piece: &Piece| self.inset(piece, dim) + piece.dims[dim].len;
            if self.pieces.iter().any(|piece| self.inset(piece, dim) > 0) {
                let inset = scalar(b, |p| p.receiver, None, &|p| self.inset(p, dim));
                conditions.push(compare_index(b, &self.shape, dim, Direction::Ge, inset));
            }
            let some_idle = dim == 0 && self.pieces.len() < axes.size();
            if some_idle || self.pieces.iter().any(|piece| end(piece) < self.shape[dim] as i64) {
                let end = scalar(b, |p| p.receiver, Some(0), &end);
                conditions.push(compare_index(b, &self.shape, dim, Direction::Lt, end));
            }
        }
        if let Some(in_piece) = conditions.into_iter().reduce(|all, next| b.and(all, next)) {
            let there = block(b, result, &landings, &self.shape);
            message = b.select(in_piece, message, there);
        }
        b.dynamic_update(result, message, &landings)
    }
}
