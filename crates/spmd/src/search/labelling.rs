//! The current strategy of every site, and what strategies cost.

use std::collections::BTreeSet;

use hashbrown::HashMap;
use meshloom_ir::{Collective, FactorKind, Graph, Node, Op, Reducer, Rule, Type};
use meshloom_mesh::Axes;
use meshloom_sharding::Sharding;
use smallvec::SmallVec;

use super::problem::{Link, Port, Problem, Site, Use};
use crate::Score;
use crate::access::{Access, foreign};
use crate::cost::{Prices, flop_seconds, reads, shard_bytes, writes};
use crate::strategy::Strategy;

/// The weight of a contraction's work beyond the share that it was promised.
const INSISTENCE: f64 = 1e3;

/// An interned sharding.
pub(super) type Layout = u32;

/// A strategy, with the layouts and the cost that follow from it.
#[derive(Clone)]
pub(super) struct Label {
    pub(super) strategy: Strategy,
    pub(super) operands: SmallVec<[Layout; 4]>,
    pub(super) results: SmallVec<[Layout; 4]>,
    pub(super) cost: f64,
}

pub(super) struct Labelling<'a> {
    pub(super) problem: &'a Problem<'a>,
    pub(super) labels: Vec<Label>,
    prices: Prices<'a>,
    memory_price: f64,
    /// For each site, the share of its contraction that a device may do without penalty.
    allowed: Vec<f64>,
    outputs_fixed: bool,
    shardings: Vec<Sharding>,
    layouts: HashMap<Sharding, Layout>,
    /// For each link, the first of its type.
    type_ids: Vec<usize>,
    reshards: HashMap<(usize, Layout, Layout), f64>,
}

impl<'a> Labelling<'a> {
    /// Replicates everything that is not pinned.
    pub(super) fn new(problem: &'a Problem<'a>, prices: Prices<'a>, memory_price: f64) -> Self {
        let mut types = HashMap::new();
        let links = problem.links.iter().enumerate();
        let mut labelling = Self {
            problem,
            labels: Vec::new(),
            prices,
            memory_price,
            allowed: vec![1.0; problem.sites.len()],
            outputs_fixed: false,
            shardings: Vec::new(),
            layouts: HashMap::new(),
            type_ids: links.map(|(index, link)| *types.entry(link.ty).or_insert(index)).collect(),
            reshards: HashMap::new(),
        };
        for (index, site) in problem.sites.iter().enumerate() {
            let mut strategy = Strategy::replicated(&site.rule);
            for (axes, pin) in strategy.factors.iter_mut().zip(&site.pins) {
                *axes = pin.clone().unwrap_or_default();
            }
            let label = labelling.label(index, strategy);
            labelling.labels.push(label);
        }
        labelling
    }

    /// Makes sharing out a contraction worth almost any traffic.
    pub(super) fn insist_on_sharing(&mut self) {
        self.allow(|_, _| 0.0);
    }

    /// From now on no contraction may be shared out less, and the outputs stay as they are.
    pub(super) fn keep_sharing_and_outputs(&mut self) {
        self.outputs_fixed = true;
        self.allow(|site, strategy| strategy.share(&site.rule));
    }

