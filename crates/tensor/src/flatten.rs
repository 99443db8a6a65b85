//! From a web of lazy tensors to a graph.

use std::convert::Infallible;
use std::sync::Arc;

use hashbrown::HashMap;
use meshloom_ir::{Builder, Graph, Source, Value};
use meshloom_mesh::Mesh;

use crate::tensor::{Cell, Node, State};
use crate::{Error, Result, Tensor};

/// The ops that some tensors depend on, and the tensors at which that search stopped.
#[derive(Default)]
pub(crate) struct Web {
    /// In the order in which they were written.
    pub(crate) nodes: Vec<Arc<Node>>,
    pub(crate) leaves: Vec<Tensor>,
    /// How each tensor that the search met gets its value. Holding it keeps its address unique.
    links: HashMap<*const Cell, (Tensor, Link)>,
}

enum Link {
    Leaf,
    Result(*const Node, usize),
    Alias(Tensor),
}

/// A graph's value, and the latest parameter that it depends on.
#[derive(Clone)]
struct Traced {
    value: Value,
    parameter: Option<(usize, Arc<str>)>,
}

/// The time of a parameter itself, which each op that reads it replaces by its own.
const WHEN_USED: usize = usize::MAX;

impl Web {
    /// Searches back from `outputs`. With `since`, it stops at arguments and at all that was made
    /// before then; without, it sees through arguments to the tensors that they stand for.
    #[track_caller]
    pub(crate) fn of(outputs: &[Tensor], since: Option<u64>) -> Result<Self> {
        let (mut web, mut seen) = (Self::default(), hashbrown::HashSet::new());
        let mut stack: Vec<_> = outputs.iter().rev().cloned().collect();
        while let Some(tensor) = stack.pop() {
            if web.links.contains_key(&Arc::as_ptr(&tensor.0)) {
                continue;
            }
            let link = match &*tensor.state() {
                State::Failed(error) => return Err((**error).clone()),
                State::Pending { node, index } if since.is_none_or(|start| node.born > start) => {
                    if seen.insert(Arc::as_ptr(node)) {
                        stack.extend(node.operands.iter().rev().cloned());
                        web.nodes.push(node.clone());
                    }
                    Link::Result(Arc::as_ptr(node), *index)
                }
                State::Argument(value) if since.is_none() => {
                    let problem = "a value cannot be read inside `scan`, `cond`, `shard_map` or an op of your own";
                    let Some(value) = value else { return Err(Error::invalid(problem)) };
                    stack.push(value.clone());
                    Link::Alias(value.clone())
                }
                _ => {
                    web.leaves.push(tensor.clone());
                    Link::Leaf
                }
            };
            web.links.insert(Arc::as_ptr(&tensor.0), (tensor, link));
        }
        web.nodes.sort_unstable_by_key(|node| node.born);
        Ok(web)
    }

    /// The results that something outside the web still holds, and would have to compute again.
    pub(crate) fn held_elsewhere(&self) -> Vec<Tensor> {
        let mut uses = HashMap::<_, usize>::new();
        let operands = self.nodes.iter().flat_map(|node| &node.operands);
        for tensor in operands.chain(self.links.values().map(|(tensor, _)| tensor)) {
            *uses.entry(Arc::as_ptr(&tensor.0)).or_default() += 1;
        }
        let results = self.nodes.iter().filter_map(|node| node.results.get()).flatten();
        let held = results
            .filter(|cell| cell.strong_count() > uses.get(&cell.as_ptr()).copied().unwrap_or(0));
        let pending = |tensor: &Tensor| matches!(*tensor.state(), State::Pending { .. });
        held.filter_map(|cell| cell.upgrade().map(Tensor::of_cell)).filter(pending).collect()
    }

    /// The mesh of the last mark, and the nodes whose marks are on other devices.
    pub(crate) fn mesh(&self) -> (Option<&Mesh>, Vec<&Node>) {
        let mesh = self.nodes.iter().rev().find_map(|node| node.mesh.as_ref());
        let differs = |own: &Mesh| mesh.is_some_and(|mesh| mesh.devices() != own.devices());
        (
            mesh,
            self.nodes
                .iter()
                .filter(|node| node.mesh.as_ref().is_some_and(differs))
                .map(|n| &**n)
                .collect(),
        )
    }

    /// The one mesh of all marks.
    pub(crate) fn only_mesh(&self) -> Result<Option<Mesh>> {
        let (mesh, strays) = self.mesh();
        let Some(stray) = strays.first() else { return Ok(mesh.cloned()) };
        let (own, other) = (stray.mesh.iter().next(), mesh);
        let problem = format!(
            "the marks of one function must list the same devices in the same order, not {:?} and {:?}",
            own.map_or(&[][..], Mesh::devices),
            other.map_or(&[][..], Mesh::devices),
        );
        Err(Error::Invalid { place: stray.origin.source.clone(), problem })
    }

    /// The graph from `inputs`, which include the leaves, to `outputs`. An input with a path is a
    /// parameter, and names the ops that follow it.
    pub(crate) fn graph(
        &self,
        inputs: &[(Tensor, Option<Arc<str>>)],
        outputs: &[Tensor],
    ) -> Result<Graph> {
        let mut b = Builder::new();
        let mut values = Values { web: self, leaves: HashMap::new(), results: HashMap::new() };
        for (tensor, path) in inputs {
            let parameter = path.clone().map(|path| (WHEN_USED, path));
            values.leaves.insert(
                Arc::as_ptr(&tensor.0),
                Traced { value: b.input(tensor.ty().clone()), parameter },
            );
        }
        for (now, node) in self.nodes.iter().enumerate() {
            let operands = node
                .operands
                .iter()
                .map(|tensor| values.get(tensor))
                .collect::<Result<Vec<_>>>()?;
            // Of parameters that are read at once, such as a weight and a bias, the first names the op.
            let latest =
                operands.iter().rev().filter_map(|x| x.parameter.as_ref()).max_by_key(|p| p.0);
            let path = node.origin.path.clone().or(latest.map(|(_, path)| path.clone()));
            let time = latest.filter(|_| node.origin.path.is_none()).map_or(now, |p| p.0.min(now));
            let arguments: Vec<_> = operands.iter().map(|x| x.value).collect();
            let Ok(results) = b.inline_with(&node.graph, &arguments, |b, op, x| {
                b.origin.path.clone_from(&path);
                Ok::<_, Infallible>(b.copy(op, x))
            });
            let traced = |value| Traced { value, parameter: path.clone().map(|path| (time, path)) };
            values.results.insert(Arc::as_ptr(node), results.into_iter().map(traced).collect());
        }
        let outputs = outputs.iter().map(|tensor| Ok(values.get(tensor)?.value));
        Ok(b.finish(outputs.collect::<Result<Vec<_>>>()?)?)
    }
}

struct Values<'w> {
    web: &'w Web,
    leaves: HashMap<*const Cell, Traced>,
    results: HashMap<*const Node, Vec<Traced>>,
}

impl Values<'_> {
    fn get(&self, tensor: &Tensor) -> Result<Traced> {
        let address = Arc::as_ptr(&tensor.0);
        let found = match self.web.links.get(&address).map(|(_, link)| link) {
            Some(Link::Alias(value)) => return self.get(value),
            Some(Link::Result(node, index)) => {
                self.results.get(node).map(|results| &results[*index])
            }
            Some(Link::Leaf) | None => self.leaves.get(&address),
        };
        let problem = "a tensor is used outside the function that made it";
        found
            .cloned()
            .ok_or_else(|| Error::Invalid { place: Source::default(), problem: problem.into() })
    }
}
