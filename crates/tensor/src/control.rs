//! Loops and branches that stay in the graph.

use std::sync::Arc;

use meshloom_ir::{BinaryOp, Builder, DType, Direction, Graph, Op, Type, Value};

use crate::gradient::{or_failed, owned};
use crate::tensor::Checked;
use crate::trace::{Trace, Traced};
use crate::{Error, Result, Tensor, Tree};

/// Runs `body` on each row of `rows` in turn, handing a state on. Returns the last state, and
/// `body`'s other results stacked. The graph holds `body` once, however many rows there are.
///
/// `body` is called only once, so Rust variables that it changes do not count the iterations.
/// Random draws still differ between them; see [`Key::per_iteration`](crate::Key::per_iteration).
#[track_caller]
pub fn scan<S: Tree, X: Tree, Y: Tree>(
    state: &S,
    rows: &X,
    body: impl FnOnce(&S, &X) -> (S, Y),
) -> (S, Y) {
    let mut trace = Trace::begin();
    let carried = state.map(|tensor| trace.unknown(tensor.ty().clone()));
    let row = rows.map(|tensor| {
        trace.unknown(tensor.ty().with_shape(tensor.shape().get(1..).unwrap_or_default()))
    });
    trace.count_iterations();
    let outputs = body(&carried, &row);
    let given = state.tensors();
    let returned = outputs.0.tensors().len();
    if returned != given.len() {
        // This fails the trace. Otherwise the boundary between state and results would shift.
        Tensor::invalid(format!(
            "the state of `scan` has {} tensors, but the body gives {returned}",
            given.len()
        ));
    }
    let results = looped(trace.finish(&owned(&outputs)), &given, &rows.tensors());
    outputs.with_tensors(or_failed(results))
}

/// What `yes` gives if the bool scalar `condition` holds, and otherwise what `no` gives. Only the
/// chosen branch runs.
#[track_caller]
pub fn cond<R: Tree>(condition: &Tensor, yes: impl FnOnce() -> R, no: impl FnOnce() -> R) -> R {
    let trace = Trace::begin();
    let outputs = yes();
    let yes = trace.finish(&owned(&outputs));
    let trace = Trace::begin();
    let no = trace.finish(&owned(&no()));
    outputs.with_tensors(or_failed(branched(condition, yes, no)))
}

#[track_caller]
fn looped(body: Result<Traced>, state: &[&Tensor], rows: &[&Tensor]) -> Result<Vec<Tensor>> {
    [state, rows].concat().into_iter().try_for_each(Tensor::intact)?;
    let body = body?;
    let operands: Vec<_> = state.iter().chain(rows).copied().chain(&body.captured).collect();
    let carried = state.len();
    let graph = &body.graph;
    Tensor::try_apply("scan", &operands, body.mesh.clone(), |b, x| {
        let trips =
            rows.first().and_then(|first| first.shape().first()).filter(|&&trips| trips > 0);
        let trips =
            trips.filter(|&trips| rows.iter().all(|own| own.shape().first() == Some(trips)));
        let &trips = trips.ok_or("the rows must share a first dimension that is not empty")?;
        let gives = graph.types(graph.outputs());
        if gives.get(..carried) != Some(&b.types(&x[..carried])) {
            return Err(format!("the state must keep its types, but the body gives {gives:?}"));
        }
        let stack = |b: &mut Builder, ty: &Type| {
            b.full(ty.with_shape([&[trips], &ty.shape[..]].concat()), 0)
        };
        let stacks: Vec<_> = gives[carried..].iter().map(|ty| stack(b, ty)).collect();
        let initial = [&[b.scalar(DType::I32, 0)], x, &stacks].concat();
        let goes_on =
            region(b, &initial, |b, all| vec![b.compare_scalar(Direction::Lt, all[0], trips)])?;
        let trip = region(b, &initial, |b, all| {
            let (index, (given, stacks)) = (all[0], all[1..].split_at(x.len()));
            let mut arguments = given.to_vec();
            for (row, &input) in
                arguments.iter_mut().zip(graph.inputs()).skip(carried).take(rows.len())
            {
                let (start, shape) = row_at(b, *row, index);
                let slice = b.dynamic_slice(*row, &start, &shape);
                *row = b.reshape(slice, graph.shape(input));
            }
            arguments.insert(carried + rows.len(), index);
            let results = b.inline(graph, &arguments);
            let mut next =
                [&[b.with_scalar(BinaryOp::Add, index, 1)], &results[..carried], &given[carried..]]
                    .concat();
            for (&stack, &result) in stacks.iter().zip(&results[carried..]) {
                let (start, shape) = row_at(b, stack, index);
                let row = b.reshape(result, &shape);
                next.push(b.dynamic_update(stack, row, &start));
            }
            next
        })?;
        let last = b.node(Op::While, &initial, vec![goes_on, trip]);
        Ok([&last[1..=carried], &last[1 + x.len()..initial.len()]].concat())
    })
}

fn row_at(b: &mut Builder, stack: Value, index: Value) -> (Vec<Value>, Vec<usize>) {
    let mut start = vec![b.scalar(DType::I32, 0); b.ty(stack).rank()];
    start[0] = index;
    (start, [&[1], &b.shape(stack)[1..]].concat())
}

#[track_caller]
fn branched(condition: &Tensor, yes: Result<Traced>, no: Result<Traced>) -> Result<Vec<Tensor>> {
    let yes = yes?;
    let no = no?;
    if yes.mesh.iter().zip(&no.mesh).any(|(a, b)| a.devices() != b.devices()) {
        return Err(Error::invalid("the branches of `cond` are marked for different devices"));
    }
    let operands: Vec<_> =
        [condition].into_iter().chain(&no.captured).chain(&yes.captured).collect();
    Tensor::try_apply("cond", &operands, yes.mesh.clone().or(no.mesh.clone()), |b, x| {
        if *condition.ty() != Type::scalar(DType::Bool) {
            return Err("the condition must be a bool scalar".into());
        }
        let split = no.captured.len();
        let branches = vec![
            region(b, &x[1..], |b, all| b.inline(&no.graph, &all[..split]))?,
            region(b, &x[1..], |b, all| b.inline(&yes.graph, &all[split..]))?,
        ];
        let operands = [&[b.convert(x[0], DType::I32)], &x[1..]].concat();
        Ok(b.node(Op::Case, &operands, branches))
    })
}

/// A region that takes values like `operands`.
pub(crate) fn region(
    outer: &Builder,
    operands: &[Value],
    build: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>,
) -> Checked<Arc<Graph>> {
    let mut b = Builder::at(outer.origin.clone());
    let inputs = b.inputs(outer.types(operands));
    let outputs = build(&mut b, &inputs);
    b.finish(outputs).map(Arc::new).map_err(|error| error.to_string())
}
