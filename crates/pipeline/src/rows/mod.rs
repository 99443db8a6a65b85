//! Rewrites a forward graph of the whole batch into that of one microbatch.
//!
//! Of `m` microbatches, number `j` has the rows `j`, `j + m`, `j + 2m`..., so it takes rows from
//! every device's own shard. Rows past the batch's end repeat the last one, and are masked wherever
//! rows are summed. The factor rules say where the batch goes through each op.

mod regions;
mod take;

use hashbrown::HashMap;
use meshloom_ir::{BinaryOp, Builder, FactorKind, Graph, Node, Op, Rule, Value, ValueMap, Values};

pub(crate) use self::take::{Batch, Rows};
use crate::{Error, Result};

/// What a value of the new graph is of the original one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    /// All of it: it does not depend on the batch.
    Whole,
    /// The microbatch's rows.
    Rows(Rows),
    /// An addend of its sum over the microbatches.
    Addend,
}

/// Copies one graph or region into a builder.
pub(crate) struct Splitter<'a> {
    graph: &'a Graph,
    pub(crate) b: &'a mut Builder,
    batch: Batch,
    map: ValueMap,
    parts: Vec<Part>,
    /// The rows of whole values that have been taken.
    taken: HashMap<(Value, Rows), Value>,
}

impl<'a> Splitter<'a> {
    /// Adds the graph's ops, and returns its outputs.
    pub(crate) fn run(
        graph: &'a Graph,
        b: &'a mut Builder,
        batch: Batch,
        inputs: &[(Value, Part)],
    ) -> Result<Vec<(Value, Part)>> {
        let parts = vec![Part::Whole; graph.value_count()];
        let mut this =
            Self { graph, b, batch, map: ValueMap::new(graph), parts, taken: HashMap::new() };
        this.define(graph.inputs(), inputs);
        for node in graph.nodes() {
            this.b.origin = node.origin.clone();
            let results = this.node(node)?;
            this.b.check()?;
            this.define(&node.results, &results);
        }
        Ok(graph.outputs().iter().map(|&output| this.get(output)).collect())
    }

    fn define(&mut self, old: &[Value], new: &[(Value, Part)]) {
        for (&old, &(value, part)) in old.iter().zip(new) {
            self.map.bind(&[old], &[value]);
            self.parts[old.index()] = part;
        }
    }

    fn get(&self, old: Value) -> (Value, Part) {
        (self.map[old], self.parts[old.index()])
    }

    fn node(&mut self, node: &Node) -> Result<Vec<(Value, Part)>> {
        let operands: Vec<_> = node.operands.iter().map(|&operand| self.get(operand)).collect();
        let rows = operands
            .iter()
            .enumerate()
            .find_map(|(i, own)| if let Part::Rows(rows) = own.1 { Some((i, rows)) } else { None });
        match (&node.op, rows) {
            _ if operands.iter().all(|own| own.1 == Part::Whole) => {
                Ok(all(self.b.copy(node, &self.map.all(&node.operands)), Part::Whole))
            }
            (Op::Remat | Op::While | Op::Case | Op::Barrier, _) => self.control(node, &operands),
            _ if operands.iter().any(|own| own.1 == Part::Addend) => {
                self.on_addends(node, &operands)
            }
            (Op::Reshape(shape), Some((_, rows))) => {
                let moved =
                    rows.reshaped(self.graph.shape(node.operands[0]), shape, self.batch.size);
                let rows = moved
                    .ok_or_else(|| refuse(node, "it spreads the batch over several dimensions"))?;
                Ok(vec![(
                    self.b.reshape(operands[0].0, &self.batch.shrunk(shape, rows)),
                    Part::Rows(rows),
                )])
            }
            (_, Some((operand, rows))) => self.on_rows(node, operand, rows),
            (_, None) => unreachable!("some operand is not whole"),
        }
    }

    fn on_rows(&mut self, node: &Node, first: usize, rows: Rows) -> Result<Vec<(Value, Part)>> {
        let rule = Rule::of(self.graph, node);
        let mixes = || refuse(node, "it mixes the rows of the batch");
        let factor = rule.operands[first][rows.dim]
            .first()
            .map(|&factor| usize::from(factor))
            .ok_or_else(mixes)?;
        let sums = match rule.factors[factor].kind {
            FactorKind::Pass => false,
            FactorKind::Sum
                if !matches!(node.op, Op::Conv { .. })
                    || rows.dim > self.graph.ty(node.operands[0]).rank() - 3 =>
            {
                true
            }
            FactorKind::Merge => return Err(refuse(node, STATISTICS)),
            _ => return Err(mixes()),
        };
        let mut operands = Values::new();
        for (index, &old) in node.operands.iter().enumerate() {
            let wanted =
                Rule::dim_of(&rule.operands[index], factor).map(|dim| Rows { dim, ..rows });
            operands.push(match (self.get(old), wanted) {
                ((value, Part::Whole), None) if sums && rule.accumulates => {
                    self.batch.once(self.b, value)
                }
                ((value, Part::Whole), None) => value,
                ((_, Part::Whole), Some(wanted)) => self.rows_of(old, wanted, 0),
                ((value, part), Some(wanted)) if part == Part::Rows(wanted) => value,
                _ => return Err(mixes()),
            });
            if let (true, Some(wanted)) = (sums, wanted) {
                operands[index] = self.batch.mask(self.b, operands[index], wanted);
            }
        }
        let part = |dims| {
            Rule::dim_of(dims, factor).map_or(Part::Addend, |dim| Part::Rows(Rows { dim, ..rows }))
        };
        let parts: Vec<_> = rule.results.iter().map(part).collect();
        let op = match parts[0] {
            Part::Rows(rows) => {
                node.op.resized(&self.batch.shrunk(self.graph.shape(node.results[0]), rows))
            }
            _ => node.op.clone(),
        };
        Ok(self.b.node(op, &operands, node.regions.clone()).into_iter().zip(parts).collect())
    }

