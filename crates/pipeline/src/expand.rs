//! Replaces a `Batched` op by the ops of one microbatch, each with its stage, and their sums.
//!
//! The result is one flat graph, so the partitioner sees all stages and the optimizer together.

use std::sync::Arc;

use meshloom_autodiff::{gradient, remat_layers};
use meshloom_ir::{
    Builder, DType, Direction, Graph, Node, Op, Origin, Phase, Type, Value, Values, prune,
};
use meshloom_sharding::Constraint;

use crate::cut::{Cut, cut};
use crate::rows::{Batch, Part, Rows, Splitter};
use crate::{Error, Job, Result};

/// Wraps the layers of every differentiated region in `Remat`.
pub(crate) fn with_remat(graph: &Graph) -> Result<Graph> {
    graph.rewrite(|b, node, operands| match node.op {
        Op::Gradient { .. } | Op::Batched { .. } => Ok(b.try_node(
            node.op.clone(),
            operands,
            vec![Arc::new(remat_layers(&node.regions[0]))],
        )?),
        _ => Ok(b.copy(node, operands)),
    })
}

/// The graph with the microbatch's number as a last input, and the paths at which it was cut.
pub(crate) fn pipelined(graph: &Graph, job: &Job, stages: usize) -> Result<(Graph, Vec<String>)> {
    let mut b = Builder::new();
    let inputs = b.inputs(graph.types(graph.inputs()));
    let (index, mut cuts) = (b.input(Type::scalar(DType::I32)), Vec::new());
    let outputs = b.inline_with(graph, &inputs, |b, node, x| {
        let Op::Batched { wrt, batch } = node.op else { return Ok::<_, Error>(b.copy(node, x)) };
        let size = x[wrt..wrt + batch].first().map_or(0, |&rows| b.shape(rows)[0]);
        if size == 0 {
            return Err(Error::Cut("a pipeline needs a batch with at least one row".into()));
        }
        let cut = cut(&prune(&node.regions[0])?, wrt..wrt + batch, stages, &job.pipelining.cuts)?;
        cuts.clone_from(&cut.after);
        let whole = Batch { size, microbatches: job.pipelining.microbatches, index };
        let layout = |value: Value| match b.producer(value).map(|node| &node.op) {
            Some(Op::Constrain(constraint)) => Some(constraint.clone()),
            _ => job.request.inputs.get(inputs.iter().position(|&input| input == value)?).cloned(),
        };
        let layouts = x[..wrt].iter().map(|&value| layout(value)).collect();
        Step { node, x, wrt, rows: wrt..wrt + batch, cut, batch: whole, remat: job.remat, layouts }
            .add(b)
    })?;
    Ok((meshloom_autodiff::expand(&b.finish(outputs)?)?, cuts))
}

/// A `Batched` op with its operands.
struct Step<'a> {
    node: &'a Node,
    x: &'a [Value],
    wrt: usize,
    /// The places of the operands that hold the batch.
    rows: std::ops::Range<usize>,
    cut: Cut,
    batch: Batch,
    remat: bool,
    /// What is fixed of each parameter's layout.
    layouts: Vec<Option<Constraint>>,
}

