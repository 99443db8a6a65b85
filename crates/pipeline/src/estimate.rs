//! What a lowered step will take, by the cost model.

use hashbrown::HashMap;
use meshloom_mesh::{Axes, Axis, Target};
use meshloom_spmd::{Transfer, Work, peak_memory};

use crate::{Argument, Lowered, Step};

/// The estimated time, memory and traffic of a step. Figures for a device are the worst rank's.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Estimate {
    /// The seconds of a step, with the ranks' waiting.
    pub seconds: f64,
    /// The most bytes that a device holds.
    pub peak_bytes: u64,
    /// The rank of that device.
    pub fullest_rank: usize,
    /// The bytes of that device's inputs, such as weights and optimizer state.
    pub input_bytes: u64,
    /// The floating-point operations of a device's contractions.
    pub flops: f64,
    /// The bytes that a device sends.
    pub bytes_sent: f64,
    /// The collectives of all ranks, each with how often it runs in a step.
    pub collectives: Vec<(Transfer, usize)>,
    /// The bytes that one device of each rank sends to other ranks, added up.
    pub bytes_between_stages: f64,
}

/// One rank, part of the way through its steps.
#[derive(Default)]
struct Progress {
    done: usize,
    clock: f64,
    slots: Vec<u64>,
    held: u64,
    figures: Estimate,
}

impl Progress {
    fn store(&mut self, slot: usize, bytes: u64) {
        self.held = self.held + bytes - std::mem::replace(&mut self.slots[slot], bytes);
    }

    /// The bytes of an argument, whose slot is emptied if it is taken.
    fn read(&mut self, argument: Argument) -> u64 {
        let (Argument::Keep(slot) | Argument::Take(slot)) = argument else { return 0 };
        let bytes = self.slots[slot];
        if argument == Argument::Take(slot) {
            self.store(slot, 0);
        }
        bytes
    }
}

impl Lowered {
    /// Plays the ranks' steps against the cost model.
    pub fn estimate(&self, target: &Target) -> Estimate {
        let works: Vec<_> = self.tasks.iter().map(|task| Work::of(&task.graph, target)).collect();
        let costs: Vec<_> = works.iter().map(|work| (work.seconds(), work.bytes_sent())).collect();
        let temporaries: Vec<_> = self
            .tasks
            .iter()
            .map(|task| peak_memory(&task.graph, &task.aliases).temporaries)
            .collect();
        let mut ranks: Vec<_> = self
            .ranks
            .iter()
            .map(|rank| Progress { slots: vec![0; rank.slots], ..Progress::default() })
            .collect();
        for (rank, slot, bytes) in self
            .inputs
            .iter()
            .flat_map(|port| port.slots.iter().map(|&(rank, slot)| (rank, slot, port.shard_bytes)))
        {
            ranks[rank].store(slot, bytes);
            ranks[rank].figures.input_bytes = ranks[rank].held;
        }
        let link = target.link(&Axes::from(Axis::new(1, self.mesh.size())));
        let (mut runs, mut between, mut sent) = (vec![0; self.tasks.len()], 0.0, HashMap::new());
        // Each round takes every rank as far as the messages sent so far allow.
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for (own, rank) in ranks.iter_mut().zip(&self.ranks) {
                for step in &rank.steps[own.done..] {
                    match step {
                        Step::Run { task, arguments, results } => {
                            let graph = &self.tasks[*task].graph;
                            own.figures.peak_bytes =
                                own.figures.peak_bytes.max(own.held + temporaries[*task]);
                            arguments.iter().for_each(|&argument| _ = own.read(argument));
                            results.iter().zip(graph.outputs()).for_each(|(&slot, &value)| {
                                own.store(slot, graph.ty(value).bytes() as u64)
                            });
                            own.clock += costs[*task].0;
                            own.figures.bytes_sent += costs[*task].1;
                            own.figures.flops += works[*task].flops;
                            runs[*task] += 1;
                        }
                        Step::Send { argument, message, .. } => {
                            let bytes = own.read(*argument);
                            sent.insert(
                                *message,
                                (bytes, own.clock + link.latency + bytes as f64 / link.bandwidth),
                            );
                            own.figures.bytes_sent += bytes as f64;
                            between += bytes as f64;
                        }
                        Step::Receive { slot, message, .. } => {
                            let Some((bytes, arrival)) = sent.remove(message) else { break };
                            own.store(*slot, bytes);
                            own.clock = own.clock.max(arrival);
                        }
                    }
                    (own.done, moved) = (own.done + 1, true);
                }
            }
        }
        let most = |figure: fn(&Progress) -> f64| ranks.iter().map(figure).fold(0.0, f64::max);
        let fullest_rank =
            (0..ranks.len()).max_by_key(|&rank| ranks[rank].figures.peak_bytes).unwrap_or(0);
        let repeated = |(work, runs): (Work, usize)| {
            work.transfers.into_iter().map(move |transfer| (transfer, runs))
        };
        Estimate {
            seconds: most(|own| own.clock),
            flops: most(|own| own.figures.flops),
            bytes_sent: most(|own| own.figures.bytes_sent),
            collectives: works.into_iter().zip(runs).flat_map(repeated).collect(),
            bytes_between_stages: between,
            fullest_rank,
            ..ranks[fullest_rank].figures
        }
    }
}
