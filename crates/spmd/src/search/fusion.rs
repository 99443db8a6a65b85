//! A fusion move: accepts the subset of some proposals that lowers the cost most.
//!
//! Each proposal is a boolean variable: false keeps the node's label, and true switches it. A node's
//! own cost depends on its variable alone. A reshard depends on the producer's variable and on those
//! of all consumers, since consumers that need one layout share one reshard. So each needed layout
//! gets a helper variable that says whether anybody still needs it.
//!
//! A minimum cut can express only submodular terms, which never reward two variables for differing.
//! Any other term is rounded up, in a way that is exact for "keep everything". So a gain that the cut
//! finds is real, although it may miss one.

use hashbrown::HashMap;

use super::labelling::{Labelling, LayoutId};
use super::min_cut::{MinCut, Variable};
use super::problem::{EdgeId, NodeId};
use super::propose::Proposal;

/// Applies the best subset of the proposals, and says whether that changed anything.
pub(super) fn fuse(labelling: &mut Labelling<'_>, proposals: Vec<Proposal>) -> bool {
    let mut cut = MinCut::default();
    let mut choices = HashMap::with_capacity(proposals.len());
    let mut edges = Vec::new();
    for proposal in &proposals {
        let variable = cut.add_variable();
        cut.charge(variable, labelling.labels[proposal.node].cost, proposal.label.cost);
        choices.insert(proposal.node, Choice { variable, proposal });
        edges.extend(labelling.problem.nodes[proposal.node].incident.iter().map(|end| end.edge));
    }
    edges.sort_unstable();
    edges.dedup();
    for edge in edges {
        charge_reshards(&mut cut, labelling, &choices, edge);
    }
    drop(choices);

    let Some(switches) = cut.minimise() else { return false };
    // The proposals' variables were added first, and in order.
    for (proposal, switch) in proposals.into_iter().zip(switches) {
        if switch {
            labelling.labels[proposal.node] = proposal.label;
        }
    }
    true
}

/// A node that may switch, and the variable that decides.
#[derive(Clone, Copy)]
struct Choice<'a> {
    variable: Variable,
    proposal: &'a Proposal,
}

/// The consumers of an edge that would share one reshard.
struct Demand {
    reshard: Reshard,
    /// Whether a consumer needs it however the choices fall.
    always: bool,
    /// The consumers that need it if they keep their labels.
    if_kept: Vec<Variable>,
    /// The consumers that need it if they switch.
    if_switched: Vec<Variable>,
}

#[derive(Clone, Copy, PartialEq)]
struct Reshard {
    to: LayoutId,
    /// Whether it is the backward pass's own.
    backward: bool,
    runs: f64,
}

fn charge_reshards(
    cut: &mut MinCut,
    labelling: &mut Labelling<'_>,
    choices: &HashMap<NodeId, Choice<'_>>,
    id: EdgeId,
) {
    let edge = &labelling.problem.edges[id];
    let producer = choices.get(&edge.producer);
    let from_if_kept = labelling.produced_layout(edge);
    let from_if_switched =
        producer.map_or(from_if_kept, |choice| choice.proposal.label.results[edge.result]);

    // A partial sum is reduced once, whichever pass reads it.
    let passes_share = labelling.is_partial(from_if_kept);
    let mut demands = Vec::new();
    for consumer in &edge.consumers {
        let backward = consumer.backward && !passes_share;
        let reshard = |to| Reshard { to, backward, runs: consumer.runs };
        let current = labelling.needed_layout(consumer);
        if let Some(choice) = choices.get(&consumer.node)
            && let proposed = choice.proposal.label.operands[consumer.operand]
            && proposed != current
        {
            demand_for(&mut demands, reshard(current)).if_kept.push(choice.variable);
            demand_for(&mut demands, reshard(proposed)).if_switched.push(choice.variable);
        } else {
            demand_for(&mut demands, reshard(current)).always = true;
        }
    }

    for demand in demands {
        let Reshard { to, runs, .. } = demand.reshard;
        let kept = edge.count * runs * labelling.reshard_cost(id, from_if_kept, to);
        let switched = edge.count * runs * labelling.reshard_cost(id, from_if_switched, to);
        demand.charge(cut, producer.map(|choice| choice.variable), kept, switched);
    }
}

fn demand_for(demands: &mut Vec<Demand>, reshard: Reshard) -> &mut Demand {
    let index = demands.iter().position(|demand| demand.reshard == reshard).unwrap_or_else(|| {
        let (if_kept, if_switched) = Default::default();
        demands.push(Demand { reshard, always: false, if_kept, if_switched });
        demands.len() - 1
    });
    &mut demands[index]
}

impl Demand {
    /// The reshard costs `kept` if the edge's producer keeps its label, and `switched` if not.
    fn charge(self, cut: &mut MinCut, producer: Option<Variable>, kept: f64, switched: f64) {
        if self.always {
            if let Some(producer) = producer {
                cut.charge(producer, kept, switched);
            }
            return;
        }
        if !self.if_kept.is_empty() {
            // It is saved once all these consumers have switched away.
            let all_left = cut.all(&self.if_kept);
            cut.charge(all_left, kept, 0.0);
            if let Some(producer) = producer {
                // The surcharge if the producer switches while a consumer stays.
                cut.charge_pair(producer, all_left, switched - kept);
            }
        }
        if !self.if_switched.is_empty() {
            // It is paid as soon as one of these consumers switches.
            let any_came = cut.any(&self.if_switched);
            cut.charge(any_came, 0.0, switched);
            if let Some(producer) = producer {
                // The surcharge if a consumer switches while the producer stays.
                cut.charge_pair(any_came, producer, kept - switched);
            }
        }
    }
}
