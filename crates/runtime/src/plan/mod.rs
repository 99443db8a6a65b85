//! What a computation will hold and send, and why, found without running it.

mod html;
mod text;

use std::time::Instant;

use hashbrown::HashMap;
use meshloom_autoshard::Candidate;
use meshloom_ir::{Origin, Type, Value};
use meshloom_mesh::Target;
use meshloom_pipeline::{Estimate, Lowered, Port};
use meshloom_sharding::{Placement, Spec};

pub use self::text::human_bytes;
use crate::lower::lower;
use crate::{Computation, Result};

/// The compiler's decisions for a computation. It displays as a report in which repeated layers are
/// grouped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The hardware that it is for.
    pub target: Target,
    /// The programs, the mesh and the pipeline's timetable.
    pub lowered: Lowered,
    /// The step's time, memory and traffic.
    pub estimate: Estimate,
    /// The inputs, and then the outputs that replace no input.
    pub tensors: Vec<PlannedTensor>,
    /// Every collective, in the programs' order.
    pub collectives: Vec<PlannedCollective>,
    /// What auto-sharding weighed, its choice first. Empty without it.
    pub candidates: Vec<Candidate>,
    /// How long the compiler took.
    pub planning_seconds: f64,
}

/// An input or an output.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlannedTensor {
    /// Its name. Outputs are `out0`, `out1`...
    pub name: String,
    /// Its type, over all devices.
    pub ty: Type,
    /// Its layout.
    pub placement: Placement,
    /// The bytes of one device's shard.
    pub shard_bytes: u64,
    /// The pipeline rank that holds it, unless all do.
    pub rank: Option<usize>,
}

/// One collective, or several that are alike.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlannedCollective {
    /// Such as `all_gather`.
    pub kind: String,
    /// The mesh axes of its groups.
    pub axes: Vec<String>,
    /// How often it runs in a step.
    pub runs: usize,
    /// The bytes that a device sends in all those runs.
    pub bytes: f64,
    /// Their estimated seconds.
    pub seconds: f64,
    /// The line that caused it.
    pub source: String,
    /// Why it is there.
    pub reason: String,
}

impl Plan {
    /// Compiles a computation as far as its per-device programs.
    pub fn new(computation: &Computation, target: &Target) -> Result<Self> {
        let start = Instant::now();
        let (lowered, estimate, candidates) = lower(computation, target)?;
        let graph = &computation.graph;
        let tensor = |name: String, value: Value, port: &Port| PlannedTensor {
            name,
            ty: graph.ty(value).clone(),
            placement: port.placement.clone(),
            shard_bytes: port.shard_bytes,
            rank: (port.slots.len() < lowered.ranks.len()).then(|| port.slots[0].0),
        };
        let inputs = (0..lowered.inputs.len()).map(|at| {
            tensor(computation.names[at].clone(), graph.inputs()[at], &lowered.inputs[at])
        });
        let is_new = |at: &usize| computation.aliases.iter().all(|pair| pair.1 != *at);
        let outputs = (0..lowered.outputs.len())
            .filter(is_new)
            .map(|at| tensor(format!("out{at}"), graph.outputs()[at], &lowered.outputs[at]));
        let collectives =
            estimate.collectives.iter().map(|&(ref transfer, runs)| PlannedCollective {
                kind: transfer.kind.clone(),
                axes: lowered.ranks[0].mesh.axis_names(&transfer.axes),
                runs,
                bytes: transfer.bytes * runs as f64,
                seconds: transfer.seconds * runs as f64,
                source: transfer.origin.source.to_string(),
                reason: transfer
                    .origin
                    .reason
                    .as_deref()
                    .unwrap_or("a manual region asks for it")
                    .into(),
            });
        let (tensors, collectives) = (inputs.chain(outputs).collect(), collectives.collect());
        let planning_seconds = start.elapsed().as_secs_f64();
        Ok(Self {
            target: target.clone(),
            lowered,
            estimate,
            tensors,
            collectives,
            candidates,
            planning_seconds,
        })
    }

    /// The tensors, with those of repeated layers that are laid out alike under one pattern, such as
    /// `layers.*.up.weight`.
    pub fn tensor_groups(&self) -> Vec<(String, Vec<&PlannedTensor>)> {
        let alike = |own: &[&PlannedTensor]| {
            own.iter().all(|t| {
                (&t.ty, t.placement.sharding()) == (&own[0].ty, own[0].placement.sharding())
            })
        };
        let mut groups = Vec::new();
        for members in grouped(&self.tensors, |tensor| Origin::pattern(&tensor.name)) {
            match members.len() > 1 && alike(&members) {
                true => groups.push((Origin::pattern(&members[0].name).into(), members)),
                false => groups
                    .extend(members.into_iter().map(|tensor| (tensor.name.clone(), vec![tensor]))),
            }
        }
        groups
    }

    /// The layouts of the tensors whose names start with `prefix`, as rules for what follows it.
    pub fn rules(&self, prefix: &str) -> Vec<(String, Spec)> {
        let rule = |(name, members): (String, Vec<&PlannedTensor>)| {
            Some((name.strip_prefix(prefix)?.into(), members[0].placement.spec()))
        };
        self.tensor_groups().into_iter().filter_map(rule).collect()
    }

    /// The fullest device's peak memory: its inputs by the first part of their names, such as `model`
    /// and `optimizer`, and then all that the step makes.
    pub fn memory_by_kind(&self) -> Vec<(String, u64)> {
        let inputs = &self.tensors[..self.lowered.inputs.len()];
        let kind = |tensor: &PlannedTensor| {
            tensor.name.split_once('.').map_or("other inputs", |(kind, _)| kind).to_owned()
        };
        let groups = grouped(inputs, kind);
        let total = |members: Vec<&PlannedTensor>| {
            let held = members
                .iter()
                .filter(|own| own.rank.is_none_or(|rank| rank == self.estimate.fullest_rank));
            (kind(members[0]), held.map(|own| own.shard_bytes).sum())
        };
        let made = (
            "activations and gradients".into(),
            self.estimate.peak_bytes.saturating_sub(self.estimate.input_bytes),
        );
        groups.into_iter().map(total).chain([made]).filter(|kind| kind.1 > 0).collect()
    }

    /// The collectives, with those that differ only in their layer added up; the dearest first.
    pub fn collective_groups(&self) -> Vec<PlannedCollective> {
        let total = |members: Vec<&PlannedCollective>| PlannedCollective {
            runs: members.iter().map(|own| own.runs).sum(),
            bytes: members.iter().map(|own| own.bytes).sum(),
            seconds: members.iter().map(|own| own.seconds).sum(),
            ..members[0].clone()
        };
        let groups =
            grouped(&self.collectives, |own| (&own.kind, &own.axes, &own.source, &own.reason));
        let mut totals: Vec<_> = groups.into_iter().map(total).collect();
        totals.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        totals
    }
}

/// The items with equal keys together, in the order in which each key first comes.
fn grouped<'a, T, K: Eq + std::hash::Hash>(
    items: &'a [T],
    key: impl Fn(&'a T) -> K,
) -> Vec<Vec<&'a T>> {
    let (mut groups, mut places) = (Vec::new(), HashMap::new());
    for item in items {
        let next = groups.len();
        let place = *places.entry(key(item)).or_insert(next);
        groups.resize_with(next.max(place + 1), Vec::new);
        groups[place].push(item);
    }
    groups
}
