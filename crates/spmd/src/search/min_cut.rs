//! Minimises a sum of costs on boolean variables and on pairs of them, as a minimum s-t cut.
//!
//! Each variable is a vertex, and is true if it ends on the source's side of the cut. A cost of being
//! false is an arc from the source, a cost of being true is an arc to the sink, and a cost of "`a` but
//! not `b`" is an arc from `a` to `b`. An assignment then costs what the arcs that it cuts do. The
//! maximum flow, which saturates the minimum cut, is found by Dinic's algorithm.

use std::collections::VecDeque;

use index_vec::{IndexVec, define_index_type};

/// What is left of a capacity counts as zero below this part of all possible savings. It is a few
/// thousand rounding errors of an `f64`.
const NOISE: f64 = 1e-12;
/// A gain must be this many times the noise, or rounding could make moves go back and forth.
const LEAST_GAIN: f64 = 1e3;

define_index_type! {
    /// A boolean variable of a [`MinCut`].
    pub(super) struct Variable = u32;
}

define_index_type! {
    struct ArcId = u32;
}

#[derive(Default)]
pub(super) struct MinCut {
    /// For each variable, what being true saves. This is the capacity that is left on its arc from
    /// the source or, if negative, on its arc to the sink.
    savings: IndexVec<Variable, f64>,
    /// The head of each variable's linked list of outgoing arcs.
    first_arcs: IndexVec<Variable, Option<ArcId>>,
    arcs: IndexVec<ArcId, Arc>,
}

struct Arc {
    to: Variable,
    /// The next arc from the same variable.
    next: Option<ArcId>,
    /// What is left of its capacity.
    capacity: f64,
}

impl ArcId {
    /// Arcs are added in pairs, each with its reverse.
    fn reverse(self) -> Self {
        Self::from_raw(self.raw() ^ 1)
    }
}

/// For each variable, how many arcs away from the source it is, if flow can still reach it.
type Levels = IndexVec<Variable, Option<u32>>;

impl MinCut {
    pub(super) fn add_variable(&mut self) -> Variable {
        self.first_arcs.push(None);
        self.savings.push(0.0)
    }

    pub(super) fn charge(&mut self, variable: Variable, if_false: f64, if_true: f64) {
        self.savings[variable] += if_false - if_true;
    }

    /// Charges `cost` when `a` is true and `b` is false. A negative one is rounded up to zero.
    pub(super) fn charge_pair(&mut self, a: Variable, b: Variable, cost: f64) {
        if cost > 0.0 && a != b {
            self.add_arc(a, b, cost);
            self.add_arc(b, a, 0.0);
        }
    }

    /// A variable that can be true only if all of `variables` are.
    pub(super) fn all(&mut self, variables: &[Variable]) -> Variable {
        if let &[only] = variables {
            return only;
        }
        let all = self.add_variable();
        for &one in variables {
            self.charge_pair(all, one, f64::INFINITY);
        }
        all
    }

    /// A variable that must be true if any of `variables` is.
    pub(super) fn any(&mut self, variables: &[Variable]) -> Variable {
        if let &[only] = variables {
            return only;
        }
        let any = self.add_variable();
        for &one in variables {
            self.charge_pair(one, any, f64::INFINITY);
        }
        any
    }

    /// The cheapest assignment with the fewest true variables, if it beats all being false.
    pub(super) fn minimise(mut self) -> Option<IndexVec<Variable, bool>> {
        let noise = NOISE * self.possible_savings();
        loop {
            let levels = self.levels(noise);
            let reaches_sink =
                levels.iter().zip(&self.savings).any(|(at, &saving)| at.is_some() && saving < 0.0);
            if !reaches_sink {
                // The flow is maximal. What the source still reaches is its side of the cut, and the
                // savings that no flow has used up are the gain.
                let gains = self.possible_savings() > LEAST_GAIN * noise;
                return gains.then(|| levels.iter().map(Option::is_some).collect());
            }
            // A blocking flow: saturate every shortest path. An arc that led nowhere is not tried again.
            let mut untried = self.first_arcs.clone();
            for (start, &level) in levels.iter_enumerated() {
                while level == Some(0) && self.savings[start] > noise {
                    if !self.augment(start, &levels, &mut untried, noise) {
                        break;
                    }
                }
            }
        }
    }

    fn add_arc(&mut self, from: Variable, to: Variable, capacity: f64) {
        let arc = self.arcs.push(Arc { to, next: self.first_arcs[from], capacity });
        self.first_arcs[from] = Some(arc);
    }

    fn possible_savings(&self) -> f64 {
        self.savings.iter().map(|saving| saving.max(0.0)).sum()
    }

    /// A breadth-first search from the source, over arcs that have capacity left.
    fn levels(&self, noise: f64) -> Levels {
        let mut levels: Levels = self.savings.iter().map(|&s| (s > noise).then_some(0)).collect();
        let mut queue: VecDeque<_> = levels.indices().filter(|&at| levels[at].is_some()).collect();
        while let Some(at) = queue.pop_front() {
            let mut next = self.first_arcs[at];
            while let Some(id) = next {
                let arc = &self.arcs[id];
                if arc.capacity > noise && levels[arc.to].is_none() {
                    levels[arc.to] = levels[at].map(|level| level + 1);
                    queue.push_back(arc.to);
                }
                next = arc.next;
            }
        }
        levels
    }

    /// Pushes flow along one path that climbs the levels from `start` to the sink, if there is one.
    fn augment(
        &mut self,
        start: Variable,
        levels: &Levels,
        untried: &mut IndexVec<Variable, Option<ArcId>>,
        noise: f64,
    ) -> bool {
        // A depth-first search, until it meets a variable with an arc to the sink.
        let mut path: Vec<ArcId> = Vec::new();
        let mut at = start;
        while self.savings[at] >= 0.0 {
            let Some(id) = untried[at] else {
                let Some(dead_end) = path.pop() else { return false };
                at = self.arcs[dead_end.reverse()].to;
                untried[at] = self.arcs[dead_end].next;
                continue;
            };
            let arc = &self.arcs[id];
            if arc.capacity > noise && levels[arc.to] == levels[at].map(|level| level + 1) {
                path.push(id);
                at = arc.to;
            } else {
                untried[at] = arc.next;
            }
        }

        let mut flow = self.savings[start].min(-self.savings[at]);
        for &arc in &path {
            flow = flow.min(self.arcs[arc].capacity);
        }
        for arc in path {
            self.arcs[arc].capacity -= flow;
            self.arcs[arc.reverse()].capacity += flow;
        }
        self.savings[start] -= flow;
        self.savings[at] += flow;
        true
    }
}
