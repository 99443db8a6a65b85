//! Gradients and recomputation. These only record a request; the compiler differentiates.

use meshloom_ir::{Op, prune};

use crate::trace::{Trace, Traced};
use crate::{Error, Result, Tensor, Tree};

/// The scalar that `loss` gives for `model`, and its gradient as a tree of the same type.
/// Tensors that are not floats get zeros. A loss that ignores its argument is an error.
#[track_caller]
pub fn value_and_grad<M: Tree>(model: &M, loss: impl FnOnce(&M) -> Tensor) -> (Tensor, M) {
    let ((value, ()), gradients) = value_and_grad_with(model, |model| (loss(model), ()));
    (value, gradients)
}

/// Like [`value_and_grad`], for a loss that also returns a tree which is not differentiated.
#[track_caller]
pub fn value_and_grad_with<M: Tree, A: Tree>(
    model: &M,
    loss: impl FnOnce(&M) -> (Tensor, A),
) -> ((Tensor, A), M) {
    let mut trace = Trace::begin();
    let outputs = loss(&floats_as_parameters(&mut trace, model));
    let floats = floats(model);
    let results = match finish_loss(trace, &owned(&outputs), floats.len()) {
        Ok(traced) => traced.call("value_and_grad", Op::Gradient { wrt: floats.len() }, &floats),
        Err(error) => Err(error),
    };
    let mut results = or_failed(results);
    (
        outputs.with_tensors(results.by_ref().take(outputs.tensors().len())),
        gradients(model, results),
    )
}

/// The mean loss over a batch, and its gradient, in a form that may be cut into microbatches and
/// pipeline stages without changing the result.
///
/// Every tensor of `batch` has the rows as its first dimension. `loss` gives a sum over the rows
/// and a weight, such as the number of tokens that count; the value is their quotient.
#[track_caller]
pub fn value_and_grad_batched<M: Tree, B: Tree>(
    model: &M,
    batch: &B,
    loss: impl FnOnce(&M, &B) -> (Tensor, Tensor),
) -> (Tensor, M) {
    let mut trace = Trace::begin();
    let outputs = loss(&floats_as_parameters(&mut trace, model), &trace.arguments(batch));
    let (floats, rows) = (floats(model), batch.tensors());
    let op = Op::Batched { wrt: floats.len(), batch: rows.len() };
    let results = match finish_loss(trace, &owned(&outputs), floats.len()) {
        Ok(traced) => traced.call("value_and_grad_batched", op, &[floats, rows].concat()),
        Err(error) => Err(error),
    };
    let mut results = or_failed(results);
    (outputs.0.with_tensors(results.next()), gradients(model, results))
}

/// What `forward` gives, in a form that may be cut into microbatches and pipeline stages. Every
/// tensor of `batch` and of the result has the rows as its first dimension.
#[track_caller]
pub fn forward_batched<M: Tree, B: Tree, R: Tree>(
    model: &M,
    batch: &B,
    forward: impl FnOnce(&M, &B) -> R,
) -> R {
    let mut trace = Trace::begin();
    let inner = trace.arguments(batch);
    let outputs = forward(&trace.parameters(model), &inner);
    let op = Op::Batched { wrt: 0, batch: batch.tensors().len() };
    call(trace, "forward_batched", op, &[batch.tensors(), model.tensors()].concat(), &outputs)
}

/// What `body` gives. A backward pass runs `body` again instead of keeping its inner values.
#[track_caller]
pub fn remat<R: Tree>(body: impl FnOnce() -> R) -> R {
    let trace = Trace::begin();
    let outputs = body();
    call(trace, "remat", Op::Remat, &[], &outputs)
}

#[track_caller]
fn call<R: Tree>(trace: Trace, name: &str, op: Op, operands: &[&Tensor], outputs: &R) -> R {
    let results = match trace.finish(&owned(outputs)) {
        Ok(traced) => traced.call(name, op, operands),
        Err(error) => Err(error),
    };
    outputs.with_tensors(or_failed(results))
}

pub(crate) fn owned(tree: &impl Tree) -> Vec<Tensor> {
    tree.tensors().into_iter().cloned().collect()
}

/// The results, or failed tensors without end.
pub(crate) fn or_failed(results: Result<Vec<Tensor>>) -> impl Iterator<Item = Tensor> {
    let failed = results.as_ref().err().cloned().map(Tensor::fail);
    results.unwrap_or_default().into_iter().chain(failed.into_iter().cycle())
}

fn floats(model: &impl Tree) -> Vec<&Tensor> {
    model.tensors().into_iter().filter(|tensor| tensor.dtype().is_float()).collect()
}

fn floats_as_parameters<M: Tree>(trace: &mut Trace, model: &M) -> M {
    model.map_named(|path, own| {
        if own.dtype().is_float() { trace.argument(own, Some(path)) } else { own.clone() }
    })
}

fn gradients<M: Tree>(model: &M, mut found: impl Iterator<Item = Tensor>) -> M {
    model.map(|own| {
        own.dtype().is_float().then(|| found.next()).flatten().unwrap_or_else(|| own.zeros_like())
    })
}

#[track_caller]
fn finish_loss(trace: Trace, outputs: &[Tensor], parameters: usize) -> Result<Traced> {
    let traced = trace.finish(outputs)?;
    let loss = prune(&traced.graph.with_outputs([traced.graph.outputs()[0]]))?;
    let uses = loss.use_counts();
    if loss.inputs()[..parameters].iter().all(|input| uses[input.index()] == 0) {
        let problem = "the loss ignores its argument; use the model that the closure is given";
        return Err(Error::invalid(problem));
    }
    Ok(traced)
}
