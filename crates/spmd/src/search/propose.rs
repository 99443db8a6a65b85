//! Proposals: for some sites, one other strategy each.

use std::collections::VecDeque;

use hashbrown::HashSet;
use meshloom_ir::{FactorKind, FactorsOfDims, Rule};
use meshloom_mesh::{Axes, Axis};
use meshloom_sharding::Sharding;

use super::labelling::{Label, Labelling};
use super::problem::{Port, Problem};
use crate::strategy::Strategy;

/// How many ops far a move goes over ground that this sweep has covered, or carries a pending sum.
/// This keeps a sweep linear in the size of the graph.
const OVERLAP: u8 = 8;

pub(super) type Proposals = Vec<(usize, Label)>;

/// One pass over all the moves of one axis.
pub(super) struct Sweep {
    axis: Axis,
    /// For each site, the factors that a move has already proposed the axis for.
    covered: Vec<u128>,
}

impl Sweep {
    pub(super) fn new(problem: &Problem<'_>, axis: Axis) -> Self {
        Self { axis, covered: vec![0; problem.sites.len()] }
    }

    /// The strategies that put the axis on a factor: after the axes that it has, and before them.
    pub(super) fn seeds(
        &self,
        labelling: &Labelling<'_>,
        site: usize,
        factor: usize,
    ) -> Vec<Strategy> {
        let current = &labelling.labels[site].strategy;
        if self.covered[site] & bit(factor) != 0 {
            return Vec::new();
        }
        if current.factors[factor].overlaps(self.axis) {
            return vec![current.clone()];
        }
        let (others, axis) = (&current.factors[factor][..], &[self.axis][..]);
        let mut seeds = [[others, axis], [axis, others]]
            .map(|order| {
                let mut seed = current.clone();
                seed.release(axis);
                seed.factors[factor] = order.concat().into_iter().collect();
                seed
            })
            .to_vec();
        seeds.dedup();
        seeds.retain(|seed| labelling.permits(site, seed));
        seeds
    }

    /// Spreads a seed over the links: each neighbour takes on the layout that it is offered.
    pub(super) fn grow(
        &mut self,
        labelling: &mut Labelling<'_>,
        site: usize,
        seed: Strategy,
    ) -> Proposals {
        let problem = labelling.problem;
        let (mut proposals, mut reached) = (Proposals::new(), HashSet::new());
        let mut offered = HashSet::new();
        // Offers that cause no traffic of their own are taken first.
        let mut queues = [VecDeque::from([(site, seed, 0)]), VecDeque::new()];
        while let Some((site, strategy, stale)) = queues.iter_mut().find_map(VecDeque::pop_front) {
            if !reached.insert(site) {
                continue;
            }
            let factors = self.factors(&strategy).fold(0, |set, factor| set | bit(factor));
            let stale = if factors & !self.covered[site] == 0 { stale + 1 } else { 0 };
            self.covered[site] |= factors;
            let unchanged = strategy == labelling.labels[site].strategy;
            let label = if unchanged {
                labelling.labels[site].clone()
            } else {
                labelling.label(site, strategy)
            };
            for &(port, index) in problem.sites[site].ports.iter().filter(|_| stale <= OVERLAP) {
                let layout = match port {
                    Port::Operand(i) => label.operands[i],
                    Port::Result(i) => label.results[i],
                };
                let (offer, link) = (labelling.sharding(layout), &problem.links[index]);
                let uses_axis = offer.pending.overlaps(self.axis)
                    || offer.dims.iter().any(|axes| axes.overlaps(self.axis));
                if !uses_axis || !offered.insert((index, layout)) {
                    continue;
                }
                let readers =
                    link.uses.iter().map(|reader| (reader.site, Port::Operand(reader.operand)));
                for (next, port) in
                    [(link.site, Port::Result(link.result))].into_iter().chain(readers)
                {
                    if !reached.contains(&next)
                        && let Some(strategy) = self.adopt(labelling, next, port, offer)
                    {
                        let kind = |factor: usize| problem.sites[next].rule.factors[factor].kind;
                        let costly =
                            self.factors(&strategy).any(|factor| kind(factor) != FactorKind::Pass);
                        queues[usize::from(costly)].push_back((next, strategy, stale));
                    }
                }
            }
            if !unchanged {
                proposals.push((site, label));
            }
        }
        proposals
    }

