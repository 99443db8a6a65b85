//! Writes the per-device program, given a strategy for every op.

mod blocks;
mod control;
mod defined;
mod device;
mod fetch;
mod halo;
mod indexed;
mod local;
mod merge;
mod regroup;
mod reshard;
mod unpool;

use meshloom_ir::{Builder, FactorKind, Graph, Node, Op, Origin, Phase, Rule, Value, Values};
use meshloom_sharding::{Sharding, Spec};
use smallvec::smallvec;

use self::local::ShardedOp;
use self::regroup::Part;
use crate::cost::{Prices, shard_bytes};
use crate::search::{Scope, Solution};
use crate::strategy::Strategy;
use crate::{Error, Request, Result};

pub(crate) fn program(
    graph: &Graph,
    solution: &Solution<'_>,
    request: &Request,
    inputs: &[Sharding],
    outputs: &[Sharding],
) -> Result<Graph> {
    let _span = tracing::debug_span!("emit").entered();
    Emitter::new(graph, &solution.scope, solution, request).run(inputs, outputs)
}

/// Emits one graph or region.
struct Emitter<'a> {
    graph: &'a Graph,
    scope: &'a Scope,
    solution: &'a Solution<'a>,
    request: &'a Request,
    b: Builder,
    /// For each value, the layouts in which it exists so far.
    versions: Vec<Vec<Version>>,
    /// For each value, how often it is read.
    uses: Vec<u32>,
    /// The result of the latest op.
    latest: Option<Value>,
}

#[derive(Clone)]
struct Version {
    sharding: Sharding,
    local: Value,
    /// A version that is larger than its source serves only the pass that made it, so that a
    /// gathered weight is freed after the forward pass.
    only_for: Option<Pass>,
}

/// Whether an op is part of the backward pass, and its pipeline stage.
type Pass = (bool, Option<u16>);

fn pass(origin: &Origin) -> Pass {
    (origin.phase != Phase::Forward, origin.stage)
}

impl<'a> Emitter<'a> {
    fn new(
        graph: &'a Graph,
        scope: &'a Scope,
        solution: &'a Solution<'a>,
        request: &'a Request,
    ) -> Self {
        let (versions, uses) = (vec![Vec::new(); graph.value_count()], graph.use_counts());
        Self { graph, scope, solution, request, b: Builder::new(), versions, uses, latest: None }
    }

    fn run(mut self, inputs: &[Sharding], outputs: &[Sharding]) -> Result<Graph> {
        let graph = self.graph;
        for (&input, sharding) in graph.inputs().iter().zip(inputs) {
            let local =
                self.b.input(graph.ty(input).with_shape(sharding.padded_shape(graph.shape(input))));
            self.define(input, sharding.clone(), local);
        }
        for (index, node) in graph.nodes().iter().enumerate() {
            let sites = self.scope.sites[index].clone();
            self.b.origin = node.origin.clone();
            if matches!(node.op, Op::While | Op::Case | Op::Barrier | Op::Manual { .. }) {
                self.control(index, node, sites)?;
            } else if !sites.is_empty() {
                let (rule, strategy) = self.solution.site(sites.start);
                self.latest = self.op(node, rule, strategy)?.first().copied();
                self.settle_sums(node)?;
            }
            self.b.check()?;
        }
        let mut locals = Vec::new();
        for (&output, sharding) in graph.outputs().iter().zip(outputs) {
            self.b.origin =
                graph.producer(output).map(|node| node.origin.clone()).unwrap_or_default();
            locals.push(self.fetch(output, sharding, None)?);
        }
        Ok(self.b.finish(locals)?)
    }

    fn op(&mut self, node: &'a Node, rule: &Rule, strategy: &Strategy) -> Result<Values> {
        let task = ShardedOp { graph: self.graph, node, rule, strategy };
        let wanted = |(index, &operand)| (operand, strategy.operand(rule, index));
        let operands = node.operands.iter().enumerate().map(wanted);
        let locals = match node.op {
            Op::Concat(dim) if strategy.divided().any(|(factor, _)| factor == dim) => {
                let parts =
                    operands.map(|(operand, wanted)| self.part(operand, dim, &wanted, node));
                let parts: Vec<_> = parts.collect::<Result<_>>()?;
                smallvec![task.concat(&mut self.b, &parts, dim)]
            }
            _ => {
                let shards = operands.map(|(x, wanted)| self.fetch(x, &wanted, Some(node)));
                let shards = shards.collect::<Result<_>>()?;
                task.emit(&mut self.b, shards)
            }
        };
        for (index, (&result, &local)) in node.results.iter().zip(&locals).enumerate() {
            self.define(result, strategy.result(rule, index), local);
        }
        Ok(locals)
    }

    /// An operand of a concatenation. A slice that has no other use is read from its source, so that
    /// its elements move only once.
    fn part(&mut self, value: Value, dim: usize, wanted: &Sharding, reader: &Node) -> Result<Part> {
        let graph = self.graph;
        if let Some(slice) = graph.producer(value)
            && let Op::Slice { start, shape, strides } = &slice.op
            && let whole = graph.shape(slice.operands[0])
            && (0..shape.len()).all(|d| strides[d] == 1 && (d == dim || shape[d] == whole[d]))
            && (self.uses[value.index()], pass(&slice.origin)) == (1, pass(&reader.origin))
            && let Some(source) = self.versions[slice.operands[0].index()]
                .iter()
                .find(|version| version.only_for.is_none() && version.sharding == *wanted)
        {
            return Ok(Part { local: source.local, size: whole[dim], start: start[dim] });
        }
        let local = self.fetch(value, wanted, Some(reader))?;
        Ok(Part { local, size: graph.shape(value)[dim], start: 0 })
    }

