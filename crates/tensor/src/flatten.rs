//! From lazy tensors to a graph: a depth-first search finds the ops that they depend on, and each
//! op's own small graph is then inlined, in the order in which the ops were written.

use std::convert::Infallible;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use meshloom_ir::{Builder, Graph, Source, Value};
use meshloom_mesh::Mesh;

use crate::tensor::{Cell, Node, State};
use crate::{Error, Result, Tensor};

/// The ops that some tensors depend on, and the tensors at which that search stopped.
#[derive(Default)]
pub(crate) struct Ancestry {
    /// In the order in which they were written.
    pub(crate) nodes: Vec<Arc<Node>>,
    pub(crate) leaves: Vec<Tensor>,
    visited: HashMap<*const Cell, Visited>,
}

/// A tensor that the search met.
struct Visited {
    /// Holding it keeps its address unique.
    tensor: Tensor,
    producer: Producer,
}

/// Where a tensor gets its value.
enum Producer {
    Leaf,
    Node { node: *const Node, result: usize },
    Alias(Tensor),
}

/// A graph's value, and the latest parameter that it depends on.
#[derive(Clone)]
struct GraphValue {
    value: Value,
    parameter: Option<ParameterUse>,
}

#[derive(Clone)]
struct ParameterUse {
    path: Arc<str>,
    /// The index of the node that read the parameter.
    read_at: usize,
}

/// The `read_at` of a parameter itself. It is later than any other, and each node that reads the
/// parameter replaces it by its own index.
const NOT_YET_READ: usize = usize::MAX;

impl Ancestry {
    /// Searches back from `outputs`. With `since`, it stops at arguments and at all that was made
    /// before then; without, it sees through arguments to the tensors that they stand for.
    #[track_caller]
    pub(crate) fn of(outputs: &[Tensor], since: Option<u64>) -> Result<Self> {
        Self::up_to(outputs, since, &|_| false)
    }

    /// Like [`of`](Self::of), and it also stops at each tensor that `is_leaf`.
    #[track_caller]
    pub(crate) fn up_to(
        outputs: &[Tensor],
        since: Option<u64>,
        is_leaf: &dyn Fn(&Tensor) -> bool,
    ) -> Result<Self> {
        let mut ancestry = Self::default();
        let mut seen = HashSet::new();
        let mut stack: Vec<_> = outputs.iter().rev().cloned().collect();
        while let Some(tensor) = stack.pop() {
            if ancestry.visited.contains_key(&Arc::as_ptr(&tensor.0)) {
                continue;
            }
            let stops = is_leaf(&tensor);
            let producer = match &*tensor.state() {
                State::Failed(error) => return Err((**error).clone()),
                State::Pending { node, index }
                    if !stops && since.is_none_or(|start| node.born > start) =>
                {
                    if seen.insert(Arc::as_ptr(node)) {
                        stack.extend(node.operands.iter().rev().cloned());
                        ancestry.nodes.push(node.clone());
                    }
                    Producer::Node { node: Arc::as_ptr(node), result: *index }
                }
                State::Argument(value) if since.is_none() => {
                    let problem = "a value cannot be read inside `scan`, `cond`, `shard_map` or an op of your own";
                    let Some(value) = value else { return Err(Error::invalid(problem)) };
                    stack.push(value.clone());
                    Producer::Alias(value.clone())
                }
                _ => {
                    ancestry.leaves.push(tensor.clone());
                    Producer::Leaf
                }
            };
            ancestry.visited.insert(Arc::as_ptr(&tensor.0), Visited { tensor, producer });
        }
        ancestry.nodes.sort_unstable_by_key(|node| node.born);
        ancestry.move_producers_forward();
        Ok(ancestry)
    }

    /// A node that reads a [redirected](crate::frontend::redirect) tensor may be older than that
    /// tensor's producer. This moves such producers to just before their first readers.
    fn move_producers_forward(&mut self) {
        let address = |node: &Arc<Node>| Arc::as_ptr(node);
        let mut unplaced: HashMap<_, _> =
            self.nodes.iter().map(|node| (address(node), node.clone())).collect();
        for node in std::mem::take(&mut self.nodes) {
            // Each node with the number of its operands that have been looked at.
            let mut stack = Vec::from_iter(unplaced.remove(&address(&node)).map(|node| (node, 0)));
            while let Some((node, next)) = stack.pop() {
                let Some(operand) = node.operands.get(next) else {
                    self.nodes.push(node);
                    continue;
                };
                let producer = match self.visited[&Arc::as_ptr(&operand.0)].producer {
                    Producer::Node { node, .. } => unplaced.remove(&node),
                    Producer::Leaf | Producer::Alias(_) => None,
                };
                stack.push((node, next + 1));
                stack.extend(producer.map(|producer| (producer, 0)));
            }
        }
    }

    /// Whether one of the nodes gives `tensor`.
    pub(crate) fn computes(&self, tensor: &Tensor) -> bool {
        let visited = self.visited.get(&Arc::as_ptr(&tensor.0));
        visited.is_some_and(|visited| matches!(visited.producer, Producer::Node { .. }))
    }

