//! Orders each rank's runs, sends and receives, and frees each slot after its last use.
//!
//! A first pass lists each rank's runs as the timetable has them, with a receive just before the first
//! run that needs a value of another rank. A second pass goes through each list backwards. It puts
//! each send right after the run that makes the value, and marks the last read of each slot.

use hashbrown::HashMap;
use meshloom_ir::{Graph, Value};
use meshloom_mesh::Mesh;

use super::assign::{Assignment, Home, When};
use super::tasks::{Piece, is_running_sum};
use crate::{Action, Argument, Kind, Port, Rank, Step, Timetable};

pub(super) struct Sequencer<'a> {
    graph: &'a Graph,
    assignment: &'a Assignment<'a>,
    /// For each value that a task gives, where it comes from.
    sources: HashMap<Value, Source>,
    ranks: Vec<RankSteps>,
    message_count: usize,
}

#[derive(Clone, Copy)]
struct Source {
    rank: usize,
    /// Whether there is one such value for each microbatch.
    per_microbatch: bool,
}

/// What a slot holds: a value of the whole program, for one microbatch if it differs between them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Instance {
    value: Value,
    microbatch: Option<usize>,
}

/// A rank after the first pass.
#[derive(Default)]
struct RankSteps {
    slots: HashMap<Instance, usize>,
    /// Its runs and receives.
    steps: Vec<Step>,
    /// By slot, the sends that other ranks' receives wait for.
    owed: HashMap<usize, Vec<OwedSend>>,
}

struct OwedSend {
    to: usize,
    message: usize,
}

impl<'a> Sequencer<'a> {
    /// Makes the first pass.
    pub(super) fn new(
        graph: &'a Graph,
        assignment: &'a Assignment<'a>,
        pieces: &[Piece],
        timetable: &Timetable,
    ) -> Self {
        let mut sources = HashMap::new();
        let mut task_of_part = HashMap::new();
        for (index, Piece { task, outputs, .. }) in pieces.iter().enumerate() {
            for &output in outputs {
                let per_microbatch = task.part.is_some() && !is_running_sum(graph, output);
                sources.insert(output, Source { rank: task.rank, per_microbatch });
            }
            if let Some(part) = task.part {
                task_of_part.insert(part, index);
            }
        }
        let ranks = timetable.actions().iter().map(|_| RankSteps::default()).collect();
        let mut sequencer = Self { graph, assignment, sources, ranks, message_count: 0 };

        for (rank, actions) in timetable.actions().iter().enumerate() {
            let tasks = || pieces.iter().enumerate().filter(|(_, piece)| piece.task.rank == rank);
            for (task, piece) in tasks() {
                if matches!(piece.when, When::Before { .. } | When::Reset) {
                    sequencer.add_run(task, piece, 0);
                }
            }
            for &Action { kind, stage, microbatch } in actions {
                // A schedule may split only some backward passes. The others then run both halves.
                let kinds: &[Kind] = match kind {
                    Kind::Backward => &[Kind::InputGradient, Kind::WeightGradient, Kind::Backward],
                    _ => &[kind],
                };
                for &kind in kinds {
                    if let Some(&task) = task_of_part.get(&(stage, kind)) {
                        sequencer.add_run(task, &pieces[task], microbatch);
                    }
                }
            }
            for (task, piece) in tasks() {
                if matches!(piece.when, When::After { .. }) {
                    sequencer.add_run(task, piece, 0);
                }
            }
        }
        sequencer
    }

    /// The ranks of `home`, each with its slot for an input or an output. An output that another rank
    /// makes is received at the end.
    pub(super) fn slots_at(&mut self, home: Home, value: Value) -> Vec<(usize, usize)> {
        let ranks = match home {
            Home::Rank(rank) => rank..rank + 1,
            Home::Everywhere => 0..self.ranks.len(),
        };
        let instance = Instance { value, microbatch: None };
        ranks.map(|rank| (rank, self.obtain(rank, instance))).collect()
    }