impl Step<'_> {
    fn add(self, b: &mut Builder) -> Result<Values> {
        let (mut body, parts) = self.microbatch()?;
        let is_parameter = |&at: &usize| self.cut.inputs[at].0 < self.wrt;
        let parameters: Vec<_> = (0..self.cut.inputs.len()).filter(is_parameter).collect();
        if self.wrt > 0 {
            body = gradient(&if self.remat { remat_layers(&body) } else { body }, &parameters)?;
        }
        let arguments =
            self.cut.inputs.iter().map(|&(place, _)| self.x[place]).chain([self.batch.index]);
        let results = b.inline(&body, &Vec::from_iter(arguments));
        let outside = &self.node.origin;
        if self.wrt == 0 {
            let whole = self.node.regions[0]
                .outputs()
                .iter()
                .map(|&output| self.node.regions[0].shape(output));
            let collect = |((value, part), shape)| {
                let total = accumulate(b, value, None, outside);
                if let Part::Rows(rows) = part {
                    self.batch.collect(b, total, rows, shape)
                } else {
                    total
                }
            };
            return Ok(results.into_iter().zip(parts).zip(whole).map(collect).collect());
        }

        let (sum, weight) =
            (accumulate(b, results[0], None, outside), accumulate(b, results[1], None, outside));
        let counts = b.compare_scalar(Direction::Ne, weight, 0);
        let weight = b.mask(counts, weight, 1);
        let mut totals = vec![None; self.wrt];
        for (&at, &own) in parameters.iter().zip(&results[2..]) {
            let place = self.cut.inputs[at].0;
            if b.splat(own).is_none_or(|only| only.float() != 0.0) {
                let own = accumulate(b, own, self.layouts[place].as_ref(), outside);
                totals[place] = Some(totals[place].map_or(own, |earlier| b.add(earlier, own)));
            }
        }
        let mean = |(total, &like): (Option<Value>, &Value)| {
            let Some(total) = total else { return b.full_like(like, 0) };
            let weight = b.convert(weight, b.ty(total).dtype.accumulator());
            let (wide, weight) =
                (b.convert(total, b.ty(weight).dtype), b.broadcast_like(weight, total, &[]));
            let mean = b.div(wide, weight);
            b.convert(mean, b.ty(like).dtype)
        };
        Ok([(Some(sum), &results[0])]
            .into_iter()
            .chain(totals.into_iter().zip(self.x))
            .map(mean)
            .collect())
    }

    /// The forward graph of one microbatch. Its outputs add up over the microbatches.
    fn microbatch(&self) -> Result<(Graph, Vec<Part>)> {
        let (graph, mut b) = (&self.cut.graph, Builder::at(self.node.origin.clone()));
        let inputs = b.inputs(graph.types(graph.inputs()));
        let batch = Batch { index: b.input(Type::scalar(DType::I32)), ..self.batch };
        let first = Rows { dim: 0, outer: 1 };
        let part = |(&input, &(place, stage)): (&Value, &(usize, usize))| {
            b.origin.stage = Some(stage as u16);
            if self.rows.contains(&place) {
                (batch.take(&mut b, input, first), Part::Rows(first))
            } else {
                (input, Part::Whole)
            }
        };
        let inputs: Vec<_> = inputs.iter().zip(&self.cut.inputs).map(part).collect();
        let outputs = Splitter::run(graph, &mut b, batch, &inputs)?;
        let addend = |&(value, part): &(Value, Part)| {
            b.origin = b.producer(value).map_or(&b.origin, |node| &node.origin).clone();
            match part {
                Part::Addend => value,
                Part::Whole => batch.once(&mut b, value),
                Part::Rows(rows) => batch.place(&mut b, value, rows),
            }
        };
        let addends: Vec<_> = outputs.iter().map(addend).collect();
        Ok((prune(&b.finish(addends)?)?, outputs.into_iter().map(|own| own.1).collect()))
    }
}

/// Sums a value over the microbatches, in f32 if it is narrower, and leaves the builder `outside`.
///
/// A gradient is scattered over the axes that split its parameter at once, so that the sum takes no
/// more memory than the parameter. Over the other axes it stays pending until the step's end.
fn accumulate(
    b: &mut Builder,
    value: Value,
    parameter: Option<&Constraint>,
    outside: &Origin,
) -> Value {
    b.origin = b.producer(value).map_or(outside, |node| &node.origin).clone();
    b.origin.stage.get_or_insert(0);
    let dtype = b.ty(value).dtype;
    let mut addend = b.convert(value, dtype.accumulator());
    if let Some(layout) = parameter.filter(|layout| !layout.closed().is_replicated()) {
        let dims =
            layout.dims.iter().map(|axes| axes.clone().filter(|axes| !axes.is_empty())).collect();
        addend = b.op(Op::Constrain(Constraint { dims }), &[addend]);
    }
    let total = b.op(Op::Accumulate, &[addend]);
    (b.origin.stage, b.origin.phase) = (None, Phase::Forward);
    b.convert(total, dtype)
}
