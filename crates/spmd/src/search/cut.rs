//! Minimises a sum of costs on boolean variables and pairs of them, as a minimum cut.

use std::collections::VecDeque;

const NONE: u32 = u32::MAX;

/// A variable is true if it ends on the source's side. Flow is found by Dinic's algorithm.
pub(super) struct Cut {
    /// For each variable, what being true saves: capacity from the source, or if negative, to the sink.
    savings: Vec<f64>,
    first_edge: Vec<u32>,
    /// Edge `e ^ 1` is the reverse of edge `e`.
    edges: Vec<Edge>,
}

struct Edge {
    to: u32,
    next: u32,
    capacity: f64,
}

impl Cut {
    pub(super) fn new(variables: usize) -> Self {
        Self { savings: vec![0.0; variables], first_edge: vec![NONE; variables], edges: Vec::new() }
    }

    pub(super) fn charge(&mut self, variable: usize, if_false: f64, if_true: f64) {
        self.savings[variable] += if_false - if_true;
    }

    /// Charges `cost`, if it is positive, when `a` is true and `b` is false.
    pub(super) fn charge_pair(&mut self, a: usize, b: usize, cost: f64) {
        if cost > 0.0 && a != b {
            for (from, to, capacity) in [(a, b, cost), (b, a, 0.0)] {
                let next = std::mem::replace(&mut self.first_edge[from], self.edges.len() as u32);
                self.edges.push(Edge { to: to as u32, next, capacity });
            }
        }
    }

    /// A variable that can be true only if all of `variables` are.
    pub(super) fn all(&mut self, variables: &[usize]) -> usize {
        self.tie(variables, |all, one| (all, one))
    }

    /// A variable that must be true if any of `variables` is.
    pub(super) fn any(&mut self, variables: &[usize]) -> usize {
        self.tie(variables, |any, one| (one, any))
    }

    fn tie(
        &mut self,
        variables: &[usize],
        implication: fn(usize, usize) -> (usize, usize),
    ) -> usize {
        if let [only] = variables {
            return *only;
        }
        let new = self.savings.len();
        self.savings.push(0.0);
        self.first_edge.push(NONE);
        for (from, to) in variables.iter().map(|&one| implication(new, one)) {
            self.charge_pair(from, to, f64::INFINITY);
        }
        new
    }

    /// The cheapest assignment with the fewest true variables, if it beats all being false.
    pub(super) fn minimise(mut self) -> Option<Vec<bool>> {
        let possible = |savings: &[f64]| savings.iter().map(|saving| saving.max(0.0)).sum::<f64>();
        let noise = 1e-12 * possible(&self.savings);
        loop {
            let levels = self.levels(noise);
            if !(0..levels.len()).any(|at| levels[at] != NONE && self.savings[at] < 0.0) {
                let reached = levels.iter().map(|&level| level != NONE);
                return (possible(&self.savings) > 1e3 * noise).then(|| reached.collect());
            }
            let mut cursors = self.first_edge.clone();
            for start in (0..levels.len()).filter(|&at| levels[at] == 0) {
                while self.savings[start] > noise
                    && self.augment(start, &levels, &mut cursors, noise)
                {}
            }
        }
    }

    /// Each variable's distance from the source, over edges that have room.
    fn levels(&self, noise: f64) -> Vec<u32> {
        let mut levels: Vec<_> =
            self.savings.iter().map(|&saving| if saving > noise { 0 } else { NONE }).collect();
        let mut queue: VecDeque<_> = (0..levels.len()).filter(|&at| levels[at] == 0).collect();
        while let Some(at) = queue.pop_front() {
            let mut edge = self.first_edge[at];
            while let Some(&Edge { to, next, capacity }) = self.edges.get(edge as usize) {
                if capacity > noise && levels[to as usize] == NONE {
                    levels[to as usize] = levels[at] + 1;
                    queue.push_back(to as usize);
                }
                edge = next;
            }
        }
        levels
    }

    /// Pushes flow along one path that climbs the levels to the sink, if there is one.
    fn augment(&mut self, start: usize, levels: &[u32], cursors: &mut [u32], noise: f64) -> bool {
        let (mut path, mut at) = (Vec::<usize>::new(), start);
        while self.savings[at] >= 0.0 {
            match self.edges.get(cursors[at] as usize) {
                Some(edge)
                    if edge.capacity > noise && levels[edge.to as usize] == levels[at] + 1 =>
                {
                    path.push(cursors[at] as usize);
                    at = edge.to as usize;
                }
                Some(edge) => cursors[at] = edge.next,
                None => {
                    let Some(dead_end) = path.pop() else { return false };
                    at = self.edges[dead_end ^ 1].to as usize;
                    cursors[at] = self.edges[dead_end].next;
                }
            }
        }
        let ends = self.savings[start].min(-self.savings[at]);
        let flow = path.iter().fold(ends, |flow, &edge| flow.min(self.edges[edge].capacity));
        for edge in path {
            self.edges[edge].capacity -= flow;
            self.edges[edge ^ 1].capacity += flow;
        }
        self.savings[start] -= flow;
        self.savings[at] += flow;
        true
    }
}
