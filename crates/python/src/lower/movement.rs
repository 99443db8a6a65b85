//! Copies, and ops that move elements without being views.

use meshloom::Tensor;
use meshloom::ir::{Op, Padding};

use super::elementwise::promote;
use super::{Call, Lowering, Output, Outputs, cast, one};
use crate::error::Result;
use crate::storage::record;

pub(super) fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "clone" | "_to_copy" => copy,
        "cat" => concatenate,
        "stack" => stack,
        "constant_pad_nd" => pad,
        "flip" => |call| {
            let x = call.tensor("self")?;
            let dims = call.dims("dims", x.rank())?;
            one(if x.rank() == 0 {
                x
            } else {
                record("flip", &[&x], |b, x| b.op(Op::Reverse(dims), x))?
            })
        },
        "roll" => roll,
        _ => return None,
    })
}

/// A tensor never changes, so a copy is the same one in a new storage.
fn copy(call: &Call) -> Outputs {
    let source = call.operand("self")?;
    let value = cast(source.read()?, call.dtype_or(source.dtype)?);
    one(Output::in_order(value, &call.memory_order(source.geometry.order())))
}

fn concatenate(call: &Call) -> Outputs {
    let mut parts = call.operands("tensors")?;
    let dtype =
        parts.iter().map(|part| part.dtype).reduce(promote).ok_or("there are no tensors")?;
    // PyTorch lets an empty vector stand beside tensors of any shape. Caches of keys start as one.
    let first = parts[0];
    parts.retain(|part| part.shape() != [0]);
    if parts.is_empty() {
        parts.push(first);
    }
    let dim = call.dim("dim", parts[0].rank())?;
    // An op with an empty operand could not be split.
    if parts.iter().any(|part| part.geometry.elements() > 0) {
        parts.retain(|part| part.shape().get(dim) != Some(&0));
    }
    let mut tensors = Vec::new();
    for part in parts {
        tensors.push(cast(part.read()?, dtype));
    }
    one(Tensor::concat(&tensors, dim))
}

/// PyTorch's own `stack` joins along an existing dimension, which may be the batch.
fn stack(call: &Call) -> Outputs {
    let parts = call.operands("tensors")?;
    let dtype =
        parts.iter().map(|part| part.dtype).reduce(promote).ok_or("there are no tensors")?;
    let tensors = parts.iter().map(|part| Ok(cast(part.read()?, dtype)));
    one(Tensor::stack(&tensors.collect::<Result<Vec<_>>>()?, call.dim("dim", parts[0].rank() + 1)?))
}

/// The list has the sizes before and after each dimension, from the last.
fn pad(call: &Call) -> Outputs {
    let x = call.tensor("self")?;
    let sizes = call.ints("pad")?;
    call.require("pad", sizes.len() % 2 == 0 && sizes.len() <= 2 * x.rank())?;
    let mut padding = vec![Padding::default(); x.rank()];
    for (padding, &[before, after]) in padding.iter_mut().rev().zip(sizes.as_chunks().0) {
        *padding = Padding::edges(before, after);
    }
    let fill = call.number("value")?;
    one(record("pad", &[&x], |b, x| b.pad(x[0], &padding, fill))?)
}

fn roll(call: &Call) -> Outputs {
    let x = call.tensor("self")?;
    let shifts = call.ints("shifts")?;
    let dims = call.dims("dims", x.rank())?;
    call.require("dims", dims.len() == shifts.len() && x.rank() > 0)?;
    one(record("roll", &[&x], |b, x| {
        let mut rolled = x[0];
        for (dim, shift) in dims.into_iter().zip(shifts) {
            let size = b.shape(rolled)[dim];
            let wrapping = shift.rem_euclid(size.max(1) as i64) as usize;
            let end = b.narrow(rolled, dim, size - wrapping, wrapping);
            let start = b.narrow(rolled, dim, 0, size - wrapping);
            rolled = b.concat(&[end, start], dim);
        }
        rolled
    })?)
}
