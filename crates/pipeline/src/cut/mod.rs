//! Gives each op of the forward graph a stage.

mod balance;
mod positions;

use std::sync::Arc;

use meshloom_ir::{Builder, Graph, Node, Op, Value, ValueMap, ValueTable, Values};

use crate::{Job, Result};

/// A forward graph whose ops have stages.
pub(crate) struct Cut {
    /// It has a separate input for each stage that reads one, so that a tied weight gets a gradient
    /// in each.
    pub(crate) graph: Graph,
    pub(crate) inputs: Vec<StageInput>,
    /// For each stage but the last, the path of its last parameter.
    pub(crate) after: Vec<String>,
}

/// An input of a cut graph.
pub(crate) struct StageInput {
    /// Its place among the original graph's inputs.
    pub(crate) operand: usize,
    /// The stage that reads it.
    pub(crate) stage: usize,
}

/// What a value depends on. Only the ops that see both the batch and a weight are cut by their
/// order. The others, such as a weight's cast or a mask, are repeated in each stage that needs them.
#[derive(Clone, Copy, Default)]
struct Depends {
    batch: bool,
    weights: bool,
}

/// `batch` is the places of the inputs that hold the batch.
pub(crate) fn cut(
    body: &Graph,
    batch: std::ops::Range<usize>,
    stages: usize,
    job: &Job,
) -> Result<Cut> {
    let depends = dependencies(body, batch);
    let model = positions::Model::new(body, &depends, &job.request.target);
    let starts = model.stage_starts(stages, &job.pipelining.cuts)?;

    let mut copier = Copier {
        body,
        b: Builder::new(),
        inputs: Vec::new(),
        shared: ValueMap::new(body),
        per_stage: vec![ValueMap::new(body); stages],
    };
    for &(at, node) in &model.nodes {
        let stage = starts.partition_point(|&start| start <= at);
        let results = copier.copy(node, stage)?;
        copier.shared.bind(&node.results, &results);
    }
    let outputs = copier.values(body.outputs(), stages - 1)?;
    let after = starts.iter().map(|&start| model.path_before(start)).collect();
    Ok(Cut { graph: copier.b.finish(outputs)?, inputs: copier.inputs, after })
}

fn dependencies(body: &Graph, batch: std::ops::Range<usize>) -> ValueTable<Depends> {
    let mut depends = ValueTable::new(body, Depends::default());
    for (place, &input) in body.inputs().iter().enumerate() {
        let batch = batch.contains(&place);
        depends[input] = Depends { batch, weights: !batch && body.ty(input).dtype.is_float() };
    }
    for node in body.nodes() {
        // A boundary has a place in the order, whatever passes it.
        let is_boundary = node.op == Op::Boundary;
        let batch = is_boundary || node.operands.iter().any(|&x| depends[x].batch);
        let weights = is_boundary || node.operands.iter().any(|&x| depends[x].weights);
        depends.set_all(&node.results, Depends { batch, weights });
    }
    depends
}

/// Copies the forward graph, stage by stage.
struct Copier<'a> {
    body: &'a Graph,
    b: Builder,
    inputs: Vec<StageInput>,
    /// The values that one stage computes for all, and those that each computes for itself.
    shared: ValueMap,
    per_stage: Vec<ValueMap>,
}

impl Copier<'_> {
    fn copy(&mut self, node: &Node, stage: usize) -> Result<Values> {
        let operands = self.values(&node.operands, stage)?;
        self.b.origin = node.origin.clone();
        staged(&mut self.b, node, &operands, stage as u16)
    }

    fn values(&mut self, values: &[Value], stage: usize) -> Result<Vec<Value>> {
        values.iter().map(|&value| self.value(value, stage)).collect()
    }

    /// Adds whatever `stage` lacks to have `value`, without recursion.
    fn value(&mut self, value: Value, stage: usize) -> Result<Value> {
        let mut pending = vec![value];
        while let Some(&top) = pending.last() {
            let known = |value: Value| self.shared.get(value).or(self.per_stage[stage].get(value));
            match (known(top), self.body.producer(top)) {
                (Some(found), _) if pending.len() == 1 => return Ok(found),
                (Some(_), _) => drop(pending.pop()),
                (None, None) => {
                    let place = self.body.inputs().iter().position(|&input| input == top);
                    let operand = place.expect("a value without a producer is an input");
                    self.inputs.push(StageInput { operand, stage });
                    self.per_stage[stage].bind(&[top], &[self.b.input(self.body.ty(top).clone())]);
                }
                (None, Some(node)) => {
                    match node.operands.iter().find(|&&operand| known(operand).is_none()) {
                        Some(&missing) => pending.push(missing),
                        None => {
                            let results = self.copy(node, stage)?;
                            self.per_stage[stage].bind(&node.results, &results);
                        }
                    }
                }
            }
        }
        unreachable!("the loop returns when only `value` is left")
    }
}

/// Copies a node into a stage. The ops of a `Remat` or `Gradient` region will be inlined, so they
/// get the stage too.
fn staged(b: &mut Builder, node: &Node, operands: &[Value], stage: u16) -> Result<Values> {
    b.origin.stage = Some(stage);
    let mut regions = node.regions.clone();
    if matches!(node.op, Op::Remat | Op::Gradient { .. } | Op::Manual { .. }) {
        for region in &mut regions {
            *region = Arc::new(region.rewrite(|b, inner, x| staged(b, inner, x, stage))?);
        }
    }
    Ok(b.try_node(node.op.clone(), operands, regions)?)
}
