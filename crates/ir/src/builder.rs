//! Builds a graph, checking each op.

use std::ops::{Deref, Index};
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use crate::{DType, Error, Graph, Node, NodeId, Op, Origin, Result, Type, Value, Values, infer};

/// A graph under construction; it dereferences to what is there so far.
///
/// An op that does not accept its operands gives a stand-in value, and [`finish`](Self::finish)
/// returns the first such error. [`try_node`](Self::try_node) returns it at once.
#[derive(Debug, Default)]
pub struct Builder {
    graph: Graph,
    error: Option<Error>,
    /// The origin that new nodes get.
    pub origin: Origin,
}

impl Builder {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty graph whose nodes get `origin`.
    pub fn at(origin: Origin) -> Self {
        Self { origin, ..Self::default() }
    }

    /// Adds an argument, which may be done at any time.
    pub fn input(&mut self, ty: Type) -> Value {
        if let Err(error) = ty.check() {
            return self.fail(error, None);
        }
        let value = self.define(ty, None);
        self.graph.inputs.push(value);
        value
    }

    /// Adds several arguments.
    pub fn inputs(&mut self, types: impl IntoIterator<Item = Type>) -> Vec<Value> {
        types.into_iter().map(|ty| self.input(ty)).collect()
    }

    /// Adds an op with one result and no regions.
    pub fn op(&mut self, op: Op, operands: &[Value]) -> Value {
        self.node(op, operands, Vec::new())[0]
    }

    /// Adds any op.
    pub fn node(&mut self, op: Op, operands: &[Value], regions: Vec<Arc<Graph>>) -> Values {
        // No op without regions has more results than this.
        let most = operands.len().max(4) + regions.first().map_or(0, |r| r.outputs.len());
        self.try_node(op, operands, regions)
            .unwrap_or_else(|error| smallvec![self.fail(error, operands.first()); most])
    }

    /// Adds any op, or says why it cannot be added.
    pub fn try_node(
        &mut self,
        op: Op,
        operands: &[Value],
        regions: Vec<Arc<Graph>>,
    ) -> Result<Values> {
        let types: SmallVec<[&Type; 8]> = operands.iter().map(|&value| self.ty(value)).collect();
        let results = infer(&op, &types, &regions, &self.origin.source)?;
        drop(types);
        let id = NodeId(self.graph.nodes.len() as u32);
        let results: Values = results.into_iter().map(|ty| self.define(ty, Some(id))).collect();
        let operands = operands.into();
        let origin = self.origin.clone();
        self.graph.nodes.push(Node { op, operands, results: results.clone(), regions, origin });
        Ok(results)
    }

    /// Adds the op and regions of another graph's node, on new operands.
    pub fn copy(&mut self, node: &Node, operands: &[Value]) -> Values {
        self.node(node.op.clone(), operands, node.regions.clone())
    }

    /// Adds all of `graph`, with its nodes' own origins, and returns its outputs.
    pub fn inline(&mut self, graph: &Graph, arguments: &[Value]) -> Vec<Value> {
        let copy = |b: &mut Self, node: &Node, operands: &[Value]| {
            Ok::<_, std::convert::Infallible>(b.copy(node, operands))
        };
        let Ok(outputs) = self.inline_with(graph, arguments, copy);
        outputs
    }

    /// Like [`inline`](Self::inline), with `lower` adding what stands for each node.
    pub fn inline_with<E>(
        &mut self,
        graph: &Graph,
        arguments: &[Value],
        mut lower: impl FnMut(&mut Self, &Node, &[Value]) -> Result<Values, E>,
    ) -> Result<Vec<Value>, E> {
        let outer = self.origin.clone();
        let mut map = ValueMap::new(graph);
        map.bind(&graph.inputs, arguments);
        for node in &graph.nodes {
            self.origin = node.origin.clone();
            let results = lower(self, node, &map.all(&node.operands))?;
            map.bind(&node.results, &results);
        }
        self.origin = outer;
        Ok(map.all(&graph.outputs).into_vec())
    }

    /// The first error so far.
    pub fn check(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }

    /// The graph that returns `outputs`, or the first error.
    pub fn finish(mut self, outputs: impl IntoIterator<Item = Value>) -> Result<Graph> {
        self.check()?;
        self.graph.outputs = outputs.into_iter().collect();
        Ok(self.graph)
    }

    fn define(&mut self, ty: Type, producer: Option<NodeId>) -> Value {
        self.graph.types.push(ty);
        self.graph.producers.push(producer);
        Value(self.graph.types.len() as u32 - 1)
    }

    fn fail(&mut self, error: Error, like: Option<&Value>) -> Value {
        self.error.get_or_insert(error);
        like.copied().unwrap_or_else(|| self.define(Type::scalar(DType::F32), None))
    }
}

impl Deref for Builder {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

/// For each value of one graph, what stands for it in another.
#[derive(Clone, Debug)]
pub struct ValueMap(Vec<Option<Value>>);

impl ValueMap {
    /// An empty map for the values of `graph`.
    pub fn new(graph: &Graph) -> Self {
        Self(vec![None; graph.value_count()])
    }

    /// Lets each of `new` stand for the value at the same place in `old`.
    pub fn bind(&mut self, old: &[Value], new: &[Value]) {
        for (old, &new) in old.iter().zip(new) {
            self.0[old.index()] = Some(new);
        }
    }

    /// What stands for `old`, if anything does yet.
    pub fn get(&self, old: Value) -> Option<Value> {
        self.0[old.index()]
    }

    /// What stands for each of `old`, all of which are bound.
    pub fn all(&self, old: &[Value]) -> Values {
        old.iter().map(|&value| self[value]).collect()
    }
}

impl Index<Value> for ValueMap {
    type Output = Value;

    fn index(&self, old: Value) -> &Value {
        self.0[old.index()].as_ref().expect("a value is bound before it is read")
    }
}
