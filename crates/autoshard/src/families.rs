//! The outer choices: recomputation, stages, microbatches and the shape of the mesh.

use meshloom_ir::{Graph, Op};
use meshloom_mesh::{Mesh, MeshShape};
use meshloom_pipeline::Job;

const MOST_STAGES: usize = 16;
const MOST_MICROBATCHES: usize = 64;
/// The largest minor axis of a mesh with two.
const MOST_MINOR: usize = 64;

/// Jobs that differ only in the shape of a stage's mesh, and so share one differentiated graph.
pub(crate) struct Family {
    pub(crate) job: Job,
    /// The whole meshes to try.
    pub(crate) meshes: Vec<Mesh>,
    pub(crate) ranks: usize,
}

impl Family {
    /// How much longer a step takes for the ranks' waiting at its start and end.
    pub(crate) fn stretch(&self) -> f64 {
        let turns =
            self.job.pipelining.microbatches * self.job.pipelining.schedule.stages_per_rank();
        1.0 + (self.ranks - 1) as f64 / turns as f64
    }
}

/// Ladders of families. Each rung takes less memory than the one before, and more time.
///
/// Whatever the job already asks for is kept. Stages are tried only across slow links.
pub(crate) fn ladders(
    graph: &Graph,
    job: &Job,
    reshape: bool,
    short_of_memory: bool,
) -> Vec<Vec<Family>> {
    let trains =
        graph.any(&|node| matches!(node.op, Op::Gradient { .. } | Op::Batched { wrt: 1.., .. }));
    let mut batches = graph.nodes().iter().filter_map(|node| match node.op {
        Op::Batched { wrt, batch: 1.. } if wrt > 0 => Some(graph.shape(node.operands[wrt])[0]),
        _ => None,
    });
    let rows = batches.next().filter(|_| batches.next().is_none()).unwrap_or(1);
    let remats: &[bool] = if job.remat || !trains { &[job.remat] } else { &[false, true] };
    let mut ladders = Vec::new();
    for (axis, meshes) in arrangements(job, reshape, rows > 1) {
        let mesh = &meshes[0];
        let ranks =
            axis.as_ref().and_then(|name| mesh.named_axis(name).ok()).map_or(1, |axis| axis.size());
        let most = rows.min(MOST_MICROBATCHES);
        // A pipeline needs many microbatches to fill it; without one they only save memory.
        let fewest = if ranks > 1 { (8 * ranks).min(most) } else { 1 };
        let doubling = std::iter::successors(Some(fewest), |&count| {
            Some(2 * count).filter(|&next| next <= most)
        });
        let counts: Vec<_> = if job.pipelining.microbatches > 1 {
            vec![job.pipelining.microbatches]
        } else {
            doubling.collect()
        };
        // The sooner a good plan is known, the more families can be passed over.
        let mut remats = remats.to_vec();
        if ranks == 1 && short_of_memory {
            remats.reverse();
        }
        for remat in remats {
            let family = |&microbatches: &usize| {
                let mut job = job.clone();
                (job.remat, job.request.mesh) = (remat, mesh.clone());
                (job.pipelining.axis, job.pipelining.microbatches) = (axis.clone(), microbatches);
                Family { job, meshes: meshes.clone(), ranks }
            };
            ladders.push(counts.iter().map(family).collect());
        }
    }
    ladders
}

/// Each choice of a pipeline's axis, with the meshes that have it.
fn arrangements(job: &Job, reshape: bool, can_pipeline: bool) -> Vec<(Option<String>, Vec<Mesh>)> {
    let (mesh, target) = (&job.request.mesh, &job.request.target);
    if job.pipelining.axis.is_some() {
        return vec![(job.pipelining.axis.clone(), vec![mesh.clone()])];
    }
    let slow = |axis| can_pipeline && target.link(&[axis]) != target.fast;
    if !reshape {
        let staged = (0..mesh.rank())
            .filter(|&index| slow(mesh.axis(index)))
            .map(|index| Some(mesh.axis_name(index).into()));
        return [None].into_iter().chain(staged).map(|axis| (axis, vec![mesh.clone()])).collect();
    }
    let divisors = |count: usize, most: usize| {
        (1..=most.min(count)).filter(move |&size| count.is_multiple_of(size))
    };
    let with_stages = |stages: usize| {
        let rest = mesh.size() / stages;
        let shape = |minor: usize| {
            let axes = [("stage", stages), ("x", rest / minor), ("y", minor)];
            MeshShape::new(axes.into_iter().filter(|axis| axis.1 > 1 || axis.0 == "x")).ok()
        };
        // One axis is the mesh whose minor one has a single device.
        let shapes = divisors(rest, MOST_MINOR.min(rest / 2).max(1)).filter_map(shape);
        let meshes =
            shapes.filter_map(|shape| Mesh::with_shape(mesh.devices().iter().copied(), shape).ok());
        ((stages > 1).then(|| "stage".into()), meshes.collect())
    };
    let islands = if can_pipeline { mesh.size().div_ceil(target.island) } else { 1 };
    let staged = Vec::from_iter(divisors(mesh.size(), islands.min(MOST_STAGES)).skip(1));
    [1].into_iter().chain(staged.into_iter().rev()).map(with_stages).collect()
}
