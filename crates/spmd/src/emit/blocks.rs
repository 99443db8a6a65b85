//! Moves arbitrary blocks between the devices of a group, by permutes.
//!
//! This one mechanism serves halos, shifts, uneven reshapes and the reshards that no single
//! collective covers. Only the elements that a device lacks are sent to it.
//!
//! In a permute, each device sends at most one message and receives at most one, and all messages
//! have one shape. So the blocks are sorted into rounds, by a greedy edge colouring. In a round, each
//! sender cuts out a message that contains its block, and each receiver writes only the block.
//! Where to cut and to write differs by device, and is looked up in small tables.

use std::cmp::Reverse;

use hashbrown::HashSet;
use meshloom_ir::{Builder, Collective, Direction, Padding, Value};
use meshloom_mesh::Axes;

use super::device::{collective, compare_index, lookup, slice_at};

/// A block of one member's tensor, and its place in another's result, or in its own.
pub(super) struct Piece {
    pub(super) sender: usize,
    pub(super) receiver: usize,
    /// By dimension.
    pub(super) spans: Vec<Span>,
}

/// A block along one dimension.
#[derive(Clone, Copy)]
pub(super) struct Span {
    /// Where it starts in the sender's tensor.
    source: i64,
    /// Where it starts in the receiver's result.
    target: i64,
    len: i64,
}

impl Span {
    pub(super) fn new(source: usize, target: usize, len: usize) -> Self {
        Self { source: source as i64, target: target as i64, len: len as i64 }
    }
}

impl Piece {
    fn stays(&self) -> bool {
        self.sender == self.receiver
    }
}

/// Writes pieces of the members' `shard` over `buffer`.
pub(super) fn assemble(
    b: &mut Builder,
    shard: Value,
    axes: &Axes,
    mut pieces: Vec<Piece>,
    buffer: Value,
) -> Value {
    let shard_shape = b.shape(shard).to_vec();
    let shape = b.shape(buffer).to_vec();
    // A round costs as much as its largest piece, so the large ones travel together.
    pieces.sort_by_key(|piece| Reverse(piece.spans.iter().map(|span| span.len).product::<i64>()));
    let (staying, moving) = pieces.into_iter().partition(Piece::stays);
    let rounds = into_rounds(staying).into_iter().chain(into_rounds(moving));
    let rounds: Vec<_> = rounds.map(|pieces| Round::new(pieces, &shard_shape, axes)).collect();

    // A message can be larger than the piece in it, and so overhang the result's edges.
    let mut margins = vec![Padding::default(); shape.len()];
    for round in &rounds {
        for piece in &round.pieces {
            for (dim, margin) in margins.iter_mut().enumerate() {
                let start = round.landing(piece, dim);
                margin.low = margin.low.max(-start);
                margin.high =
                    margin.high.max(start + round.message[dim] as i64 - shape[dim] as i64);
            }
        }
    }
    let mut result = b.pad(buffer, &margins, 0);
    for round in &rounds {
        let message = round.send(b, shard);
        result = round.receive(b, message, result, &margins);
    }
    let start: Vec<_> = margins.iter().map(|margin| margin.low as usize).collect();
    b.slice(result, &start, &shape)
}

/// Puts each piece into the first round in which its sender and its receiver are both free.
fn into_rounds(pieces: Vec<Piece>) -> Vec<Vec<Piece>> {
    let mut rounds: Vec<Vec<Piece>> = Vec::new();
    // By round.
    let mut senders: Vec<HashSet<usize>> = Vec::new();
    let mut receivers: Vec<HashSet<usize>> = Vec::new();
    for piece in pieces {
        let is_free = |&round: &usize| {
            !senders[round].contains(&piece.sender) && !receivers[round].contains(&piece.receiver)
        };
        let round = (0..rounds.len()).find(is_free).unwrap_or(rounds.len());
        if round == rounds.len() {
            rounds.push(Vec::new());
            senders.push(HashSet::new());
            receivers.push(HashSet::new());
        }
        senders[round].insert(piece.sender);
        receivers[round].insert(piece.receiver);
        rounds[round].push(piece);
    }
    rounds
}

/// Pieces that travel in one permute.
struct Round<'a> {
    pieces: Vec<Piece>,
    /// The shape of every message: the smallest that holds each piece.
    message: Vec<usize>,
    shard: &'a [usize],
    axes: &'a Axes,
}