    fn allow(&mut self, share: impl Fn(&Site<'_>, &Strategy) -> f64) {
        for (index, site) in self.problem.sites.iter().enumerate() {
            self.allowed[index] = share(site, &self.labels[index].strategy);
            self.labels[index].cost = self.cost(index, &self.labels[index]);
        }
    }

    pub(super) fn into_strategies(self) -> Vec<Strategy> {
        self.labels.into_iter().map(|label| label.strategy).collect()
    }

    /// What the search minimises.
    pub(super) fn total(&mut self) -> f64 {
        let holding = |(site, label): (usize, &Label)| label.cost - self.running(site, label);
        self.labels.iter().enumerate().map(holding).sum::<f64>() + self.score().seconds
    }

    /// Adds up the labelling, without the price of memory.
    pub(super) fn score(&mut self) -> Score {
        let (problem, mut score) = (self.problem, Score::default());
        score.seconds =
            (0..problem.sites.len()).map(|site| self.running(site, &self.labels[site])).sum();
        for (index, link) in problem.links.iter().enumerate() {
            let (maker, from) =
                (&problem.sites[link.site], self.labels[link.site].results[link.result]);
            let settled_once = !self.sharding(from).pending.is_empty();
            let demand = |own: &Use| {
                (
                    self.labels[own.site].operands[own.operand],
                    own.backward && !settled_once,
                    own.weight as u64,
                )
            };
            for (to, _, weight) in link.uses.iter().map(demand).collect::<BTreeSet<_>>() {
                score.seconds += link.count * weight as f64 * self.reshard(index, from, to);
            }
            let per_microbatch = maker
                .node
                .is_some_and(|(_, node)| node.origin.stage.is_some() && node.op != Op::Accumulate);
            let total =
                if per_microbatch { &mut score.microbatch_bytes } else { &mut score.step_bytes };
            *total += held_bytes(maker, link, self.sharding(from));
        }
        score
    }

    /// Whether a site may take a strategy.
    pub(super) fn permits(&self, index: usize, strategy: &Strategy) -> bool {
        let site = &self.problem.sites[index];
        let kept = |(pin, axes): (&Option<Axes>, &Axes)| pin.as_ref().is_none_or(|pin| pin == axes);
        site.pins.iter().zip(&strategy.factors).all(kept)
            && (!self.outputs_fixed || !site.is_output || *strategy == self.labels[index].strategy)
            && strategy.is_valid(&site.rule)
    }

    pub(super) fn label(&mut self, site: usize, strategy: Strategy) -> Label {
        let rule = &self.problem.sites[site].rule;
        let operands =
            (0..rule.operands.len()).map(|i| self.intern(strategy.operand(rule, i))).collect();
        let results =
            (0..rule.results.len()).map(|i| self.intern(strategy.result(rule, i))).collect();
        let label = Label { strategy, operands, results, cost: 0.0 };
        Label { cost: self.cost(site, &label), ..label }
    }

    pub(super) fn sharding(&self, layout: Layout) -> &Sharding {
        &self.shardings[layout as usize]
    }

    /// The cost of taking one value of a link from one layout to another.
    pub(super) fn reshard(&mut self, link: usize, from: Layout, to: Layout) -> f64 {
        if from == to {
            return 0.0;
        }
        let (ty, all) = (self.problem.links[link].ty, &self.shardings);
        let cost = || self.prices.reshard(ty, &all[from as usize], &all[to as usize]);
        *self.reshards.entry((self.type_ids[link], from, to)).or_insert_with(cost)
    }

    fn intern(&mut self, sharding: Sharding) -> Layout {
        *self.layouts.entry(sharding).or_insert_with_key(|sharding| {
            self.shardings.push(sharding.clone());
            self.shardings.len() as Layout - 1
        })
    }

    fn cost(&self, index: usize, label: &Label) -> f64 {
        let site = &self.problem.sites[index];
        let holding = site.ports.iter().map(|&(port, link)| match port {
            Port::Result(result) => self.holding(site, link, self.sharding(label.results[result])),
            Port::Operand(_) => 0.0,
        });
        holding.sum::<f64>() + self.running(index, label)
    }

    /// The cost of a site's own work and exchanges.
    fn running(&self, index: usize, label: &Label) -> f64 {
        let site = &self.problem.sites[index];
        let Some((graph, node)) = site.node else { return 0.0 };
        let bytes = |value, layout| shard_bytes(graph.ty(value), self.sharding(layout));
        let operands = node.operands.iter().zip(&label.operands).enumerate();
        let read: f64 =
            operands.map(|(i, (&x, &layout))| reads(&node.op, i) * bytes(x, layout)).sum();
        let written: f64 =
            node.results.iter().zip(&label.results).map(|(&y, &layout)| bytes(y, layout)).sum();
        let share = label.strategy.share(&site.rule);
        let weighted =
            self.prices.local * share + INSISTENCE * (share - self.allowed[index]).max(0.0);
        let exchanges = label.strategy.divided().map(|(factor, axes)| {
            let sent = match site.rule.factors[factor].kind {
                FactorKind::Merge => {
                    let results = node.results.iter().zip(&label.results);
                    let shards: Vec<_> = results.map(|(&y, &layout)| bytes(y, layout)).collect();
                    merge_bytes(&node.op, &site.rule, &shards, axes.size())
                }
                FactorKind::Pass if !matches!(node.op, Op::Reshape(_)) => 0.0,
                _ => self.halo_bytes(graph, node, &site.rule, label, factor),
            };
            if sent > 0.0 { self.prices.collective(sent, axes) } else { 0.0 }
        });
        let running = weighted * flop_seconds(graph, node, self.prices.target)
            + self.prices.memory(read + writes(&node.op) * written)
            + exchanges.sum::<f64>();
        site.weight * running
    }

    /// The cost of the memory that a link's values take.
    fn holding(&self, site: &Site<'_>, link: usize, sharding: &Sharding) -> f64 {
        let link = &self.problem.links[link];
        // Keeping a gathered weight for the backward pass must cost more than gathering it again.
        let runs = link.uses.iter().map(|reader| reader.weight).fold(0.0, f64::max);
        let regather =
            if link.copy_of_input { 1.5 * runs / self.prices.target.slow.bandwidth } else { 0.0 };
        // Like a view, a relay counts a little, so that it follows its neighbours.
        let following = if site.node.is_none() {
            link.count * shard_bytes(link.ty, sharding) / 64.0
        } else {
            0.0
        };
        held_bytes(site, link, sharding) * (self.memory_price + regather)
            + self.prices.memory(following)
    }

    /// The bytes that a device fetches from its neighbours along a factor.
    fn halo_bytes(
        &self,
        graph: &Graph,
        node: &Node,
        rule: &Rule,
        label: &Label,
        factor: usize,
    ) -> f64 {
        let operands: SmallVec<[&Type; 4]> = node.operands.iter().map(|&x| graph.ty(x)).collect();
        let (result, parts) = (graph.ty(node.results[0]), label.strategy.factors[factor].size());
        let size = rule.factors[factor].size;
        let fetched = |ty: &Type, layout, dim: usize, rows: usize| {
            let sharding = self.sharding(layout);
            shard_bytes(ty, sharding) * rows as f64
                / ty.shape[dim].div_ceil(sharding.dims[dim].size()) as f64
        };
        if matches!(node.op, Op::Reshape(_)) {
            // An uneven major factor has other shards than the dimension that it is part of.
            let sides = [
                (operands[0], label.operands[0], &rule.operands[0]),
                (result, label.results[0], &rule.results[0]),
            ];
            let retile = |(ty, layout, dims): (&Type, Layout, _)| {
                let dim = Rule::dim_of(dims, factor).filter(|_| !size.is_multiple_of(parts))?;
                let (n, block) =
                    (ty.shape[dim], (size.div_ceil(parts) * (ty.shape[dim] / size)) as i64);
                let rows = foreign(n, n.div_ceil(parts), parts, |i| {
                    i as i64 * block..(i as i64 + 1) * block
                });
                Some(fetched(ty, layout, dim, rows))
            };
            return sides.into_iter().filter_map(retile).sum();
        }
        let halo = |(i, &ty): (usize, &&Type)| {
            let dim = Rule::dim_of(&rule.operands[i], factor)
                .filter(|_| graph.splat(node.operands[i]).is_none())?;
            let (access, n) = (Access::of(&node.op, &operands, result, i, dim)?, ty.shape[dim]);
            Some(fetched(
                ty,
                label.operands[i],
                dim,
                foreign(n, n.div_ceil(parts), parts, |at| access.needed(at, parts)),
            ))
        };
        operands.iter().enumerate().filter_map(halo).sum()
    }
}

/// The bytes that a device sends to merge results of these sizes among `group` devices.
fn merge_bytes(op: &Op, rule: &Rule, results: &[f64], group: usize) -> f64 {
    let all_reduce = Collective::AllReduce(Reducer::Max);
    let mut sent = 0.0;
    for (result, &bytes) in results.iter().enumerate() {
        sent += match op {
            Op::TopK(_) | Op::Reduce { reducer: Reducer::Region, .. } => {
                Collective::AllGather(0).bytes_sent(bytes, group)
            }
            Op::Composite(_) | Op::Custom(_) => {
                rule.shards.all_reduces(result) as f64 * all_reduce.bytes_sent(bytes, group)
            }
            _ => all_reduce.bytes_sent(bytes, group),
        };
    }
    sent
}

/// The memory that a link's values take for much of the step.
fn held_bytes(maker: &Site<'_>, link: &Link<'_>, sharding: &Sharding) -> f64 {
    // But for an accumulator, a sum is settled as soon as it is made.
    let accumulates = maker.node.is_some_and(|(_, node)| node.op == Op::Accumulate);
    let parts = if accumulates { 1 } else { sharding.pending.size() };
    if link.held { link.count * shard_bytes(link.ty, sharding) / parts as f64 } else { 0.0 }
}
