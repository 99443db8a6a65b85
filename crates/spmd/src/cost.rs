//! The cost model: what ops and collectives take on a [`Target`].

use meshloom_ir::{Collective, Graph, Node, Op, Origin, Type, flops};
use meshloom_mesh::{Axes, Target};
use meshloom_sharding::Sharding;

use crate::route::{Step, StepKind, route};

/// How often a loop is taken to run, since its condition is not known beforehand.
pub(crate) const ASSUMED_TRIPS: f64 = 8.0;

/// What one device does in one run of a per-device program. A loop's body counts once, and a
/// conditional counts all of its branches.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Work {
    /// The floating-point operations of its contractions.
    pub flops: f64,
    /// The estimated seconds of everything but the collectives.
    pub compute_seconds: f64,
    /// The collectives, in order.
    pub transfers: Vec<Transfer>,
}

/// One collective of a per-device program.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// Its name, such as `all_gather`.
    pub kind: String,
    /// The axes of its groups.
    pub axes: Axes,
    /// The bytes that a device sends, in a ring.
    pub bytes: f64,
    /// Its estimated seconds.
    pub seconds: f64,
    /// The line that caused it, and the reason.
    pub origin: Origin,
}

impl Work {
    /// Adds up a per-device program.
    pub fn of(program: &Graph, target: &Target) -> Self {
        let mut work = Self::default();
        work.add(program, target);
        work
    }

    /// The bytes that a device sends.
    pub fn bytes_sent(&self) -> f64 {
        self.transfers.iter().fold(0.0, |total, transfer| total + transfer.bytes)
    }

    /// The estimated seconds of a run, with no overlap of computing and sending.
    pub fn seconds(&self) -> f64 {
        self.compute_seconds + self.transfers.iter().map(|transfer| transfer.seconds).sum::<f64>()
    }

    fn add(&mut self, graph: &Graph, target: &Target) {
        let mut derived = vec![false; graph.value_count()];
        graph
            .inputs()
            .iter()
            .for_each(|input| derived[input.index()] = graph.ty(*input).rank() > 0);
        for node in graph.nodes() {
            let bytes = |&value: &_| graph.ty(value).bytes() as f64;
            // What depends on no tensor is made where it is used, and never stored.
            let stored =
                !is_cheap(&node.op) || node.operands.iter().any(|value| derived[value.index()]);
            node.results
                .iter()
                .for_each(|&value| derived[value.index()] = stored && graph.ty(value).rank() > 0);
            match &node.op {
                Op::While | Op::Case => {
                    node.regions.iter().for_each(|region| self.add(region, target))
                }
                Op::Collective { axes, kind } => {
                    let bytes = kind.bytes_sent(node.operands.iter().map(bytes).sum(), axes.size());
                    let (kind, origin) = (node.op.name(), node.origin.clone());
                    let seconds = Prices::real(target).collective(bytes, axes);
                    self.transfers.push(Transfer {
                        kind,
                        axes: axes.clone(),
                        bytes,
                        seconds,
                        origin,
                    });
                }
                op if stored => {
                    let reads =
                        node.operands.iter().enumerate().map(|(i, x)| reads(op, i) * bytes(x));
                    let moved: f64 =
                        reads.chain(node.results.iter().map(|y| writes(op) * bytes(y))).sum();
                    self.flops += flops(graph, node);
                    self.compute_seconds +=
                        flop_seconds(graph, node, target) + moved / target.memory_bandwidth;
                }
                _ => {}
            }
        }
    }
}

pub(crate) fn flop_seconds(graph: &Graph, node: &Node, target: &Target) -> f64 {
    let narrow = node.operands.first().is_some_and(|&x| graph.ty(x).dtype.bytes() < 4);
    flops(graph, node) / if narrow { target.flops_bf16 } else { target.flops_f32 }
}

/// Whether an op is cheaper to repeat than its result is to keep or to send.
pub(crate) fn is_cheap(op: &Op) -> bool {
    op.is_elementwise()
        || matches!(op, Op::Constant(_) | Op::Iota { .. } | Op::AxisIndex(_) | Op::Broadcast { .. })
        || matches!(op, Op::Reshape(_) | Op::Transpose(_) | Op::Slice { .. } | Op::Concat(_))
}

