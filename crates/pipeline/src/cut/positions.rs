//! Finds the places in a forward graph at which stages start.

use std::cmp::Ordering;
use std::ops::Range;

use meshloom_ir::{Graph, Node, Op, Value, ValueTable};
use meshloom_mesh::{Target, suggest};
use meshloom_spmd::Work;

use super::Depends;
use super::balance::balance;
use crate::{Error, Result};

/// The ops that are cut by their order. A place is an index into the graph's nodes.
pub(super) struct Model<'a> {
    pub(super) nodes: Vec<(usize, &'a Node)>,
    /// The ops that read a weight.
    uses: Vec<Use<'a>>,
    /// For each place, the estimated seconds of the ops before it.
    cost_before: Vec<f64>,
    /// For each place, the bytes that a cut there would send.
    crossing: Vec<i64>,
}

/// An op that reads a weight, with its place.
struct Use<'a> {
    at: usize,
    path: &'a str,
    layer: Option<&'a str>,
}

impl<'a> Model<'a> {
    pub(super) fn new(body: &'a Graph, depends: &ValueTable<Depends>, target: &Target) -> Self {
        let is_activation = |value: Value| depends[value].batch && depends[value].weights;
        let is_weight = |value: Value| depends[value].weights && !depends[value].batch;
        let works = Work::of_nodes(body, target);
        let last_uses = body.last_uses();
        let end = body.nodes().len();

        let mut nodes = Vec::new();
        let mut uses = Vec::new();
        // What each place adds to the cost, and to the bytes that are alive.
        let mut costs = vec![0.0; end + 1];
        let mut live_changes = vec![0; end + 1];
        for (at, node) in body.nodes().iter().enumerate() {
            if !node.results.iter().copied().any(is_activation) {
                continue;
            }
            nodes.push((at, node));
            if node.operands.iter().copied().any(is_weight) {
                let path = node.origin.path.as_deref().unwrap_or_default();
                uses.push(Use { at, path, layer: node.origin.layer() });
            }
            costs[at + 1] = works[at].seconds();
            for &result in &node.results {
                let bytes = body.ty(result).bytes() as i64;
                live_changes[at + 1] += bytes;
                live_changes[last_uses[result].clamp(at, end - 1) + 1] -= bytes;
            }
        }
        Self { nodes, uses, cost_before: running_sum(costs), crossing: running_sum(live_changes) }
    }

    /// The place at which each stage but the first starts.
    pub(super) fn stage_starts(&self, stages: usize, named: &[String]) -> Result<Vec<usize>> {
        let boundaries = self.nodes.iter().filter(|(_, node)| node.op == Op::Boundary);
        let mut starts: Vec<_> = boundaries.map(|(at, _)| at + 1).collect();
        if !named.is_empty() {
            starts = named.iter().map(|path| self.after(path)).collect::<Result<_>>()?;
            for (pair, places) in named.windows(2).zip(starts.windows(2)) {
                let problem = match places[0].cmp(&places[1]) {
                    Ordering::Less => continue,
                    Ordering::Equal => "are the same cut",
                    Ordering::Greater => "are out of order",
                };
                let cuts = format!("`{}` and `{}`", pair[0], pair[1]);
                return Err(Error::Cut(format!("the cuts {cuts} {problem}")));
            }
        } else if stages == 1 {
            return Ok(Vec::new());
        } else if starts.is_empty() {
            return self.balanced(stages);
        }
        if starts.len() + 1 != stages {
            let cuts = starts.len();
            let given = cuts + 1;
            return Err(Error::Cut(format!(
                "{cuts} cuts make {given} stages, but the mesh and the schedule need {stages}"
            )));
        }
        Ok(starts)
    }

    pub(super) fn path_before(&self, place: usize) -> String {
        self.uses
            .iter()
            .rfind(|read| read.at < place)
            .map_or("", |read| read.layer.unwrap_or(read.path))
            .into()
    }

    /// The cut after a module. A tied weight's use at the very end does not count.
    fn after(&self, path: &str) -> Result<usize> {
        let within = |read: &Use<'_>| {
            read.path
                .strip_prefix(path)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        if let Some(last) =
            self.uses.windows(2).rposition(|pair| within(&pair[0]) && !within(&pair[1]))
        {
            return Ok(self.narrowest(last));
        }
        if self.uses.iter().any(within) {
            return Err(Error::Cut(format!(
                "no parameter is used after `{path}`, so a cut there leaves a stage empty"
            )));
        }
        let modules = self.uses.iter().flat_map(|read| {
            read.path.match_indices('.').map(|(at, _)| &read.path[..at]).chain([read.path])
        });
        Err(Error::Cut(format!(
            "the model uses no parameter under `{path}`{}",
            suggest(path, modules)
        )))
    }

    /// The place between use `index` and the next that the fewest bytes cross; the last of equals.
    fn narrowest(&self, index: usize) -> usize {
        let places = self.uses[index].at + 1..=self.uses[index + 1].at;
        let narrowest = places.rev().min_by_key(|&place| self.crossing[place]);
        narrowest.expect("the uses are at rising places")
    }

    /// Cuts between layers, or in a model without a list of layers, between modules.
    fn balanced(&self, stages: usize) -> Result<Vec<usize>> {
        let unit = |read: &Use<'a>| {
            read.layer.unwrap_or_else(|| {
                read.path.rsplit_once('.').map_or(read.path, |(module, _)| module)
            })
        };
        let mut runs: Vec<_> = self.uses.chunk_by(|a, b| unit(a) == unit(b)).collect();
        if runs.iter().filter(|run| run[0].layer.is_some()).count() < stages {
            // A model that shares its weights in depth runs one layer many times.
            runs = runs.into_iter().flat_map(repetitions).collect();
        }
        let (layers, what) = match runs.iter().filter(|run| run[0].layer.is_some()).count() {
            0 => (runs.len(), "modules"),
            layers => (layers, "layers"),
        };
        if stages > layers {
            return Err(Error::Cut(format!(
                "there are more stages than {what}: {stages} against {layers}"
            )));
        }
        let ends = running_sum(runs.iter().map(|run| run.len()).collect());
        let inner = ends[..ends.len() - 1].iter().map(|&end| self.narrowest(end - 1));
        let places: Vec<_> =
            [0].into_iter().chain(inner).chain([self.cost_before.len() - 1]).collect();
        let cost = |units: Range<usize>| {
            self.cost_before[places[units.end]] - self.cost_before[places[units.start]]
        };
        Ok(balance(runs.len(), stages, cost).into_iter().map(|unit| places[unit]).collect())
    }
}

/// Cuts `run` wherever it comes back to its first weight.
fn repetitions<'r, 'a>(run: &'r [Use<'a>]) -> impl Iterator<Item = &'r [Use<'a>]> {
    let first = run[0].path;
    run.chunk_by(move |last, next| next.path != first || last.path == first)
}

fn running_sum<T: Copy + std::ops::Add<Output = T>>(mut items: Vec<T>) -> Vec<T> {
    for at in 1..items.len() {
        items[at] = items[at] + items[at - 1];
    }
    items
}
