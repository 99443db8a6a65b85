//! Removes work that changes no result.

use std::sync::Arc;

use hashbrown::HashMap;
use smallvec::smallvec;

use crate::{BinaryOp, Builder, Graph, Node, Op, Reducer, Result, Scalar, Value, Values};

/// Merges equal ops, folds chains of movement and neutral operands, and drops what is unused.
///
/// Ops of different pipeline stages stay apart, and inputs are kept even when unused.
pub fn simplify(graph: &Graph) -> Result<Graph> {
    let mut seen = Seen::default();
    let uses = graph.use_counts();
    let folded = graph.rewrite(|b, node, operands| {
        let regions = node.regions.iter().map(|region| simplify(region).map(Arc::new));
        let regions = regions.collect::<Result<_>>()?;
        let single_use = |i: usize| uses[node.operands[i].index()] == 1;
        let (op, operands) = match fold(b, &node.op, operands, single_use) {
            Some(Folded::Value(value)) => return Ok(smallvec![value]),
            Some(Folded::Op(op, operands)) => (op, operands),
            None => (node.op.clone(), operands.into()),
        };
        seen.add(b, op, operands, regions)
    })?;
    prune(&folded)
}

/// Drops the nodes that no output depends on.
pub fn prune(graph: &Graph) -> Result<Graph> {
    let mut live = vec![false; graph.value_count()];
    for output in graph.outputs() {
        live[output.index()] = true;
    }
    let is_live = |live: &[bool], node: &Node| node.results.iter().any(|value| live[value.index()]);
    let mut all_live = true;
    for node in graph.nodes().iter().rev() {
        if is_live(&live, node) {
            for operand in &node.operands {
                live[operand.index()] = true;
            }
        } else {
            all_live = false;
        }
    }
    if all_live {
        return Ok(graph.clone());
    }
    graph.rewrite(|b, node, operands| {
        // Only dead nodes read a dead node's results, so any value can stand for them.
        let dead = || smallvec![Value(0); node.results.len()];
        Ok(if is_live(&live, node) { b.copy(node, operands) } else { dead() })
    })
}

/// Rewrites `scatter(zeros, updates) + other` as `scatter(other, updates)`, and gives that op and its
/// operands. The gradient of a lookup is thereby added in place, without a dense tensor of zeros.
///
/// `single_use` says whether the addition is the only reader of the term with an index.
pub fn add_into_scatter(
    graph: &Graph,
    terms: [Value; 2],
    single_use: impl Fn(usize) -> bool,
) -> Option<(Op, Values)> {
    for (sparse, other) in [(0, 1), (1, 0)] {
        if let Some(scatter) = graph.producer(terms[sparse])
            && matches!(scatter.op, Op::Scatter { combine: Some(Reducer::Sum), .. })
            && graph.splat(scatter.operands[0]).map(Scalar::float) == Some(0.0)
            && single_use(sparse)
        {
            let mut operands = scatter.operands.clone();
            operands[0] = terms[other];
            return Some((scatter.op.clone(), operands));
        }
    }
    None
}

/// What two nodes must have in common to be merged.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    op: Op,
    operands: Values,
    regions: Vec<Arc<Graph>>,
    stage: Option<u16>,
}

/// The nodes so far, for common subexpression elimination.
#[derive(Default)]
struct Seen(HashMap<Key, Values>);

impl Seen {
    fn add(
        &mut self,
        b: &mut Builder,
        op: Op,
        x: Values,
        regions: Vec<Arc<Graph>>,
    ) -> Result<Values> {
        let key = Key { op, operands: x, regions, stage: b.origin.stage };
        if let Some(results) = self.0.get(&key) {
            return Ok(results.clone());
        }
        let results = b.try_node(key.op.clone(), &key.operands, key.regions.clone())?;
        self.0.insert(key, results.clone());
        Ok(results)
    }
}

enum Folded {
    Value(Value),
    Op(Op, Values),
}

fn fold(b: &Graph, op: &Op, x: &[Value], single_use: impl Fn(usize) -> bool) -> Option<Folded> {
    let &first = x.first()?;
    let is = |value: Value, number: f64| b.splat(value).map(Scalar::float) == Some(number);
    let same = Folded::Value(first);
    match op {
        Op::Convert(dtype) | Op::Bitcast(dtype) => (b.ty(first).dtype == *dtype).then_some(same),
        Op::Binary(BinaryOp::Add | BinaryOp::Sub) if is(x[1], 0.0) => Some(same),
        Op::Binary(BinaryOp::Mul | BinaryOp::Div) if is(x[1], 1.0) => Some(same),
        Op::Binary(BinaryOp::Add) if is(first, 0.0) => Some(Folded::Value(x[1])),
        Op::Binary(BinaryOp::Mul) if is(first, 1.0) => Some(Folded::Value(x[1])),
        Op::Binary(BinaryOp::Add) => {
            let (scatter, operands) = add_into_scatter(b, [first, x[1]], single_use)?;
            Some(Folded::Op(scatter, operands))
        }
        Op::Select => {
            b.splat(first).map(|yes| Folded::Value(x[if yes.int() == 1 { 1 } else { 2 }]))
        }
        Op::Slice { shape, .. } | Op::DynamicSlice(shape) => {
            (b.shape(first) == shape).then_some(same)
        }
        // An op with an empty operand is never divided.
        Op::Concat(dim) => {
            let parts: Values = x.iter().copied().filter(|&part| b.shape(part)[*dim] > 0).collect();
            match parts[..] {
                [] => Some(same),
                [only] => Some(Folded::Value(only)),
                _ => (parts.len() < x.len()).then(|| Folded::Op(op.clone(), parts)),
            }
        }
        Op::DynamicUpdate => (b.ty(first) == b.ty(x[1])).then_some(Folded::Value(x[1])),
        Op::Reshape(_) | Op::Transpose(_) | Op::Broadcast { .. } => fold_movement(b, op, first),
        _ => None,
    }
}

fn fold_movement(b: &Graph, op: &Op, x: Value) -> Option<Folded> {
    let through = |outer: &[usize], inner: &[usize]| inner.iter().map(|&dim| outer[dim]).collect();
    let merged = b.producer(x).and_then(|inner| {
        let merged = match (op, &inner.op) {
            (Op::Reshape(_), Op::Reshape(_)) => op.clone(),
            (Op::Transpose(outer), Op::Transpose(first)) => Op::Transpose(through(first, outer)),
            (Op::Broadcast { shape, dims }, Op::Broadcast { dims: first, .. }) => {
                Op::Broadcast { shape: shape.clone(), dims: through(dims, first) }
            }
            _ => return None,
        };
        Some((merged, inner.operands[0]))
    });
    let (op, source) = merged.as_ref().map_or((op, x), |(op, source)| (op, *source));
    let in_order = |dims: &[usize]| dims.iter().copied().eq(0..dims.len());
    let changes_nothing = match op {
        Op::Reshape(shape) => b.shape(source) == shape,
        Op::Transpose(order) => in_order(order),
        Op::Broadcast { shape, dims } => b.shape(source) == shape && in_order(dims),
        _ => false,
    };
    if changes_nothing {
        return Some(Folded::Value(source));
    }
    merged.map(|(op, source)| Folded::Op(op, smallvec![source]))
}
