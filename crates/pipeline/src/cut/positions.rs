//! Finds the places in a forward graph at which stages start.

use std::ops::Range;

use meshloom_ir::{Graph, Node, Op};
use meshloom_mesh::suggest;

use super::Depends;
use super::balance::balance;
use crate::{Error, Result};

/// The FLOPs that take as long as moving a byte, about, on any hardware.
const FLOPS_PER_BYTE: f64 = 8.0;

/// The ops that are cut by their order. A place is an index into the graph's nodes.
pub(super) struct Model<'a> {
    pub(super) nodes: Vec<(usize, &'a Node)>,
    /// The ops that read a weight.
    uses: Vec<Use<'a>>,
    /// For each place, the cost of all before it, and the bytes that a cut there would send.
    cost_before: Vec<f64>,
    crossing: Vec<i64>,
}

struct Use<'a> {
    at: usize,
    path: &'a str,
    layer: Option<&'a str>,
}

impl<'a> Model<'a> {
    pub(super) fn new(body: &'a Graph, depends: &[Depends]) -> Self {
        let is_cut = |value: &meshloom_ir::Value| {
            depends[value.index()].batch && depends[value.index()].weights
        };
        let nodes: Vec<_> = body
            .nodes()
            .iter()
            .enumerate()
            .filter(|(_, node)| node.results.iter().any(is_cut))
            .collect();
        let end = body.nodes().len();
        let (mut uses, mut costs, mut last_read) =
            (Vec::new(), vec![0.0; end + 1], vec![0; body.value_count()]);
        for &(at, node) in &nodes {
            let weights =
                || node.operands.iter().filter(|x| depends[x.index()].weights && !is_cut(x));
            if weights().next().is_some() {
                uses.push(Use {
                    at,
                    path: node.origin.path.as_deref().unwrap_or_default(),
                    layer: node.origin.layer(),
                });
            }
            let bytes: usize =
                weights().chain(&node.results).map(|&value| body.ty(value).bytes()).sum();
            costs[at + 1] = all_flops(body, node) + FLOPS_PER_BYTE * bytes as f64;
            node.operands.iter().for_each(|operand| last_read[operand.index()] = at);
        }
        body.outputs().iter().for_each(|output| last_read[output.index()] = end - 1);
        let mut changes = vec![0; end + 1];
        for (at, &value) in
            nodes.iter().flat_map(|&(at, node)| node.results.iter().map(move |value| (at, value)))
        {
            changes[at + 1] += body.ty(value).bytes() as i64;
            changes[last_read[value.index()].max(at) + 1] -= body.ty(value).bytes() as i64;
        }
        Self { nodes, uses, cost_before: running_sum(costs), crossing: running_sum(changes) }
    }

    /// The place at which each stage but the first starts.
    pub(super) fn stage_starts(&self, stages: usize, named: &[String]) -> Result<Vec<usize>> {
        let boundaries = self.nodes.iter().filter(|(_, node)| node.op == Op::Boundary);
        let mut starts: Vec<_> = boundaries.map(|(at, _)| at + 1).collect();
        if !named.is_empty() {
            starts = named.iter().map(|path| self.after(path)).collect::<Result<_>>()?;
            for (pair, places) in named.windows(2).zip(starts.windows(2)) {
                let problem =
                    if places[0] == places[1] { "are the same cut" } else { "are out of order" };
                if places[0] >= places[1] {
                    return Err(Error::Cut(format!(
                        "the cuts `{}` and `{}` {problem}",
                        pair[0], pair[1]
                    )));
                }
            }
        } else if stages == 1 {
            return Ok(Vec::new());
        } else if starts.is_empty() {
            return self.balanced(stages);
        }
        if starts.len() + 1 != stages {
            let (cuts, given) = (starts.len(), starts.len() + 1);
            return Err(Error::Cut(format!(
                "{cuts} cuts make {given} stages, but the mesh and the schedule need {stages}"
            )));
        }
        Ok(starts)
    }

    pub(super) fn path_before(&self, place: usize) -> String {
        self.uses
            .iter()
            .rfind(|own| own.at < place)
            .map_or("", |own| own.layer.unwrap_or(own.path))
            .into()
    }

    /// The cut after a module. A tied weight's use at the very end does not count.
    fn after(&self, path: &str) -> Result<usize> {
        let within = |own: &Use<'_>| {
            own.path.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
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
        let modules = self.uses.iter().flat_map(|own| {
            own.path.match_indices('.').map(|(at, _)| &own.path[..at]).chain([own.path])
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
        let unit = |own: &Use<'a>| {
            own.layer
                .unwrap_or_else(|| own.path.rsplit_once('.').map_or(own.path, |(module, _)| module))
        };
        let runs: Vec<_> = self.uses.chunk_by(|a, b| unit(a) == unit(b)).collect();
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

fn all_flops(graph: &Graph, node: &Node) -> f64 {
    let inner = node
        .regions
        .iter()
        .flat_map(|region| region.nodes().iter().map(|node| all_flops(region, node)));
    meshloom_spmd::flops(graph, node) + inner.sum::<f64>()
}

fn running_sum<T: Copy + std::ops::Add<Output = T>>(mut items: Vec<T>) -> Vec<T> {
    (1..items.len()).for_each(|at| items[at] = items[at] + items[at - 1]);
    items
}
