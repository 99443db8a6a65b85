//! Picks the subset of some proposals that lowers the cost most.
//!
//! Each proposal is a variable: keep, or switch. Readers that need a value in the same layout share
//! one reshard, so each needed layout gets a variable too. A term that a cut cannot express is
//! rounded up in a way that is exact for "keep everything", so every gain that is found is real.

use hashbrown::HashMap;

use super::cut::Cut;
use super::labelling::{Labelling, Layout};
use super::propose::Proposals;

/// Applies the best subset, and says whether that changed anything.
pub(super) fn best_subset(labelling: &mut Labelling<'_>, proposals: Proposals) -> bool {
    let problem = labelling.problem;
    let variables: HashMap<_, _> =
        proposals.iter().enumerate().map(|(variable, (site, _))| (*site, variable)).collect();
    let mut cut = Cut::new(proposals.len());
    let mut links = Vec::new();
    for (variable, (site, label)) in proposals.iter().enumerate() {
        cut.charge(variable, labelling.labels[*site].cost, label.cost);
        links.extend(problem.sites[*site].ports.iter().map(|&(_, link)| link));
    }
    links.sort_unstable();
    links.dedup();

    for index in links {
        let link = &problem.links[index];
        let kept = labelling.labels[link.site].results[link.result];
        let maker = variables.get(&link.site).copied();
        let switched = maker.map_or(kept, |variable| proposals[variable].1.results[link.result]);
        // A sum is settled once, whichever pass reads it.
        let settled_once = !labelling.sharding(kept).pending.is_empty();
        let mut demands: Vec<Demand> = Vec::new();
        for reader in &link.uses {
            let before = labelling.labels[reader.site].operands[reader.operand];
            let variable = variables.get(&reader.site).copied();
            let after =
                variable.map_or(before, |variable| proposals[variable].1.operands[reader.operand]);
            let key = |layout| (layout, reader.backward && !settled_once, reader.weight);
            match variable.filter(|_| before != after) {
                None => Demand::find(&mut demands, key(before)).always = true,
                Some(variable) => {
                    Demand::find(&mut demands, key(before)).if_kept.push(variable);
                    Demand::find(&mut demands, key(after)).if_switched.push(variable);
                }
            }
        }
        for demand in demands {
            let (layout, _, weight) = demand.key;
            let costs = [kept, switched]
                .map(|from| link.count * weight * labelling.reshard(index, from, layout));
            demand.charge(&mut cut, maker, costs);
        }
    }

    let Some(switches) = cut.minimise() else { return false };
    for ((site, label), _) in proposals.into_iter().zip(switches).filter(|(_, switch)| *switch) {
        labelling.labels[site] = label;
    }
    true
}

/// The readers that need a link's value in one layout.
#[derive(Default)]
struct Demand {
    key: (Layout, bool, f64),
    always: bool,
    if_kept: Vec<usize>,
    if_switched: Vec<usize>,
}

impl Demand {
    fn find(demands: &mut Vec<Self>, key: (Layout, bool, f64)) -> &mut Self {
        let index = demands.iter().position(|demand| demand.key == key).unwrap_or_else(|| {
            demands.push(Self { key, ..Self::default() });
            demands.len() - 1
        });
        &mut demands[index]
    }

    /// `kept` and `switched` are the reshard's costs for the two choices of the value's maker.
    fn charge(self, cut: &mut Cut, maker: Option<usize>, [kept, switched]: [f64; 2]) {
        if self.always {
            return maker.map_or((), |maker| cut.charge(maker, kept, switched));
        }
        if !self.if_kept.is_empty() {
            let nobody = cut.all(&self.if_kept);
            cut.charge(nobody, kept, 0.0);
            maker.into_iter().for_each(|maker| cut.charge_pair(maker, nobody, switched - kept));
        }
        if !self.if_switched.is_empty() {
            let somebody = cut.any(&self.if_switched);
            cut.charge(somebody, 0.0, switched);
            maker.into_iter().for_each(|maker| cut.charge_pair(somebody, maker, kept - switched));
        }
    }
}