    /// Reduces a pending sum at once, unless a reader takes the addends, which are larger.
    fn settle_sums(&mut self, node: &'a Node) -> Result<()> {
        for &result in &node.results {
            let pending = &self.versions[result.index()][0].sharding.pending;
            let Some(link) = self.scope.links[result.index()].filter(|_| !pending.is_empty())
            else {
                continue;
            };
            let demands: Vec<_> = self.solution.demands(link).collect();
            let bytes = |sharding: &&Sharding| shard_bytes(self.graph.ty(result), sharding) as u64;
            let largest = demands.iter().rev().max_by_key(bytes);
            if let Some(demand) =
                largest.filter(|_| demands.iter().all(|demand| demand.pending != *pending))
            {
                if node.op == Op::Accumulate {
                    self.b.origin.stage = None;
                }
                self.fetch(result, demand, Some(node))?;
            }
        }
        Ok(())
    }

    fn define(&mut self, value: Value, sharding: Sharding, local: Value) {
        self.versions[value.index()].push(Version { sharding, local, only_for: None });
    }

    /// The shard of `value` in a layout, made from the version that is cheapest to start from.
    fn fetch(&mut self, value: Value, wanted: &Sharding, reader: Option<&Node>) -> Result<Value> {
        if self.scope.links[value.index()].is_none() {
            return self.generate(value, wanted);
        }
        let (ty, now) = (self.graph.ty(value), pass(&self.b.origin));
        let versions = &self.versions[value.index()];
        let usable =
            || versions.iter().filter(|version| version.only_for.is_none_or(|pass| pass == now));
        if let Some(ready) = usable().find(|version| version.sharding == *wanted) {
            return Ok(ready.local);
        }
        let prices = Prices::traffic_first(&self.request.target);
        let costs =
            usable().map(|version| (prices.reshard(ty, &version.sharding, wanted), version));
        let mut source =
            costs.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(&versions[0], |best| best.1).clone();
        if usable().count() < versions.len() {
            source.local = self.hold_back(source.local);
        }

        let reader_name = reader.map_or("the result".into(), |node| node.op.name());
        let is_whole = |sharding: &Sharding| sharding.split_axes().next().is_none();
        let gathers_whole = is_whole(wanted) && !is_whole(&source.sharding);
        if gathers_whole
            && self.request.forbid_full_gathers
            && reader.is_some_and(|node| !node.op.is_marker())
        {
            return Err(Error::FullGather {
                place: self.b.origin.source.clone(),
                op: reader_name,
                ty: ty.clone(),
            });
        }
        let [from, to] =
            [&source.sharding, wanted].map(|sharding| Spec::describe(sharding, &self.request.mesh));
        let reason = match source.sharding.pending.is_empty() {
            true if gathers_whole => {
                format!("{reader_name} needs the whole {ty}, which is split as {from}")
            }
            true => format!("{reader_name} needs {ty} as {to}, not {from}"),
            false => format!("the addends of {ty} are summed into {to}"),
        };
        self.b.origin.reason = Some(reason.into());
        let devices = self.request.mesh.size();
        let local =
            reshard::reshard(&mut self.b, source.local, ty, &source.sharding, wanted, devices);
        self.b.origin.reason = None;
        let grows = shard_bytes(ty, wanted) > shard_bytes(ty, &source.sharding);
        // What a stage makes of a value from outside the microbatches' loop must stay in that stage.
        let enters_loop = now.1.is_some()
            && self.graph.producer(value).is_none_or(|node| node.origin.stage.is_none());
        let only_for = source.only_for.or((grows || enters_loop).then_some(now));
        self.versions[value.index()].push(Version { sharding: wanted.clone(), local, only_for });
        Ok(local)
    }

    /// Keeps a second gather from being merged with the first, or run before it is needed.
    fn hold_back(&mut self, local: Value) -> Value {
        let in_this_pass = |latest: &Value| {
            self.b.origin.stage.is_none()
                && self
                    .b
                    .producer(*latest)
                    .is_some_and(|node| pass(&node.origin) == pass(&self.b.origin))
        };
        let operands: Values =
            [local].into_iter().chain(self.latest.filter(in_this_pass)).collect();
        self.b.op(Op::Barrier, &operands)
    }

    /// Computes a free value straight in the layout that is needed.
    fn generate(&mut self, value: Value, wanted: &Sharding) -> Result<Value> {
        let graph = self.graph;
        let ready = self.versions[value.index()].iter().find(|version| version.sharding == *wanted);
        let node = match (ready, graph.producer(value)) {
            (Some(ready), _) => return Ok(ready.local),
            (None, node) => node.expect("a free value is the result of an op"),
        };
        let rule = Rule::of(graph, node);
        let mut strategy = Strategy::replicated(&rule);
        let divides = |(dim, axes): (&_, &_)| {
            strategy.split(&rule, smallvec::SmallVec::as_slice(dim), axes).is_some()
        };
        let divided = rule.results[0].iter().zip(&wanted.dims).all(divides);
        let plain = |(factor, _)| {
            Rule::dim_of(&rule.results[0], factor).is_some()
                && rule.factors[factor].kind == FactorKind::Pass
        };
        if !divided
            || !strategy.divided().all(plain)
            || (matches!(node.op, Op::Reshape(_)) && !wanted.is_replicated())
        {
            strategy = Strategy::replicated(&rule);
        }
        let reader = std::mem::replace(&mut self.b.origin, node.origin.clone());
        let (made, sharding) = (self.op(node, &rule, &strategy)?[0], strategy.result(&rule, 0));
        let local = reshard::reshard(
            &mut self.b,
            made,
            graph.ty(value),
            &sharding,
            wanted,
            self.request.mesh.size(),
        );
        self.b.origin = reader;
        self.define(value, wanted.clone(), local);
        Ok(local)
    }
}