    /// Makes the second pass.
    pub(super) fn finish(self, meshes: Vec<Mesh>, outputs: &[Port]) -> Vec<Rank> {
        let mut live: Vec<_> =
            self.ranks.iter().map(|rank| vec![false; rank.slots.len()]).collect();
        for &(rank, slot) in outputs.iter().flat_map(|port| &port.slots) {
            live[rank][slot] = true;
        }
        let mut ranks = Vec::new();
        for ((rank, live), mesh) in self.ranks.into_iter().zip(live).zip(meshes) {
            ranks.push(Rank { mesh, slots: live.len(), steps: rank.with_sends(LiveSlots(live)) });
        }
        ranks
    }

    fn add_run(&mut self, task: usize, piece: &Piece, microbatch: usize) {
        let rank = piece.task.rank;
        let mut arguments = Vec::new();
        for &input in &piece.inputs {
            arguments.push(if self.graph.inputs().last() == Some(&input) {
                Argument::Microbatch(microbatch)
            } else {
                Argument::Keep(self.obtain(rank, self.instance(input, microbatch)))
            });
        }
        let mut results = Vec::new();
        for &output in &piece.outputs {
            let instance = self.instance(output, microbatch);
            results.push(self.ranks[rank].slot(instance));
        }
        self.ranks[rank].steps.push(Step::Run { task, arguments, results });
    }

    fn instance(&self, value: Value, microbatch: usize) -> Instance {
        let varies = self.sources.get(&value).is_some_and(|source| source.per_microbatch);
        Instance { value, microbatch: varies.then_some(microbatch) }
    }

    /// The slot in which `rank` has an instance, which it receives first if it must.
    fn obtain(&mut self, rank: usize, instance: Instance) -> usize {
        let from = match (self.sources.get(&instance.value), self.assignment.home(instance.value)) {
            (Some(source), _) => source.rank,
            (None, Home::Rank(home)) => home,
            (None, Home::Everywhere) => rank,
        };
        let is_here = from == rank || self.ranks[rank].slots.contains_key(&instance);
        let slot = self.ranks[rank].slot(instance);
        if !is_here {
            let message = self.message_count;
            self.message_count += 1;
            let sender = &mut self.ranks[from];
            let sent_slot = sender.slot(instance);
            sender.owed.entry(sent_slot).or_default().push(OwedSend { to: rank, message });
            let ty = self.graph.ty(instance.value).clone();
            self.ranks[rank].steps.push(Step::Receive { slot, ty, from, message });
        }
        slot
    }
}

impl RankSteps {
    fn slot(&mut self, instance: Instance) -> usize {
        let next = self.slots.len();
        *self.slots.entry(instance).or_insert(next)
    }

    /// Goes from the end to the start, to send each slot right after its last write, and to take it at
    /// its last read. `live` starts as the slots of the outputs.
    fn with_sends(mut self, mut live: LiveSlots) -> Vec<Step> {
        let mut reversed = Vec::new();
        for mut step in self.steps.into_iter().rev() {
            if let Step::Run { arguments, results, .. } = &mut step {
                for &slot in results.iter() {
                    for OwedSend { to, message } in self.owed.remove(&slot).unwrap_or_default() {
                        reversed.push(Step::Send { argument: live.read(slot), to, message });
                    }
                    live.write(slot);
                }
                for argument in arguments {
                    if let Argument::Keep(slot) = *argument {
                        *argument = live.read(slot);
                    }
                }
            }
            reversed.push(step);
        }
        // What no run writes is an input, such as a tied weight. It is sent before all else.
        let mut inputs = Vec::from_iter(self.owed);
        inputs.sort_unstable_by_key(|&(slot, _)| slot);
        for (slot, sends) in inputs {
            for OwedSend { to, message } in sends {
                reversed.push(Step::Send { argument: live.read(slot), to, message });
            }
        }
        reversed.reverse();
        reversed
    }
}

/// On the way backwards through the steps: for each slot, whether a later step reads what it holds.
struct LiveSlots(Vec<bool>);

impl LiveSlots {
    fn read(&mut self, slot: usize) -> Argument {
        let is_read_later = std::mem::replace(&mut self.0[slot], true);
        if is_read_later { Argument::Keep(slot) } else { Argument::Take(slot) }
    }

    fn write(&mut self, slot: usize) {
        self.0[slot] = false;
    }
}
