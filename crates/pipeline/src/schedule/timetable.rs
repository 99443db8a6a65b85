//! A schedule's actions, checked.

use hashbrown::HashSet;

use super::simulate::Stall;
use super::{Action, Durations, Kind, Schedule};
use crate::{Error, Result};

/// The most that stages times microbatches, or stages times ranks, may come to.
pub const MAX_ACTIONS: usize = 1 << 20;

/// A schedule for a number of ranks and microbatches. It is complete, and cannot deadlock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timetable {
    actions: Vec<Vec<Action>>,
    /// The rank of each stage.
    owners: Vec<usize>,
    microbatches: usize,
}

impl Timetable {
    /// Asks a schedule for its actions, and checks them.
    pub fn new(schedule: &dyn Schedule, ranks: usize, microbatches: usize) -> Result<Self> {
        let name = schedule.name();
        let stages = ranks.saturating_mul(schedule.stages_per_rank());
        let invalid = |problem: String| Error::Schedule(format!("the schedule `{name}` {problem}"));
        if stages == 0 || microbatches == 0 {
            return Err(invalid("needs at least one rank and one microbatch".into()));
        }
        if stages.saturating_mul(microbatches.max(ranks)) > MAX_ACTIONS {
            let size = format!("{stages} stages and {microbatches} microbatches");
            return Err(invalid(format!("is past the limit of {MAX_ACTIONS} actions with {size}")));
        }
        let actions = schedule.actions(ranks, microbatches);
        if actions.len() != ranks {
            return Err(invalid(format!("lists {} ranks, not {ranks}", actions.len())));
        }
        let owners = owners(&actions, stages, microbatches).map_err(invalid)?;
        let timetable = Self { actions, owners, microbatches };
        let (_, stuck) = timetable.play(Durations::default());
        match timetable.cycle(&stuck) {
            Some(cycle) => Err(Error::Deadlock { name: name.into(), cycle }),
            None => Ok(timetable),
        }
    }

    /// For each rank, its actions in order.
    pub fn actions(&self) -> &[Vec<Action>] {
        &self.actions
    }

    /// The number of stages.
    pub fn stages(&self) -> usize {
        self.owners.len()
    }

    /// The number of microbatches.
    pub fn microbatches(&self) -> usize {
        self.microbatches
    }

    /// The rank that runs a stage.
    pub fn rank_of(&self, stage: usize) -> usize {
        self.owners[stage]
    }

    /// Whether it has a backward pass.
    pub fn trains(&self) -> bool {
        self.actions.iter().flatten().any(|action| action.kind != Kind::Forward)
    }

    /// The same timetable without its backward pass.
    pub(crate) fn forward_only(mut self) -> Self {
        for actions in &mut self.actions {
            actions.retain(|action| action.kind == Kind::Forward);
        }
        self
    }

    /// What must have ended before an action starts. A whole backward pass counts as its halves.
    pub(super) fn needs(&self, action: Action) -> impl Iterator<Item = Action> {
        let same_work = |kind| Some(Action { kind, ..action });
        let next = Action { kind: Kind::InputGradient, stage: action.stage + 1, ..action };
        let needs = match action.kind {
            Kind::Forward => {
                [action.stage.checked_sub(1).map(|stage| Action { stage, ..action }), None]
            }
            Kind::WeightGradient => [same_work(Kind::InputGradient), None],
            _ => [same_work(Kind::Forward), (next.stage < self.stages()).then_some(next)],
        };
        needs.into_iter().flatten()
    }

    /// Follows the waits from any rank that is stuck, until they come round.
    fn cycle(&self, stuck: &[Option<Stall>]) -> Option<String> {
        let mut ranks = vec![stuck.iter().position(Option::is_some)?];
        loop {
            let next = self.rank_of(stuck[ranks[ranks.len() - 1]]?.needs.stage);
            if let Some(start) = ranks.iter().position(|&rank| rank == next) {
                let wait = |&rank: &usize| {
                    stuck[rank].map(|Stall { at, needs }| {
                        format!("rank {rank} is at {at} and waits for {needs}")
                    })
                };
                return Some(ranks[start..].iter().filter_map(wait).collect::<Vec<_>>().join("; "));
            }
            ranks.push(next);
        }
    }
}

pub(super) fn halves(action: Action) -> impl Iterator<Item = Action> {
    let kinds = match action.kind {
        Kind::Backward => [Some(Kind::InputGradient), Some(Kind::WeightGradient)],
        kind => [Some(kind), None],
    };
    kinds.into_iter().flatten().map(move |kind| Action { kind, ..action })
}

/// Checks that all work is there once, and each stage's on one rank.
fn owners(
    actions: &[Vec<Action>],
    stages: usize,
    microbatches: usize,
) -> Result<Vec<usize>, String> {
    let mut owners = vec![None; stages];
    let mut done = HashSet::new();
    for (rank, list) in actions.iter().enumerate() {
        for &action in list {
            if action.stage >= stages || action.microbatch >= microbatches {
                return Err(format!(
                    "has {action}, with {stages} stages and {microbatches} microbatches"
                ));
            }
            if *owners[action.stage].get_or_insert(rank) != rank {
                return Err(format!("runs stage {} on several ranks", action.stage));
            }
            if !halves(action).all(|half| done.insert(half)) {
                return Err(format!("repeats {action}"));
            }
        }
    }
    let trains = done.iter().any(|action| action.kind != Kind::Forward);
    let kinds: &[Kind] = if trains {
        &[Kind::Forward, Kind::InputGradient, Kind::WeightGradient]
    } else {
        &[Kind::Forward]
    };
    for &kind in kinds {
        for stage in 0..stages {
            for microbatch in 0..microbatches {
                let action = Action { kind, stage, microbatch };
                if !done.contains(&action) {
                    return Err(format!("lacks {action}"));
                }
            }
        }
    }
    Ok(owners.into_iter().flatten().collect())
}