/// Whether an op's results are its operands' memory, seen another way.
pub(crate) fn is_view(op: &Op) -> bool {
    op.is_marker()
        || matches!(op, Op::Reshape(_) | Op::Broadcast { .. } | Op::Transpose(_) | Op::Slice { .. })
}

/// How often an op passes over an operand in memory.
pub(crate) fn reads(op: &Op, operand: usize) -> f64 {
    match op {
        Op::Gather(_) | Op::DynamicSlice(_) | Op::Scatter { .. } | Op::DynamicUpdate
            if operand == 0 =>
        {
            0.0
        }
        _ if op.is_elementwise() || is_view(op) => 0.0,
        _ => 1.0,
    }
}

/// How often an op passes over a result. Most links of an elementwise chain stay in the cache, and
/// a view counts a little, so that it follows its neighbours' layout.
pub(crate) fn writes(op: &Op) -> f64 {
    match op {
        _ if is_view(op) => 1.0 / 64.0,
        _ if op.is_elementwise() => 0.5,
        _ => 1.0,
    }
}

/// What the choice of layouts minimises.
#[derive(Clone, Copy)]
pub(crate) struct Prices<'a> {
    pub(crate) target: &'a Target,
    /// The weight of a device's own work, beside a weight of 1 for sending.
    pub(crate) local: f64,
    /// The weight of latency.
    pub(crate) latency: f64,
}

impl<'a> Prices<'a> {
    /// Estimated seconds.
    pub(crate) fn real(target: &'a Target) -> Self {
        Self { target, local: 1.0, latency: 1.0 }
    }

    /// Bytes sent come first. Latency only breaks ties, since small collectives are combined and a
    /// model's layouts should not change with its size.
    pub(crate) fn traffic_first(target: &'a Target) -> Self {
        Self {
            target,
            local: 1.0 / 32.0,
            latency: 8.0 / (target.fast.bandwidth * target.fast.latency),
        }
    }

    pub(crate) fn collective(&self, bytes_sent: f64, axes: &Axes) -> f64 {
        let link = self.target.link(axes);
        bytes_sent / link.bandwidth + self.latency * link.latency * (axes.size() as f64).log2()
    }

    pub(crate) fn memory(&self, bytes: f64) -> f64 {
        self.local * bytes / self.target.memory_bandwidth
    }

    pub(crate) fn reshard(&self, ty: &Type, from: &Sharding, to: &Sharding) -> f64 {
        let steps = route(&ty.shape, from, to);
        let starts = [from].into_iter().chain(steps.iter().map(|step| &step.after));
        let cost = |(step, before): (&Step, &Sharding)| {
            let (after, group) = (shard_bytes(ty, &step.after), step.axes.size());
            let sending = match &step.kind {
                StepKind::Slice(_) | StepKind::MakePending => 0.0,
                StepKind::Collective(kind @ Collective::ReduceScatter(_)) => {
                    self.collective(kind.bytes_sent(after * group as f64, group), &step.axes)
                }
                StepKind::Collective(kind) => {
                    self.collective(kind.bytes_sent(shard_bytes(ty, before), group), &step.axes)
                }
                // Many rounds of small permutes use the links badly, and make a long program.
                StepKind::Blocks => {
                    let rounds = rounds(before, &step.after);
                    rounds
                        * self.collective(
                            after / rounds * (1.0 + (rounds / 16.0).powi(2)),
                            &step.axes,
                        )
                }
            };
            sending + self.memory(2.0 * after)
        };
        steps.iter().zip(starts).map(cost).sum()
    }
}

/// About how many old shards a new one overlaps, or the other way round.
fn rounds(from: &Sharding, to: &Sharding) -> f64 {
    let overlaps = |a: &Sharding, b: &Sharding| {
        a.dims.iter().zip(&b.dims).map(|(a, b)| a.size().div_ceil(b.size())).product::<usize>()
    };
    overlaps(from, to).max(overlaps(to, from)) as f64
}

pub(crate) fn shard_bytes(ty: &Type, sharding: &Sharding) -> f64 {
    let sizes = ty.shape.iter().zip(&sharding.dims).map(|(size, axes)| size.div_ceil(axes.size()));
    (sizes.product::<usize>() * ty.dtype.bytes()) as f64
}