    /// The results that something outside the ancestry still holds, and would have to compute again.
    pub(crate) fn held_elsewhere(&self) -> Vec<Tensor> {
        // A tensor with more handles than the ancestry accounts for has one outside.
        let mut handles = HashMap::<_, usize>::new();
        let operands = self.nodes.iter().flat_map(|node| &node.operands);
        for tensor in operands.chain(self.visited.values().map(|visited| &visited.tensor)) {
            *handles.entry(Arc::as_ptr(&tensor.0)).or_default() += 1;
        }
        let mut held = Vec::new();
        for cell in self.nodes.iter().filter_map(|node| node.results.get()).flatten() {
            let inside = handles.get(&cell.as_ptr()).copied().unwrap_or(0);
            if cell.strong_count() > inside
                && let Some(cell) = cell.upgrade()
                && matches!(*cell.state(), State::Pending { .. })
            {
                held.push(Tensor::of_cell(cell));
            }
        }
        held
    }

    /// The mesh of the last mark, and the nodes whose marks are on other devices.
    pub(crate) fn mesh(&self) -> (Option<&Mesh>, Vec<&Node>) {
        let mesh = self.nodes.iter().rev().find_map(|node| node.mesh.as_ref());
        let mut elsewhere = Vec::new();
        for node in &self.nodes {
            if let (Some(marked), Some(mesh)) = (&node.mesh, mesh)
                && marked.devices() != mesh.devices()
            {
                elsewhere.push(&**node);
            }
        }
        (mesh, elsewhere)
    }

    /// The one mesh of all marks.
    pub(crate) fn only_mesh(&self) -> Result<Option<Mesh>> {
        let (mesh, elsewhere) = self.mesh();
        let Some(node) = elsewhere.first() else { return Ok(mesh.cloned()) };
        let problem = format!(
            "the marks of one function must list the same devices in the same order, not {:?} and {:?}",
            node.mesh.as_ref().map_or(&[][..], Mesh::devices),
            mesh.map_or(&[][..], Mesh::devices),
        );
        Err(Error::Invalid { place: node.origin.source.clone(), problem })
    }

    /// The graph from `inputs`, which include the leaves, to `outputs`. An input with a path is a
    /// parameter, and names the ops that follow it.
    pub(crate) fn graph(
        &self,
        inputs: &[(Tensor, Option<Arc<str>>)],
        outputs: &[Tensor],
    ) -> Result<Graph> {
        let mut b = Builder::new();
        let mut values = Values { ancestry: self, leaves: HashMap::new(), results: HashMap::new() };
        for (tensor, path) in inputs {
            let value = b.input(tensor.ty().clone());
            let parameter = path.clone().map(|path| ParameterUse { path, read_at: NOT_YET_READ });
            values.leaves.insert(Arc::as_ptr(&tensor.0), GraphValue { value, parameter });
        }
        for (index, node) in self.nodes.iter().enumerate() {
            let operands = node.operands.iter().map(|tensor| values.get(tensor));
            let operands = operands.collect::<Result<Vec<_>>>()?;
            let parameter = naming_parameter(node, index, &operands);
            let path = parameter.as_ref().map(|parameter| parameter.path.clone());
            let arguments: Vec<_> = operands.iter().map(|x| x.value).collect();
            let Ok(results) = b.inline_with(&node.graph, &arguments, |b, op, x| {
                // The ops of an inlined recording may have paths already.
                if b.origin.path.is_none() {
                    b.origin.path.clone_from(&path);
                }
                Ok::<_, Infallible>(b.copy(op, x))
            });
            let results =
                results.into_iter().map(|value| GraphValue { value, parameter: parameter.clone() });
            values.results.insert(Arc::as_ptr(node), results.collect());
        }
        let outputs = outputs.iter().map(|tensor| Ok(values.get(tensor)?.value));
        Ok(b.finish(outputs.collect::<Result<Vec<_>>>()?)?)
    }
}

/// What gives node number `index` its path: its scope, or else its operands' latest parameter.
fn naming_parameter(node: &Node, index: usize, operands: &[GraphValue]) -> Option<ParameterUse> {
    if let Some(scope) = &node.origin.path {
        return Some(ParameterUse { path: scope.clone(), read_at: index });
    }
    // Of parameters that are read at once, such as a weight and a bias, the first names the op.
    let parameters = operands.iter().rev().filter_map(|x| x.parameter.as_ref());
    let latest = parameters.max_by_key(|parameter| parameter.read_at)?;
    Some(ParameterUse { path: latest.path.clone(), read_at: latest.read_at.min(index) })
}

/// The values of the graph that is being built, by the tensors that they stand for.
struct Values<'w> {
    ancestry: &'w Ancestry,
    leaves: HashMap<*const Cell, GraphValue>,
    results: HashMap<*const Node, Vec<GraphValue>>,
}

impl Values<'_> {
    fn get(&self, tensor: &Tensor) -> Result<GraphValue> {
        let address = Arc::as_ptr(&tensor.0);
        let found = match self.ancestry.visited.get(&address).map(|visited| &visited.producer) {
            Some(Producer::Alias(value)) => return self.get(value),
            Some(Producer::Node { node, result }) => {
                self.results.get(node).map(|results| &results[*result])
            }
            Some(Producer::Leaf) => self.leaves.get(&address),
            // An input that nothing reads, or a further result of a node that the search met.
            None => self.leaves.get(&address).or_else(|| match &*tensor.state() {
                State::Pending { node, index } => {
                    Some(&self.results.get(&Arc::as_ptr(node))?[*index])
                }
                _ => None,
            }),
        };
        let problem = "a tensor is used outside the function that made it";
        found
            .cloned()
            .ok_or_else(|| Error::Invalid { place: Source::default(), problem: problem.into() })
    }
}
