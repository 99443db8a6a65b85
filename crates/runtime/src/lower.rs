//! From a computation to per-device programs, within the limits that it sets.

use meshloom_autoshard::{Candidate, Options, search};
use meshloom_mesh::Target;
use meshloom_pipeline::{Estimate, Job, Lowered};
use meshloom_spmd::Request;

use crate::{Computation, Error, Result};

/// The programs, their estimate, and what a search weighed.
pub(crate) fn lower(
    computation: &Computation,
    target: &Target,
) -> Result<(Lowered, Estimate, Vec<Candidate>)> {
    let Computation { graph, options, .. } = computation;
    let mut job = Job::new(Request::new(graph, computation.mesh.clone()));
    job.request.inputs.clone_from(&computation.inputs);
    job.request.outputs.clone_from(&computation.outputs);
    job.request.aliases.clone_from(&computation.aliases);
    job.request.target.clone_from(target);
    job.request.forbid_full_gathers = options.forbid_full_gathers;
    (job.pipelining, job.remat) = (options.pipeline.clone(), options.remat);
    let (lowered, candidates) = if options.auto {
        let mut limits = Options::default();
        (limits.memory_limit, limits.reshape_mesh) = (options.memory_limit, options.auto_mesh);
        search(graph, &job, &limits).map(|found| (found.lowered, found.candidates))?
    } else {
        (meshloom_pipeline::lower(graph, &job)?, Vec::new())
    };

    let estimate = lowered.estimate(target);
    if let Some(limit) = options.memory_limit.filter(|&limit| estimate.peak_bytes > limit) {
        return Err(Error::OverMemoryLimit { needed: estimate.peak_bytes, limit });
    }
    if let Some(budget) =
        options.traffic_budget.filter(|&budget| estimate.bytes_sent > budget as f64)
    {
        let most = estimate
            .collectives
            .iter()
            .max_by_key(|(transfer, runs)| transfer.bytes as usize * runs);
        let worst = most.map_or("other stages".into(), |(own, _)| {
            format!("the {} at {}", own.kind, own.origin.source)
        });
        return Err(Error::OverTrafficBudget {
            sent: estimate.bytes_sent.ceil() as u64,
            budget,
            worst,
        });
    }
    Ok((lowered, estimate, candidates))
}
