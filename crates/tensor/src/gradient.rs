//! Gradients and recomputation. These only record a request; the compiler differentiates.

use meshloom_ir::{Op, prune};

use crate::reach::reached_inputs;
use crate::trace::{Trace, Traced};
use crate::{Error, Result, Role, Tensor, Tree};

/// The scalar that `loss` gives for `model`, and its gradient as a tree of the same type.
/// A loss that ignores its argument is an error.
///
/// Only the [trainable](Tree::trainable) tensors are differentiated. The others, and those that no
/// gradient reaches, get zeros that are [marked as absent](Role::AbsentGradient).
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
    differentiate("value_and_grad", model, &(), |wrt| Op::Gradient { wrt }, |model, ()| loss(model))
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
    let ((mean, ()), gradients) =
        value_and_grad_batched_with(model, batch, |model, batch| (loss(model, batch), ()));
    (mean, gradients)
}

/// Like [`value_and_grad_batched`], for a loss that also returns a tree which is not differentiated.
///
/// Each tensor of that tree is a sum over the rows, such as the number of right predictions, or has
/// the rows itself. It comes back for the whole batch, and is not divided by the weight.
#[track_caller]
pub fn value_and_grad_batched_with<M: Tree, B: Tree, A: Tree>(
    model: &M,
    batch: &B,
    loss: impl FnOnce(&M, &B) -> ((Tensor, Tensor), A),
) -> ((Tensor, A), M) {
    let op = |wrt| Op::Batched { wrt, batch: batch.tensors().len() };
    let ((mean, (_, further)), gradients) =
        differentiate("value_and_grad_batched", model, batch, op, |model, batch| {
            let ((sum, weight), further) = loss(model, batch);
            (sum, (weight, further))
        });
    ((mean, further), gradients)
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

/// Traces `loss`, and adds the op that `op` gives for the number of trained tensors. Its operands
/// are those tensors, then the batch, then the rest of the model.
#[track_caller]
fn differentiate<M: Tree, B: Tree, A: Tree>(
    name: &str,
    model: &M,
    batch: &B,
    op: impl FnOnce(usize) -> Op,
    loss: impl FnOnce(&M, &B) -> (Tensor, A),
) -> ((Tensor, A), M) {
    let trainable = model.trainable();
    let named = model.named_tensors();
    let mut trace = Trace::begin();
    let mut stand_ins = owned(model);
    let mut operands = Vec::new();
    for (place, (path, tensor)) in named.iter().enumerate() {
        if trainable[place] {
            stand_ins[place] = trace.argument(tensor, Some(path));
            operands.push(*tensor);
        }
    }
    let trained = operands.len();
    let rows = trace.arguments(batch);
    operands.extend(batch.tensors());
    // Frozen weights and buffers are arguments too, so that their paths name the ops that read
    // them. Pipeline cuts and recomputation by layer go by those names.
    for (place, (path, tensor)) in named.iter().enumerate() {
        if !trainable[place] && tensor.dtype().is_float() {
            stand_ins[place] = trace.argument(tensor, Some(path));
            operands.push(*tensor);
        }
    }

    let outputs = loss(&model.with_tensors(stand_ins), &rows);
    let results = match finish_loss(trace, &owned(&outputs), trained) {
        Ok(traced) => {
            let reached = reached_inputs(&traced.graph, &[true]);
            traced.call(name, op(trained), &operands).map(|results| (results, reached))
        }
        Err(error) => Err(error),
    };
    match results {
        Ok((mut values, reached)) => {
            let found = values.split_off(values.len() - trained);
            // A batched loss has a weight beside its sum, for which the op has no result.
            if values.len() < outputs.tensors().len() {
                values.insert(1, values[0].clone());
            }
            (outputs.with_tensors(values), gradient_tree(model, &found, &reached))
        }
        Err(error) => {
            let failed = Tensor::fail(error);
            (outputs.map(|_| failed.clone()), model.map(|_| failed.clone()))
        }
    }
}

/// Puts the gradients that were `found` for the trained tensors into a tree like `model`.
#[track_caller]
fn gradient_tree<M: Tree>(model: &M, found: &[Tensor], reached: &[bool]) -> M {
    let mut trainable = model.trainable().into_iter();
    let mut next = 0;
    let mut gradients = model.clone();
    gradients.for_each_mut(&mut |tensor| {
        if trainable.next() == Some(true) {
            let role = if reached[next] { Role::Ordinary } else { Role::AbsentGradient };
            *tensor = found[next].with_role(role);
            next += 1;
        } else {
            *tensor = tensor.zeros_like().with_role(Role::AbsentGradient);
        }
    });
    gradients
}

#[track_caller]
fn finish_loss(trace: Trace, outputs: &[Tensor], trained: usize) -> Result<Traced> {
    let traced = trace.finish(outputs)?;
    if trained == 0 {
        return Err(Error::invalid(
            "there is nothing to train: each tensor of the model is frozen, a buffer or no float",
        ));
    }
    let loss = prune(&traced.graph.with_outputs([traced.graph.outputs()[0]]))?;
    let uses = loss.use_counts();
    if loss.inputs()[..trained].iter().all(|input| uses[input.index()] == 0) {
        return Err(Error::invalid(
            "the loss ignores its argument, or all of it that is not frozen; use the model that the closure is given",
        ));
    }
    Ok(traced)
}
