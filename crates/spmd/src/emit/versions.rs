//! Gives a value's shard in the layout that an op asks for.
//!
//! A value may be needed in several layouts. Each *version* is made once, from the one that is cheapest
//! to start from, and then shared. The exception is a version that is larger than its source, such as a
//! gathered weight: it serves only the pass that made it. The backward pass thus gathers the weight
//! again, as FSDP does with "reshard after forward".

use meshloom_ir::{FactorKind, Node, Op, Origin, Rule, Type, Value, Values};
use meshloom_sharding::{Sharding, Spec};

use super::{Emitter, reshard};
use crate::cost::{Prices, shard_bytes};
use crate::strategy::Strategy;
use crate::{Error, Result};

/// A value in one layout.
#[derive(Clone)]
pub(super) struct Version {
    pub(super) sharding: Sharding,
    /// The shard, in the per-device program.
    local: Value,
    only_for: Option<Pass>,
}

/// The forward or the backward pass of one pipeline stage.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Pass {
    is_backward: bool,
    stage: Option<u16>,
}

impl Pass {
    pub(super) fn of(origin: &Origin) -> Self {
        Self { is_backward: origin.is_backward(), stage: origin.stage }
    }
}

impl Emitter<'_> {
    pub(super) fn define(&mut self, value: Value, sharding: Sharding, local: Value) {
        self.versions[value].push(Version { sharding, local, only_for: None });
    }

    /// The shard of `value` in a layout, if that exists and serves every pass.
    pub(super) fn lasting_shard(&self, value: Value, wanted: &Sharding) -> Option<Value> {
        let fits = |version: &&Version| version.only_for.is_none() && version.sharding == *wanted;
        self.versions[value].iter().find(fits).map(|version| version.local)
    }

    /// The shard of `value` in a layout. Without a `reader`, it is for an output.
    pub(super) fn shard_of(
        &mut self,
        value: Value,
        wanted: &Sharding,
        reader: Option<&Node>,
    ) -> Result<Value> {
        if self.scope.edges[value].is_none() {
            return self.generate(value, wanted);
        }
        let ty = self.graph.ty(value);
        let this_pass = Pass::of(&self.b.origin);
        let versions = &self.versions[value];
        let is_usable = |version: &&Version| version.only_for.is_none_or(|pass| pass == this_pass);
        let usable: Vec<_> = versions.iter().filter(is_usable).collect();
        if let Some(ready) = usable.iter().find(|version| version.sharding == *wanted) {
            return Ok(ready.local);
        }

        let prices = Prices::traffic_first(&self.request.target);
        let cost = |version: &Version| prices.reshard(ty, &version.sharding, wanted);
        let cheapest = usable.iter().min_by(|a, b| cost(a).total_cmp(&cost(b)));
        let mut source = (*cheapest.expect("a value's first version serves every pass")).clone();
        let was_gathered_before = usable.len() < versions.len();
        if was_gathered_before {
            source.local = self.behind_barrier(source.local);
        }

        self.b.origin.reason = Some(self.explain(ty, &source.sharding, wanted, reader)?.into());
        let devices = self.request.mesh.size();
        let local =
            reshard::reshard(&mut self.b, source.local, ty, &source.sharding, wanted, devices);
        self.b.origin.reason = None;

        let grows = shard_bytes(ty, wanted) > shard_bytes(ty, &source.sharding);
        // What a stage makes of a value from outside the microbatches' loop must stay in that stage.
        let enters_loop = this_pass.stage.is_some()
            && self.graph.producer(value).is_none_or(|node| node.origin.stage.is_none());
        let only_for = source.only_for.or((grows || enters_loop).then_some(this_pass));
        self.versions[value].push(Version { sharding: wanted.clone(), local, only_for });
        Ok(local)
    }

    /// The reason for a reshard, as the plan shows it, or the error if the request forbids it.
    fn explain(
        &self,
        ty: &Type,
        from: &Sharding,
        to: &Sharding,
        reader: Option<&Node>,
    ) -> Result<String> {
        let op = reader.map_or("the result".into(), |node| node.op.name());
        let is_whole = |sharding: &Sharding| sharding.split_axes().next().is_none();
        let gathers_whole = is_whole(to) && !is_whole(from);
        let is_asked_for = reader.is_none_or(|node| node.op.is_marker());
        if gathers_whole && self.request.forbid_full_gathers && !is_asked_for {
            let place = self.b.origin.source.clone();
            return Err(Error::FullGather { place, op, ty: ty.clone() });
        }
        let is_partial = !from.pending.is_empty();
        let [from, to] = [from, to].map(|sharding| Spec::describe(sharding, &self.request.mesh));
        Ok(if is_partial {
            format!("the partial sums of {ty} are reduced into {to}")
        } else if gathers_whole {
            format!("{op} needs the whole {ty}, which is split as {from}")
        } else {
            format!("{op} needs {ty} as {to}, not {from}")
        })
    }

    /// Keeps a second gather from being merged with the first, or run before it is needed: it waits
    /// for the latest op of its pass.
    fn behind_barrier(&mut self, local: Value) -> Value {
        let this_pass = Pass::of(&self.b.origin);
        let mut operands = Values::from_slice(&[local]);
        if this_pass.stage.is_none()
            && let Some(latest) = self.latest
            && self.b.producer(latest).is_some_and(|node| Pass::of(&node.origin) == this_pass)
        {
            operands.push(latest);
        }
        self.b.op(Op::Barrier, &operands)
    }

    /// Computes a value that is made from scalars, such as a mask, straight in the wanted layout.
    fn generate(&mut self, value: Value, wanted: &Sharding) -> Result<Value> {
        if let Some(ready) = self.lasting_shard(value, wanted) {
            return Ok(ready);
        }
        let graph = self.graph;
        let node = graph.producer(value).expect("what is made from scalars is the result of an op");
        let rule = Rule::of(graph, node);
        let strategy =
            strategy_giving(node, &rule, wanted).unwrap_or_else(|| Strategy::replicated(&rule));

        let reader = std::mem::replace(&mut self.b.origin, node.origin.clone());
        let made = self.op(node, &rule, &strategy)?[0];
        let made_as = strategy.result(&rule, 0);
        let devices = self.request.mesh.size();
        let local = reshard::reshard(&mut self.b, made, graph.ty(value), &made_as, wanted, devices);
        self.b.origin = reader;
        self.define(value, wanted.clone(), local);
        Ok(local)
    }
}

/// The strategy under which `node` gives its result as `wanted` with no communication, if there is one.
fn strategy_giving(node: &Node, rule: &Rule, wanted: &Sharding) -> Option<Strategy> {
    if matches!(node.op, Op::Reshape(_)) && !wanted.is_replicated() {
        return None;
    }
    let mut strategy = Strategy::replicated(rule);
    for (factors, axes) in rule.results[0].iter().zip(&wanted.dims) {
        strategy.split(rule, factors, axes)?;
    }
    let passes_through = strategy.divided().all(|(factor, _)| {
        Rule::dim_of(&rule.results[0], factor).is_some()
            && rule.factors[factor].kind == FactorKind::Pass
    });
    passes_through.then_some(strategy)
}
