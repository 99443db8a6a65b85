//! Chooses a strategy for every op.
//!
//! The search improves a labelling by large moves. A move starts from one op, and proposes to carry
//! a mesh axis along every dimension that the factor rules connect to it, forwards and backwards
//! ([`propose`]). A minimum cut then picks the subset of those proposals that lowers the cost most
//! ([`choose`]), so conflicts are settled by the cost model over the whole graph, not op by op.

mod choose;
mod cut;
#[cfg(test)]
mod exhaustive;
mod fold;
mod labelling;
mod problem;
mod propose;
#[cfg(test)]
mod tests;

use meshloom_ir::{FactorKind, Graph, Rule, flops};
use meshloom_mesh::Axis;
use meshloom_sharding::Sharding;

use self::labelling::Labelling;
use self::problem::Problem;
pub(crate) use self::problem::Scope;
use self::propose::Sweep;
use crate::cost::Prices;
use crate::strategy::Strategy;
use crate::{Freedom, Request, Score};

/// The most sweeps over all moves in a phase. This, not the clock, bounds the effort.
const SWEEPS: usize = 4;
/// The most that the number of restarts times the number of sites may come to.
const RESTART_BUDGET: usize = 600;

/// A strategy for each site of a graph.
pub(crate) struct Solution<'g> {
    problem: Problem<'g>,
    pub(crate) scope: Scope,
    strategies: Vec<Strategy>,
}

impl<'g> Solution<'g> {
    pub(crate) fn find(graph: &'g Graph, request: &Request) -> Self {
        let _span = tracing::debug_span!("choose layouts").entered();
        let (problem, scope) = Problem::new(graph, request);
        let strategies = match request.mesh.size() {
            1 => problem.sites.iter().map(|site| Strategy::replicated(&site.rule)).collect(),
            _ => {
                let (folded, classes) = fold::fold(&problem);
                let chosen = solve(&folded, request).into_strategies();
                classes.into_iter().map(|class| chosen[class].clone()).collect()
            }
        };
        Self { problem, scope, strategies }
    }

    /// The layouts of the graph's inputs and outputs.
    pub(crate) fn signature(&self) -> (Vec<Sharding>, Vec<Sharding>) {
        let layouts = |sites: &[usize]| sites.iter().map(|&site| self.passed(site)).collect();
        (layouts(&self.problem.inputs), layouts(&self.problem.outputs))
    }

    pub(crate) fn site(&self, site: usize) -> (&Rule, &Strategy) {
        (&self.problem.sites[site].rule, &self.strategies[site])
    }

    /// The layout at a site that only passes a tensor on.
    pub(crate) fn passed(&self, site: usize) -> Sharding {
        Sharding::new(self.strategies[site].factors.iter().cloned())
    }

    /// The layouts in which a link's value is read, in order.
    pub(crate) fn demands(&self, link: usize) -> impl Iterator<Item = Sharding> {
        self.problem.links[link].uses.iter().map(|reader| {
            let (rule, strategy) = self.site(reader.site);
            strategy.operand(rule, reader.operand)
        })
    }
}

/// Builds the problem once, and gives `explorer` a function that solves it for other requests with
/// the same constraints.
pub(crate) fn with_scorer<T>(
    graph: &Graph,
    request: &Request,
    explorer: impl FnOnce(&dyn Fn(&Request) -> Score) -> T,
) -> T {
    let (folded, _) = fold::fold(&Problem::new(graph, request).0);
    explorer(&|request| solve(&folded, request).score())
}

fn solve<'a>(problem: &'a Problem<'a>, request: &'a Request) -> Labelling<'a> {
    let marked: Vec<Axis> = problem.sites.iter().flat_map(|site| site.pinned_axes()).collect();
    let axes = request.mesh.axes().filter(|axis| axis.size() > 1);
    let (prices, memory_price, axes): (_, _, Vec<_>) = match request.freedom {
        Freedom::Search { memory_price } => {
            (Prices::real(&request.target), memory_price, axes.collect())
        }
        Freedom::Propagate => {
            let in_use = axes.filter(|&axis| marked.iter().any(|other| other.overlaps(axis)));
            (Prices::traffic_first(&request.target), 0.0, in_use.collect())
        }
    };
    let mut labelling = Labelling::new(problem, prices, memory_price);
    if request.freedom == Freedom::Propagate {
        labelling.insist_on_sharing();
        improve(&mut labelling, &axes, false);
        labelling.keep_sharing_and_outputs();
    }
    improve(&mut labelling, &axes, true);
    if request.freedom != Freedom::Propagate {
        restart(&mut labelling, &axes);
    }
    labelling
}

/// Leaves a local minimum, as far as the budget goes: forces a whole move on the labelling, improves
/// that, and keeps it if it ends cheaper. A second round starts afresh: it takes the axis from every
/// op, and gives it to one.
fn restart(labelling: &mut Labelling<'_>, axes: &[Axis]) {
    let problem = labelling.problem;
    let contractions = problem
        .sites
        .iter()
        .enumerate()
        .filter(|(_, site)| site.node.is_some_and(|(graph, node)| flops(graph, node) > 0.0));
    let factors = contractions
        .flat_map(|(index, site)| (0..site.rule.factors.len()).map(move |factor| (index, factor)));
    let starts = factors.flat_map(|start| axes.iter().map(move |&axis| (start, axis)));
    let starts =
        [false, true].into_iter().flat_map(|afresh| starts.clone().map(move |own| (own, afresh)));
    for (((site, factor), axis), afresh) in starts.take(RESTART_BUDGET / problem.sites.len().max(1))
    {
        let mut sweep = Sweep::new(problem, axis);
        let Some(seed) = sweep.seeds(labelling, site, factor).pop() else { continue };
        let (before, cost) = (labelling.labels.clone(), labelling.total());
        let forced = match afresh {
            false => sweep.grow(labelling, site, seed),
            true => [propose::release(labelling, axis), vec![(site, labelling.label(site, seed))]]
                .concat(),
        };
        forced.into_iter().for_each(|(site, label)| labelling.labels[site] = label);
        improve(labelling, axes, true);
        if labelling.total() >= cost {
            labelling.labels = before;
        }
    }
}

/// Moves start from the constraints, and with `anywhere` also from every factor of every op.
fn improve(labelling: &mut Labelling<'_>, axes: &[Axis], anywhere: bool) {
    let problem = labelling.problem;
    for _ in 0..SWEEPS {
        let mut improved = false;
        for &axis in axes {
            let mut sweep = Sweep::new(problem, axis);
            let mut try_from = |labelling: &mut Labelling<'_>, site, factor| {
                for seed in sweep.seeds(labelling, site, factor) {
                    let proposals = sweep.grow(labelling, site, seed);
                    improved |= choose::best_subset(labelling, proposals);
                }
            };
            for (index, site) in problem.sites.iter().enumerate() {
                let pinned = site.pins.iter().enumerate();
                for (factor, _) in
                    pinned.filter(|(_, pin)| pin.as_ref().is_some_and(|own| own.overlaps(axis)))
                {
                    try_from(labelling, index, factor);
                }
            }
            for (index, site) in problem.sites.iter().enumerate().filter(|_| anywhere) {
                let factors = site.rule.factors.iter().enumerate();
                for (factor, _) in
                    factors.filter(|(_, own)| own.size > 1 && own.kind != FactorKind::Whole)
                {
                    try_from(labelling, index, factor);
                }
            }
            for propose in [propose::release, propose::postpone_sums] {
                let proposals = propose(labelling, axis);
                improved |= choose::best_subset(labelling, proposals);
            }
        }
        if !improved {
            break;
        }
    }
}