    /// Only linear ops may see a sum over the batch before all microbatches have run.
    fn on_addends(
        &mut self,
        node: &Node,
        operands: &[(Value, Part)],
    ) -> Result<Vec<(Value, Part)>> {
        let linear = match node.op {
            Op::Binary(BinaryOp::Mul) => {
                usize::from(operands[0].1 != Part::Addend)
                    ..1 + usize::from(operands[0].1 != Part::Addend)
            }
            Op::Binary(BinaryOp::Add | BinaryOp::Sub) => 0..2,
            Op::Binary(BinaryOp::Div) if self.graph.ty(node.results[0]).dtype.is_float() => 0..1,
            Op::Convert(dtype) if dtype.is_float() => 0..1,
            Op::StopGradient | Op::Boundary | Op::Reshape(_) => 0..1,
            _ => Rule::of(self.graph, node).linear,
        };
        let operand = |(index, &(value, part)): (usize, &(Value, Part))| match (
            part,
            linear.contains(&index),
        ) {
            (Part::Addend, true) | (Part::Whole, false) => Ok(value),
            (Part::Whole, true) => Ok(self.batch.once(self.b, value)),
            _ => Err(refuse(node, STATISTICS)),
        };
        let operands: Values = operands.iter().enumerate().map(operand).collect::<Result<_>>()?;
        Ok(all(self.b.copy(node, &operands), Part::Addend))
    }

    /// The microbatch's rows of a value that does not depend on the batch. Cheap ops, such as those
    /// of a random mask, are run on those rows alone.
    fn rows_of(&mut self, old: Value, rows: Rows, depth: usize) -> Value {
        const DEEPEST: usize = 64;
        if let Some(&known) = self.taken.get(&(old, rows)) {
            return known;
        }
        let pushed = self
            .graph
            .producer(old)
            .filter(|_| depth < DEEPEST)
            .and_then(|node| self.rows_through(node, rows, depth + 1));
        let value = pushed.unwrap_or_else(|| self.batch.take(self.b, self.map[old], rows));
        self.taken.insert((old, rows), value);
        value
    }

    fn rows_through(&mut self, node: &Node, rows: Rows, depth: usize) -> Option<Value> {
        let whole = self.graph.shape(node.results[0]);
        let shape = self.batch.shrunk(whole, rows);
        match &node.op {
            Op::Iota { ty, dim } if *dim == rows.dim => {
                let indices = self.batch.indices(self.b, rows, whole[*dim]);
                let indices = self.b.convert(indices, ty.dtype);
                Some(self.b.broadcast(indices, &shape, &[*dim]))
            }
            Op::Reshape(_) => {
                let before =
                    rows.reshaped(whole, self.graph.shape(node.operands[0]), self.batch.size)?;
                let operand = self.rows_of(node.operands[0], before, depth);
                Some(self.b.reshape(operand, &shape))
            }
            op if op.is_elementwise()
                || matches!(
                    op,
                    Op::Iota { .. } | Op::Broadcast { .. } | Op::Transpose(_) | Op::Constrain(_)
                ) =>
            {
                let rule = Rule::of(self.graph, node);
                let factor = usize::from(*rule.results[0][rows.dim].first()?);
                let operand = |(&old, dims)| match Rule::dim_of(dims, factor) {
                    Some(dim) => self.rows_of(old, Rows { dim, ..rows }, depth),
                    None => self.map[old],
                };
                let operands: Values =
                    node.operands.iter().zip(&rule.operands).map(operand).collect();
                Some(self.b.op(op.resized(&shape), &operands))
            }
            _ => None,
        }
    }
}

const STATISTICS: &str = "it needs a statistic over the whole batch, as batch norm does";

fn all(values: Values, part: Part) -> Vec<(Value, Part)> {
    values.into_iter().map(|value| (value, part)).collect()
}

fn refuse(node: &Node, why: &'static str) -> Error {
    Error::Microbatch { place: node.origin.source.clone(), op: node.op.name(), why }
}