impl<'a> Round<'a> {
    fn new(pieces: Vec<Piece>, shard: &'a [usize], axes: &'a Axes) -> Self {
        let longest = |dim: usize| {
            pieces.iter().map(|piece| piece.spans[dim].len as usize).max().unwrap_or(0)
        };
        Self { message: (0..shard.len()).map(longest).collect(), pieces, shard, axes }
    }

    /// Where a piece starts within its message. That is 0, unless the message would then reach past
    /// the end of the sender's shard.
    fn inset(&self, piece: &Piece, dim: usize) -> i64 {
        let last_start = (self.shard[dim] - self.message[dim]) as i64;
        (piece.spans[dim].source - last_start).max(0)
    }

    /// Where a piece ends within its message.
    fn end(&self, piece: &Piece, dim: usize) -> i64 {
        self.inset(piece, dim) + piece.spans[dim].len
    }

    /// Where a piece's message starts in the result.
    fn landing(&self, piece: &Piece, dim: usize) -> i64 {
        piece.spans[dim].target - self.inset(piece, dim)
    }

    /// Cuts out this device's message, and returns the one that it receives.
    fn send(&self, b: &mut Builder, shard: Value) -> Value {
        let mut starts = Vec::new();
        for dim in 0..self.message.len() {
            starts
                .push(self.of_sender(b, |piece| piece.spans[dim].source - self.inset(piece, dim)));
        }
        let message = slice_at(b, shard, &starts, &self.message);
        // One number everywhere is the same on every device.
        if self.pieces[0].stays() || b.splat(shard).is_some() {
            return message;
        }
        let mut pairs: Vec<_> =
            self.pieces.iter().map(|piece| (piece.sender, piece.receiver)).collect();
        pairs.sort_unstable();
        collective(b, Collective::Permute(pairs), self.axes, message)
    }

    /// Writes the piece within `message` into `result`, which has `margins`.
    fn receive(
        &self,
        b: &mut Builder,
        mut message: Value,
        result: Value,
        margins: &[Padding],
    ) -> Value {
        let mut landings = Vec::new();
        for (dim, margin) in margins.iter().enumerate() {
            landings.push(self.of_receiver(b, |piece| self.landing(piece, dim) + margin.low));
        }
        let mut conditions = Vec::new();
        for (dim, &len) in self.message.iter().enumerate() {
            if self.pieces.iter().any(|piece| self.inset(piece, dim) > 0) {
                let inset = self.of_receiver(b, |piece| self.inset(piece, dim));
                conditions.push(compare_index(b, &self.message, dim, Direction::Ge, inset));
            }
            // A device that receives nothing has a piece that ends at 0. One dimension can say so.
            let some_are_idle = dim == 0 && self.pieces.len() < self.axes.size();
            if some_are_idle || self.pieces.iter().any(|piece| self.end(piece, dim) < len as i64) {
                let end = self.table(b, 0, |piece| piece.receiver, |piece| self.end(piece, dim));
                conditions.push(compare_index(b, &self.message, dim, Direction::Lt, end));
            }
        }
        if let Some(is_piece) = conditions.into_iter().reduce(|all, next| b.and(all, next)) {
            let there = slice_at(b, result, &landings, &self.message);
            message = b.select(is_piece, message, there);
        }
        b.dynamic_update(result, message, &landings)
    }

    /// A number of the piece that this device sends. A device without one gets the first piece's,
    /// which keeps the number a constant if all pieces agree.
    fn of_sender(&self, b: &mut Builder, number: impl Fn(&Piece) -> i64) -> Value {
        self.table(b, number(&self.pieces[0]), |piece| piece.sender, number)
    }

    /// Likewise, of the piece that it receives.
    fn of_receiver(&self, b: &mut Builder, number: impl Fn(&Piece) -> i64) -> Value {
        self.table(b, number(&self.pieces[0]), |piece| piece.receiver, number)
    }

    /// A scalar that is each piece's `number` on its `device`, and `idle` on the others.
    fn table(
        &self,
        b: &mut Builder,
        idle: i64,
        device: fn(&Piece) -> usize,
        number: impl Fn(&Piece) -> i64,
    ) -> Value {
        let mut table = vec![idle; self.axes.size()];
        for piece in &self.pieces {
            table[device(piece)] = number(piece);
        }
        lookup(b, self.axes, &table)
    }
}
