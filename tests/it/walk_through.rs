//! The listings in `docs/architecture.md` are what the passes print.

use meshloom::ir::Graph;
use meshloom::pipeline::{Expanded, Job, Step};
use meshloom::prelude::*;
use meshloom::spmd::Request;

const PAGE: &str = include_str!("../../docs/architecture.md");

/// Each listing with the name of its pass.
fn listings() -> Vec<(&'static str, String)> {
    let runtime = Runtime::new("reference").unwrap();
    let _current = runtime.enter();
    let mesh = runtime.mesh("stage=2,data=2").unwrap();
    let pipeline = Pipeline::new(&mesh, "stage").cut_after(["0"]).microbatches(2);
    let step = compile(move |(weights, x): &([Tensor; 2], Tensor)| {
        pipeline.value_and_grad(weights, x, |[first, second], x| {
            (x.matmul(first).matmul(second).sum(..), Tensor::scalar(8f32))
        })
    });
    let weights = [Tensor::ones([4, 3]), Tensor::ones([3, 1])];
    let x = Tensor::ones([8, 4]).mark_sharding(&mesh, spec!["data", _]);
    let computation = step.computation(&(weights, x)).unwrap();

    let mut job = Job::new(Request::new(&computation.graph, mesh.clone()));
    job.request.inputs.clone_from(&computation.inputs);
    job.pipelining = computation.options.pipeline.clone();
    let expanded = Expanded::new(&computation.graph, &job).unwrap();
    let request = expanded.request(&job.request).unwrap();
    let program = expanded.partition(&request).unwrap();
    let lowered = expanded.split(program.clone(), &mesh, &request).unwrap();

    let mut ranks = String::new();
    for (index, rank) in lowered.ranks.iter().enumerate() {
        let describe = |step: &Step| match step {
            Step::Run { task, .. } => match lowered.tasks[*task].part {
                Some((_, kind)) => format!("{kind:?}").to_lowercase(),
                None => "once".into(),
            },
            Step::Send { .. } => "send".into(),
            Step::Receive { .. } => "receive".into(),
        };
        let steps: Vec<_> = rank.steps.iter().map(describe).collect();
        ranks += &format!("rank {index}: {}\n", steps.join(", "));
    }
    let print = |graph: &Graph| graph.to_string();
    vec![
        ("capture", print(&computation.graph)),
        ("differentiate", print(expanded.graph())),
        ("partition", print(&program.graph)),
        ("split", ranks),
    ]
}

/// The page may leave lines out, and marks that with `...`.
#[test]
fn the_manual_shows_what_each_pass_gives() {
    for (pass, printed) in listings() {
        let start = format!("```text {pass}\n");
        let (_, listing) = PAGE.split_once(&start).unwrap_or_default();
        let (listing, _) = listing.split_once("```").unwrap_or_default();
        let mut remaining = printed.lines();
        let mut shown = listing.lines().filter(|line| line.trim() != "...").peekable();
        let is_there =
            shown.peek().is_some() && shown.all(|line| remaining.any(|real| real == line));
        assert!(is_there, "the listing `{pass}` must be lines of:\n{printed}");
    }
}