    /// The site's strategy, changed so that it treats the axis at a port as `offer` does.
    fn adopt(
        &self,
        labelling: &Labelling<'_>,
        site: usize,
        port: Port,
        offer: &Sharding,
    ) -> Option<Strategy> {
        let rule = &labelling.problem.sites[site].rule;
        let mut strategy = labelling.labels[site].strategy.clone();
        strategy.release(&[self.axis]);
        let (dims, linear): (&FactorsOfDims, _) = match port {
            Port::Operand(i) => (&rule.operands[i], rule.linear.contains(&i)),
            Port::Result(i) => (&rule.results[i], false),
        };
        for (dim, axes) in dims.iter().zip(&offer.dims).filter(|(_, axes)| axes.overlaps(self.axis))
        {
            let before = strategy.clone();
            strategy.split(rule, dim, &self.blend(&before, dim, axes))?;
            if !labelling.permits(site, &strategy) {
                strategy = before;
                strategy.split(rule, dim, axes)?;
            }
        }
        if linear {
            add_pending(&mut strategy, &offer.pending, self.axis);
        }
        let takes_part =
            self.factors(&strategy).next().is_some() || strategy.pending.overlaps(self.axis);
        (takes_part && labelling.permits(site, &strategy)).then_some(strategy)
    }

    /// The axes for a dimension that is offered `offer`, such that the site's other axes stay where
    /// they are. One that already splits the dimension follows as a minor axis, so a stored weight
    /// keeps its own split within the offered one.
    fn blend(&self, strategy: &Strategy, dim: &[u8], offer: &Axes) -> Axes {
        let own: Axes = dim
            .iter()
            .flat_map(|&factor| strategy.factors[usize::from(factor)].iter().copied())
            .collect();
        let elsewhere = strategy
            .factors
            .iter()
            .chain([&strategy.pending])
            .flat_map(|axes| axes.without(&own).to_vec());
        let offered = offer.without(&Vec::from_iter(elsewhere));
        let pieces: Vec<_> = offered.iter().flat_map(|axis| axis.pieces(&[self.axis])).collect();
        let last =
            pieces.iter().rposition(|piece| piece.overlaps(self.axis)).map_or(0, |last| last + 1);
        pieces[..last].iter().chain(&*own.without(&pieces[..last])).copied().collect()
    }

    fn factors(&self, strategy: &Strategy) -> impl Iterator<Item = usize> {
        strategy.divided().filter(|(_, axes)| axes.overlaps(self.axis)).map(|(factor, _)| factor)
    }
}

/// Proposes to every site that it stop using an axis.
pub(super) fn release(labelling: &mut Labelling<'_>, axis: Axis) -> Proposals {
    everywhere(labelling, axis, |_, _| true)
}

/// Proposes to every linear op that it run on addends along an axis.
pub(super) fn postpone_sums(labelling: &mut Labelling<'_>, axis: Axis) -> Proposals {
    everywhere(labelling, axis, |rule, strategy| {
        add_pending(strategy, &axis.into(), axis);
        !rule.linear.is_empty()
    })
}

/// Takes `axis` from every site, and proposes what `change` makes of that, if it returns true.
fn everywhere(
    labelling: &mut Labelling<'_>,
    axis: Axis,
    change: impl Fn(&Rule, &mut Strategy) -> bool,
) -> Proposals {
    let mut proposals = Proposals::new();
    for (index, site) in labelling.problem.sites.iter().enumerate() {
        let mut strategy = labelling.labels[index].strategy.clone();
        strategy.release(&[axis]);
        let differs =
            change(&site.rule, &mut strategy) && strategy != labelling.labels[index].strategy;
        if differs && labelling.permits(index, &strategy) {
            proposals.push((index, labelling.label(index, strategy)));
        }
    }
    proposals
}

/// Lets a strategy, which does not use `axis`, run on addends along the parts of `pending` in it.
fn add_pending(strategy: &mut Strategy, pending: &Axes, axis: Axis) {
    let pieces =
        pending.iter().flat_map(|own| own.pieces(&[axis])).filter(|piece| piece.within(axis));
    strategy.pending.extend(pieces);
    strategy.pending = strategy.pending.sorted();
}

/// An op has fewer than 128 factors, since its tensors have at most 32 dimensions.
fn bit(factor: usize) -> u128 {
    1 << (factor % 128)
}
