//! Orders each rank's runs, sends and receives, and frees each slot after its last use.

use hashbrown::HashMap;
use meshloom_ir::{Graph, Op, Value};

use super::assign::{Assignment, Home, When};
use super::tasks::Piece;
use crate::{Action, Argument, Kind, Port, Step, Timetable};

/// A value of the whole program, for one microbatch if it differs between them.
type Item = (Value, Option<usize>);

pub(super) struct Sequencer<'a> {
    graph: &'a Graph,
    assignment: &'a Assignment<'a>,
    /// For each value that a task gives, that task's rank, and whether it runs for each microbatch.
    makers: HashMap<Value, (usize, bool)>,
    ranks: Vec<Lane>,
    messages: usize,
}

#[derive(Default)]
struct Lane {
    slots: HashMap<Item, usize>,
    steps: Vec<Step>,
    /// The slots that other ranks need, each with those ranks and the messages' numbers.
    wanted: HashMap<usize, Vec<(usize, usize)>>,
}

impl Lane {
    fn slot(&mut self, item: Item) -> usize {
        let next = self.slots.len();
        *self.slots.entry(item).or_insert(next)
    }
}

impl<'a> Sequencer<'a> {
    pub(super) fn new(
        graph: &'a Graph,
        assignment: &'a Assignment<'a>,
        pieces: &[Piece],
        timetable: &Timetable,
    ) -> Self {
        let is_sum =
            |value: Value| graph.producer(value).is_some_and(|node| node.op == Op::Accumulate);
        let made = pieces.iter().flat_map(|piece| {
            piece.gives.iter().map(move |&value| {
                (value, (piece.task.rank, piece.task.part.is_some() && !is_sum(value)))
            })
        });
        let ranks = timetable.actions().iter().map(|_| Lane::default()).collect();
        let mut this = Self { graph, assignment, makers: made.collect(), ranks, messages: 0 };
        let by_part: HashMap<_, _> = pieces
            .iter()
            .enumerate()
            .filter_map(|(at, piece)| Some((piece.task.part?, at)))
            .collect();
        for (rank, actions) in timetable.actions().iter().enumerate() {
            let once = |after: bool| {
                let own = pieces
                    .iter()
                    .enumerate()
                    .filter(move |(_, piece)| piece.task.rank == rank && piece.task.part.is_none());
                own.filter(move |(_, piece)| matches!(piece.when, When::After(_)) == after)
                    .map(|(at, _)| (at, 0))
            };
            let each = actions.iter().flat_map(|&Action { kind, stage, microbatch }| {
                let halves: &[_] = if kind == Kind::Backward {
                    &[Kind::InputGradient, Kind::WeightGradient]
                } else {
                    &[]
                };
                let tasks = halves
                    .iter()
                    .copied()
                    .chain([kind])
                    .filter_map(|kind| by_part.get(&(stage, kind)));
                tasks.map(|&at| (at, microbatch)).collect::<Vec<_>>()
            });
            once(false)
                .chain(each)
                .chain(once(true))
                .for_each(|(at, microbatch)| this.run(at, &pieces[at], microbatch));
        }
        this
    }

    fn run(&mut self, task: usize, piece: &Piece, microbatch: usize) {
        let rank = piece.task.rank;
        let argument = |&value: &Value| match Some(&value) == self.graph.inputs().last() {
            true => Argument::Microbatch(microbatch),
            false => Argument::Keep(self.obtain(rank, self.item(value, microbatch))),
        };
        let arguments = piece.takes.iter().map(argument).collect();
        let items: Vec<_> = piece.gives.iter().map(|&value| self.item(value, microbatch)).collect();
        let results = items.into_iter().map(|item| self.ranks[rank].slot(item)).collect();
        self.ranks[rank].steps.push(Step::Run { task, arguments, results });
    }

    fn item(&self, value: Value, microbatch: usize) -> Item {
        (value, self.makers.get(&value).is_some_and(|maker| maker.1).then_some(microbatch))
    }

    /// The slot in which `rank` has an item, which it receives first if it must.
    fn obtain(&mut self, rank: usize, item: Item) -> usize {
        let source = match (self.makers.get(&item.0), self.assignment.home(item.0)) {
            (Some(&(maker, _)), _) | (None, Home::Rank(maker)) => maker,
            (None, Home::Everywhere) => rank,
        };
        let known = self.ranks[rank].slots.contains_key(&item);
        let slot = self.ranks[rank].slot(item);
        if source != rank && !known {
            let theirs = self.ranks[source].slot(item);
            self.ranks[source].wanted.entry(theirs).or_default().push((rank, self.messages));
            let (ty, message) = (self.graph.ty(item.0).clone(), self.messages);
            self.ranks[rank].steps.push(Step::Receive { slot, ty, from: source, message });
            self.messages += 1;
        }
        slot
    }

    /// Brings an output to its home, and returns its slots there.
    pub(super) fn deliver(&mut self, index: usize) -> Vec<(usize, usize)> {
        let homes = self.ranks_of(self.assignment.outputs[index]);
        homes.map(|rank| (rank, self.obtain(rank, (self.graph.outputs()[index], None)))).collect()
    }

    /// The slots in which the ranks expect an input.
    pub(super) fn slots_of(&mut self, input: Value) -> Vec<(usize, usize)> {
        self.ranks_of(self.assignment.home(input))
            .map(|rank| (rank, self.ranks[rank].slot((input, None))))
            .collect()
    }

    fn ranks_of(&self, home: Home) -> std::ops::Range<usize> {
        match home {
            Home::Rank(rank) => rank..rank + 1,
            Home::Everywhere => 0..self.ranks.len(),
        }
    }

    /// For each rank, its number of slots and its steps.
    pub(super) fn finish(self, outputs: &[Port]) -> Vec<(usize, Vec<Step>)> {
        let finish = |(rank, lane): (usize, Lane)| {
            let mut needed = vec![false; lane.slots.len()];
            outputs
                .iter()
                .flat_map(|port| &port.slots)
                .filter(|own| own.0 == rank)
                .for_each(|own| needed[own.1] = true);
            (needed.len(), backwards(lane, needed))
        };
        self.ranks.into_iter().enumerate().map(finish).collect()
    }
}

/// Goes from the end to the start, to send each slot right after its last write, and to take it at
/// its last read. `needed` says which slots are read after the end.
fn backwards(mut lane: Lane, mut needed: Vec<bool>) -> Vec<Step> {
    let read = |needed: &mut [bool], slot: usize| match std::mem::replace(&mut needed[slot], true) {
        true => Argument::Keep(slot),
        false => Argument::Take(slot),
    };
    let mut steps = Vec::new();
    let send =
        |steps: &mut Vec<Step>, needed: &mut [bool], slot: usize, readers: Vec<(usize, usize)>| {
            steps.extend(readers.into_iter().map(|(to, message)| Step::Send {
                argument: read(needed, slot),
                to,
                message,
            }));
        };
    for mut step in lane.steps.into_iter().rev() {
        if let Step::Run { arguments, results, .. } = &mut step {
            for &slot in results.iter() {
                send(&mut steps, &mut needed, slot, lane.wanted.remove(&slot).unwrap_or_default());
                needed[slot] = false;
            }
            for argument in arguments {
                if let Argument::Keep(slot) = *argument {
                    *argument = read(&mut needed, slot);
                }
            }
        }
        steps.push(step);
    }
    let mut inputs: Vec<_> = lane.wanted.into_iter().collect();
    inputs.sort_unstable();
    inputs.into_iter().for_each(|(slot, readers)| send(&mut steps, &mut needed, slot, readers));
    steps.reverse();
    steps
}
