//! The search. Within a family, the partitioner's solver chooses the layouts at a price on memory,
//! which rises until the plan fits. Only the most promising plans are compiled and estimated in full.

use meshloom_ir::Graph;
use meshloom_mesh::{Mesh, MeshShape};
use meshloom_pipeline::{Expanded, Job, Lowered};
use meshloom_spmd::{Freedom, Request, Score, explore};

use crate::families::{Family, ladders};
use crate::{Error, Result};

/// The prices on memory, as the times that a held byte could be sent over the fast links instead.
/// The first only breaks ties, and the last gives up any time for memory.
const PRICES: [f64; 5] = [1e-4, 0.1, 1.0, 10.0, 1e4];
/// The most plans of one family that are compiled.
const COMPILED: usize = 3;
/// How far a score may be off: plans that it puts this far past the limit or the best still count.
const MEMORY_DOUBT: f64 = 1.25;
const TIME_DOUBT: f64 = 1.02;

/// What the search may change, and what it must meet.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The most bytes that a device may hold. Without it, the search aims for the target's memory,
    /// and gives its leanest plan if nothing fits in that.
    pub memory_limit: Option<u64>,
    /// Whether it may arrange the mesh's devices along other axes.
    pub reshape_mesh: bool,
}

/// The fastest plan that fits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Found {
    /// Its programs.
    pub lowered: Lowered,
    /// That plan, and then the best of each other mesh and family: those that fit, by their time.
    pub candidates: Vec<Candidate>,
}

/// A plan that the search weighed.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Candidate {
    /// The mesh's axes.
    pub mesh: MeshShape,
    /// The axis along which its stages lie.
    pub stage_axis: Option<String>,
    /// The number of microbatches.
    pub microbatches: usize,
    /// Whether layers are recomputed.
    pub remat: bool,
    /// The estimated seconds of a step.
    pub seconds: f64,
    /// The estimated bytes on a device.
    pub peak_bytes: u64,
    /// Whether it is within the memory limit.
    pub fits: bool,
    /// Whether the figures come from its compiled programs, or else from a rougher score.
    pub compiled: bool,
}

/// Searches within what `job` fixes: its constraints, and its recomputation, pipeline axis and
/// microbatches where it asks for any.
pub fn search(graph: &Graph, job: &Job, options: &Options) -> Result<Found> {
    let _span = tracing::info_span!("search").entered();
    let limit = options.memory_limit.or(job.request.target.memory).unwrap_or(u64::MAX);
    let mut state = Search { graph, limit, best: None, leanest: None, seen: Vec::new() };
    let ladders = ladders(graph, job, options.reshape_mesh);
    for (number, ladder) in ladders.iter().enumerate() {
        for (rung, family) in ladder.iter().enumerate() {
            match state.weigh(family) {
                Ok(Verdict::TooLarge) => {}
                Ok(Verdict::Settled) => break,
                // What the job itself asks for must work. A choice of the search's need not.
                Err(error) if (number, rung) == (0, 0) => return Err(error),
                Err(error) => {
                    tracing::debug!(%error, "a family does not apply");
                    break;
                }
            }
        }
    }
    let (chosen, lowered) = match (state.best.take(), state.leanest.take()) {
        (Some(best), _) => best,
        (None, leanest) => {
            let (family, trial) = leanest.expect("the first family was weighed");
            let last = state.compile(family, &Expanded::new(graph, &family.job)?, &trial)?;
            if let (Some(limit), false) = (options.memory_limit, last.0.fits) {
                return Err(Error::DoesNotFit { limit, needed: last.0.peak_bytes });
            }
            last
        }
    };
    Ok(Found { lowered, candidates: ranked(chosen, state.seen) })
}

/// One plan for each mesh and family, the chosen one first.
fn ranked(chosen: Candidate, mut others: Vec<Candidate>) -> Vec<Candidate> {
    let time = |own: &Candidate| (!own.fits, own.seconds.to_bits());
    others.sort_by_key(|own| (!own.compiled, time(own)));
    let mut all = vec![chosen];
    for other in others {
        let key = |own: &Candidate| {
            (own.mesh.clone(), own.stage_axis.clone(), own.microbatches, own.remat)
        };
        if all.iter().all(|own| key(own) != key(&other)) {
            all.push(other);
        }
    }
    all[1..].sort_by_key(time);
    all
}

struct Search<'a> {
    graph: &'a Graph,
    limit: u64,
    best: Option<(Candidate, Lowered)>,
    /// The plan with the least memory at the highest price, which does not depend on the limit.
    leanest: Option<(&'a Family, Trial)>,
    seen: Vec<Candidate>,
}

/// A mesh and a price, and their score.
#[derive(Clone)]
struct Trial {
    mesh: Mesh,
    price: f64,
    seconds: f64,
    bytes: f64,
}

enum Verdict {
    /// The next rung of the ladder would only be slower.
    Settled,
    /// The family's fastest plan needs too much memory.
    TooLarge,
}

