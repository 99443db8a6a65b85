//! The compiler's passes, in order: cut, differentiate, partition, and split into tasks.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use meshloom_ir::{Graph, Op, simplify};
use meshloom_mesh::Mesh;
use meshloom_sharding::{Constraint, Placement, Sharding};
use meshloom_spmd::{Partitioned, Request, partition};
use tracing::info_span;

use crate::stage_mesh::StageMesh;
use crate::{
    Argument, Error, Lowered, Port, Rank, Result, Schedule, Step, Task, Timetable, expand,
    schedule_named, split,
};

/// How a step is cut into stages and microbatches. The default cuts nothing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pipelining {
    /// The mesh axis along which the ranks lie. Without one, microbatches accumulate gradients.
    pub axis: Option<String>,
    /// The number of microbatches. It need not divide the batch.
    pub microbatches: usize,
    /// The order of the work.
    pub schedule: Arc<dyn Schedule>,
    /// The paths after which the stages end, such as `layers.4`. Without them the graph's boundary
    /// ops decide, and without those the stages are balanced by cost.
    pub cuts: Vec<String>,
}

impl Default for Pipelining {
    fn default() -> Self {
        let schedule = schedule_named("1f1b").expect("1F1B is built in");
        Self { axis: None, microbatches: 1, schedule, cuts: Vec::new() }
    }
}

impl Pipelining {
    /// How a placement on the whole mesh, or on one rank's part of it, splits a tensor, in terms of
    /// the whole mesh.
    pub fn sharding_of(&self, placement: &Placement, mesh: &Mesh) -> Option<Sharding> {
        placement
            .on(mesh)
            .or_else(|| StageMesh::new(mesh, Some(self.axis.as_deref()?)).ok()?.lift(placement))
    }

    fn key(&self) -> (&Option<String>, usize, &str, &[String]) {
        (&self.axis, self.microbatches, self.schedule.name(), &self.cuts)
    }
}

impl PartialEq for Pipelining {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Pipelining {}

impl Hash for Pipelining {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

/// All that the compiler is told about a graph.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// The whole mesh, and the layouts on it. They may not use the pipeline's axis.
    pub request: Request,
    /// The stages and microbatches.
    pub pipelining: Pipelining,
    /// Recomputes each layer in the backward pass, instead of keeping its activations.
    pub remat: bool,
}

impl Job {
    /// A job without a pipeline or recomputation.
    pub fn new(request: Request) -> Self {
        Self { request, pipelining: Pipelining::default(), remat: false }
    }
}

/// Compiles a graph, which may still ask for gradients, down to per-device programs.
pub fn lower(graph: &Graph, job: &Job) -> Result<Lowered> {
    let expanded = Expanded::new(graph, job)?;
    expanded.lower(&job.request.mesh, &expanded.request(&job.request)?)
}

/// A graph that is cut and differentiated, and so is ready to be partitioned in many ways.
#[derive(Clone, Debug)]
pub struct Expanded {
    /// With a timetable, its last input is the number of the microbatch.
    graph: Graph,
    axis: Option<String>,
    timetable: Option<Timetable>,
    cuts: Vec<String>,
}

impl Expanded {
    /// Runs the passes that do not depend on a stage's mesh.
    pub fn new(graph: &Graph, job: &Job) -> Result<Self> {
        let _span = info_span!("differentiate").entered();
        let Pipelining { axis, microbatches, schedule, cuts } = &job.pipelining;
        let stages = StageMesh::new(&job.request.mesh, axis.as_deref())?;
        if !cuts.is_empty() && axis.is_none() {
            return Err(Error::Cut("cuts need a mesh axis along which the stages lie".into()));
        }
        if stages.ranks() == 1 && *microbatches == 1 && cuts.is_empty() {
            let graph = if job.remat { &expand::with_remat(graph)? } else { graph };
            let graph = simplify(&meshloom_autodiff::expand(graph)?)?;
            return Ok(Self { graph, axis: None, timetable: None, cuts: Vec::new() });
        }
        let mut timetable = Timetable::new(&**schedule, stages.ranks(), *microbatches)?;
        let mut batched = graph.nodes().iter().filter_map(|node| {
            if let Op::Batched { wrt, .. } = node.op { Some(wrt) } else { None }
        });
        match (batched.next(), batched.next()) {
            (Some(0), None) => timetable = timetable.forward_only(),
            (Some(_), None) if timetable.trains() => {}
            (Some(_), None) => return Err(Error::Schedule(format!("the schedule `{}` has no backward pass", schedule.name()))),
            _ => return Err(Error::Cut("a pipelined function must run its model on a batch exactly once, through the pipeline".into())),
        }
        let (graph, cuts) = expand::pipelined(graph, job, timetable.stages())?;
        Ok(Self {
            graph: simplify(&stages.localize(&graph)?)?,
            axis: axis.clone(),
            timetable: Some(timetable),
            cuts,
        })
    }

    /// The graph for one device. Ops that run for each microbatch have their stage in their origin.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Restates a request on the whole mesh as one for [`graph`](Self::graph) on a stage's mesh.
    pub fn request(&self, whole: &Request) -> Result<Request> {
        let mut request = whole.clone();
        if let Some(timetable) = &self.timetable {
            let stages = StageMesh::new(&whole.mesh, self.axis.as_deref())?;
            for constraint in request.inputs.iter_mut().chain(&mut request.outputs) {
                *constraint = stages.constraint(constraint)?;
            }
            request.inputs.push(Constraint::open(0));
            request.microbatches = timetable.microbatches();
            request.mesh = stages.of_rank(0);
        }
        Ok(request)
    }

    /// Partitions the graph by a [`request`](Self::request), and splits it over the whole `mesh`.
    pub fn lower(&self, mesh: &Mesh, request: &Request) -> Result<Lowered> {
        let program = info_span!("partition").in_scope(|| partition(&self.graph, request))?;
        let Some(timetable) = &self.timetable else { return Ok(single(program, request)) };
        let stages = StageMesh::new(mesh, self.axis.as_deref())?;
        let lowered = info_span!("split")
            .in_scope(|| split::split(&program, &request.aliases, timetable, &stages))?;
        Ok(Lowered { cuts: self.cuts.clone(), ..lowered })
    }
}

fn single(program: Partitioned, request: &Request) -> Lowered {
    let (mesh, inputs) = (&request.mesh, program.inputs.len());
    let slots = inputs + program.outputs.len();
    let values = program.graph.inputs().iter().chain(program.graph.outputs());
    let port = |(slot, (&value, sharding))| Port {
        placement: Placement::new(mesh, sharding),
        shard_bytes: program.graph.ty(value).bytes() as u64,
        slots: vec![(0, slot)],
    };
    let mut ports: Vec<_> = values
        .zip(program.inputs.into_iter().chain(program.outputs))
        .enumerate()
        .map(port)
        .collect();
    let run = Step::Run {
        task: 0,
        arguments: (0..inputs).map(Argument::Take).collect(),
        results: (inputs..slots).collect(),
    };
    Lowered {
        mesh: mesh.clone(),
        outputs: ports.split_off(inputs),
        inputs: ports,
        tasks: vec![Task {
            rank: 0,
            part: None,
            graph: Arc::new(program.graph),
            aliases: request.aliases.clone(),
        }],
        ranks: vec![Rank { mesh: mesh.clone(), slots, steps: vec![run] }],
        timetable: None,
        cuts: Vec::new(),
    }
}
