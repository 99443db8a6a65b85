//! Plays a timetable with given durations, and draws the result.

use std::fmt;
use std::ops::Range;

use hashbrown::HashMap;

use super::timetable::halves;
use super::{Action, Kind, Timetable};

/// How long a rank takes for one microbatch through all of its stages. Transfers take no time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Durations {
    /// The forward pass.
    pub forward: f64,
    /// The gradient of the input.
    pub input_gradient: f64,
    /// The gradients of the weights.
    pub weight_gradient: f64,
}

impl Default for Durations {
    fn default() -> Self {
        Self { forward: 1.0, input_gradient: 1.0, weight_gradient: 1.0 }
    }
}

/// How a timetable plays out. It displays as a timeline.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Simulation {
    /// For each rank, when each action runs.
    pub timeline: Vec<Vec<(Action, Range<f64>)>>,
    /// When the last action ends.
    pub makespan: f64,
    /// The part of the ranks' time in which they wait.
    pub bubble: f64,
    /// For each rank, the most microbatches whose activations it holds at once.
    pub peak_microbatches: Vec<f64>,
}

type Timeline = Vec<Vec<(Action, Range<f64>)>>;

/// An action that cannot start, and the one that it waits for.
#[derive(Clone, Copy)]
pub(super) struct Stall {
    pub(super) at: Action,
    pub(super) needs: Action,
}

impl Timetable {
    /// Starts every action as early as it can.
    pub fn simulate(&self, durations: Durations) -> Simulation {
        let (timeline, _) = self.play(durations);
        let spans = || timeline.iter().flatten().map(|(_, span)| span);
        let makespan = spans().map(|span| span.end).fold(0.0, f64::max);
        let busy: f64 = spans().map(|span| span.end - span.start).sum();
        let trains = self.trains();
        let peak = |actions: &Vec<Action>| {
            let mut held = 0;
            let mut most = 0;
            for action in actions {
                if action.kind == Kind::Forward {
                    held += 1;
                }
                most = most.max(held);
                if !trains || matches!(action.kind, Kind::Backward | Kind::WeightGradient) {
                    held -= 1;
                }
            }
            f64::from(most) / self.chunks()
        };
        let peak_microbatches = self.actions().iter().map(peak).collect();
        Simulation {
            bubble: 1.0 - busy / (makespan * timeline.len() as f64),
            makespan,
            timeline,
            peak_microbatches,
        }
    }

    /// The timeline as far as it gets, and for each rank that is stuck, where and for what it waits.
    pub(super) fn play(&self, durations: Durations) -> (Timeline, Vec<Option<Stall>>) {
        let duration = |action: Action| match action.kind {
            Kind::Forward => durations.forward,
            Kind::InputGradient => durations.input_gradient,
            _ => durations.weight_gradient,
        };
        let ranks = self.actions().len();
        let mut timeline: Timeline = vec![Vec::new(); ranks];
        let mut stuck = vec![None; ranks];
        let mut ends = HashMap::<Action, f64>::new();
        // For each action that has not run, the ranks to wake when it has.
        let mut waiters = HashMap::<Action, Vec<usize>>::new();
        let mut ready: Vec<_> = (0..ranks).collect();
        while let Some(rank) = ready.pop() {
            for &action in &self.actions()[rank][timeline[rank].len()..] {
                let missing = self.needs(action).find(|need| !ends.contains_key(need));
                stuck[rank] = missing.map(|needs| Stall { at: action, needs });
                if let Some(need) = missing {
                    waiters.entry(need).or_default().push(rank);
                    break;
                }
                let free = timeline[rank].last().map_or(0.0, |(_, span)| span.end);
                let start = self.needs(action).map(|need| ends[&need]).fold(free, f64::max);
                let end = start + halves(action).map(duration).sum::<f64>() / self.chunks();
                for half in halves(action) {
                    ends.insert(half, end);
                    ready.extend(waiters.remove(&half).unwrap_or_default());
                }
                timeline[rank].push((action, start..end));
            }
        }
        (timeline, stuck)
    }

    fn chunks(&self) -> f64 {
        self.stages() as f64 / self.actions().len() as f64
    }
}

/// A row for each rank. An action is its letter and microbatch, in lower case for a rank's later
/// stages, and dots are waiting.
impl fmt::Display for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = || self.timeline.iter().flatten();
        let shortest = all()
            .map(|(_, span)| span.end - span.start)
            .filter(|&len| len > 0.0)
            .fold(self.makespan, f64::min);
        let label_width =
            2 + all().map(|(action, _)| action.microbatch).max().unwrap_or(0).to_string().len();
        let column = |time: f64| {
            (time / shortest.max(self.makespan / 1e5) * label_width as f64).round() as usize
        };
        let digits = self.timeline.len().saturating_sub(1).to_string().len();
        for (rank, actions) in self.timeline.iter().enumerate() {
            let first = actions.iter().map(|(action, _)| action.stage).min();
            let mut row = String::new();
            for (action, span) in actions {
                let letter = action.kind.letter();
                let letter =
                    if Some(action.stage) == first { letter } else { letter.to_ascii_lowercase() };
                row += &".".repeat(column(span.start).saturating_sub(row.len()));
                row += &format!("{letter}{}", action.microbatch);
                row += &"-".repeat(column(span.end).saturating_sub(row.len() + 1));
                row.push(' ');
            }
            row += &".".repeat(column(self.makespan).saturating_sub(row.len()));
            writeln!(f, "rank {rank:>digits$}  {}", row.trim_end())?;
        }
        Ok(())
    }
}