impl<'a> Search<'a> {
    fn weigh(&mut self, family: &'a Family) -> Result<Verdict> {
        let expanded = Expanded::new(self.graph, &family.job)?;
        let mut trials = self.score(family, &expanded)?;
        trials.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        for trial in trials.iter().filter(|trial| trial.price == PRICES[PRICES.len() - 1]) {
            if self.leanest.as_ref().is_none_or(|(_, leanest)| trial.bytes < leanest.bytes) {
                self.leanest = Some((family, trial.clone()));
            }
        }
        self.seen.extend(trials.iter().map(|own| candidate(family, own, self.limit)));

        // A compiled plan shows how far the scores of its family are off.
        let (mut memory_error, mut time_error, mut compiled) = (1.0 / MEMORY_DOUBT, 1.0, 0);
        let mut verdict = Verdict::TooLarge;
        for (place, trial) in trials.iter().enumerate() {
            let beaten = self
                .best
                .as_ref()
                .is_some_and(|(best, _)| trial.seconds * time_error > best.seconds * TIME_DOUBT);
            if beaten || compiled == COMPILED {
                return Ok(if beaten && place == 0 { Verdict::Settled } else { verdict });
            }
            if trial.bytes * memory_error > self.limit as f64 {
                continue;
            }
            let (plan, lowered) = self.compile(family, &expanded, trial)?;
            (memory_error, time_error) = (
                plan.peak_bytes as f64 / trial.bytes.max(1.0),
                plan.seconds / trial.seconds.max(f64::MIN_POSITIVE),
            );
            compiled += 1;
            if plan.fits && place == 0 {
                verdict = Verdict::Settled;
            }
            if plan.fits && self.best.as_ref().is_none_or(|(best, _)| plan.seconds < best.seconds) {
                self.best = Some((plan, lowered));
            }
        }
        Ok(verdict)
    }

    /// For each mesh, raises the price until the plan fits with room to spare, or is too slow.
    fn score(&self, family: &Family, expanded: &Expanded) -> Result<Vec<Trial>> {
        let _span = tracing::info_span!("score").entered();
        let to_beat =
            self.best.as_ref().map_or(f64::INFINITY, |(best, _)| best.seconds * TIME_DOUBT);
        let explorer = |score: &dyn Fn(&Request) -> Score| {
            let mut trials = Vec::new();
            for mesh in &family.meshes {
                for price in PRICES {
                    let score = score(&request(family, expanded, mesh, price)?);
                    let (ranks, in_flight) = (
                        family.ranks as f64,
                        family.ranks.min(family.job.pipelining.microbatches) as f64,
                    );
                    let seconds = score.seconds / ranks * family.stretch();
                    let bytes = (score.step_bytes + in_flight * score.microbatch_bytes) / ranks;
                    tracing::debug!(%mesh, family.job.remat, family.job.pipelining.microbatches, price, seconds, bytes);
                    trials.push(Trial { mesh: mesh.clone(), price, seconds, bytes });
                    if seconds > to_beat || (self.limit as f64 > 3.0 * bytes) {
                        break;
                    }
                }
            }
            Ok(trials)
        };
        let first = request(family, expanded, &family.meshes[0], 0.0)?;
        explore(expanded.graph(), &first, explorer).map_err(meshloom_pipeline::Error::from)?
    }

    fn compile(
        &mut self,
        family: &Family,
        expanded: &Expanded,
        trial: &Trial,
    ) -> Result<(Candidate, Lowered)> {
        let lowered =
            expanded.lower(&trial.mesh, &request(family, expanded, &trial.mesh, trial.price)?)?;
        let estimate = lowered.estimate(&family.job.request.target);
        let (seconds, peak_bytes) = (estimate.seconds, estimate.peak_bytes);
        tracing::debug!(mesh = %trial.mesh, trial.price, seconds, peak_bytes, "compiled");
        let plan = Candidate {
            seconds,
            peak_bytes,
            fits: peak_bytes <= self.limit,
            compiled: true,
            ..candidate(family, trial, self.limit)
        };
        self.seen.push(plan.clone());
        Ok((plan, lowered))
    }
}

fn request(family: &Family, expanded: &Expanded, mesh: &Mesh, price: f64) -> Result<Request> {
    let mut whole = family.job.request.clone();
    whole.mesh = mesh.clone();
    whole.freedom = Freedom::Search { memory_price: price / whole.target.fast.bandwidth };
    Ok(expanded.request(&whole)?)
}

fn candidate(family: &Family, trial: &Trial, limit: u64) -> Candidate {
    Candidate {
        mesh: trial.mesh.shape().clone(),
        stage_axis: family.job.pipelining.axis.clone(),
        microbatches: family.job.pipelining.microbatches,
        remat: family.job.remat,
        seconds: trial.seconds,
        peak_bytes: trial.bytes as u64,
        fits: trial.bytes <= limit as f64,
        compiled: false,
    }
}
