//! What all elementwise ops share: type promotion, broadcasting, and numbers as operands.

use meshloom::ir::{Builder, Scalar, Value};
use meshloom::{DType, Tensor};

use super::{Argument, Call, Output, Outputs, common_shape};
use crate::error::Result;
use crate::storage::record;

/// An argument by its name, and the type that it is converted to.
pub(super) struct Term<'a>(pub(super) &'a str, pub(super) DType);

enum Input {
    /// The next of the op's tensors.
    Tensor,
    Constant(Scalar),
}

/// The type in which PyTorch combines these arguments. Tensors with dimensions decide it. Scalar
/// tensors, and then numbers, only do if they are of a higher category.
pub(super) fn common_dtype(call: &Call, names: &[&str]) -> Result<DType> {
    let mut by_priority = [None; 3];
    for &name in names {
        let (priority, dtype) = match call.get(name) {
            Argument::Tensor(operand) => (usize::from(operand.rank() == 0), operand.dtype),
            Argument::Bool(_) => (2, DType::Bool),
            Argument::Int(_) => (2, DType::I64),
            Argument::Float(_) => (2, call.default_dtype),
            _ => continue,
        };
        let so_far = by_priority[priority].unwrap_or(dtype);
        by_priority[priority] = Some(promote(so_far, dtype));
    }
    let higher = |first, next| if category(next) > category(first) { next } else { first };
    Ok(by_priority.into_iter().flatten().reduce(higher).ok_or("the op has no operands")?)
}

/// Like [`common_dtype`], for an op that makes floats of integers.
pub(super) fn float_dtype(call: &Call, names: &[&str]) -> Result<DType> {
    let dtype = common_dtype(call, names)?;
    Ok(if dtype.is_float() { dtype } else { call.default_dtype })
}

/// Bools, then integers, then floats.
fn category(dtype: DType) -> u8 {
    u8::from(dtype != DType::Bool) + u8::from(dtype.is_float())
}

pub(super) fn promote(a: DType, b: DType) -> DType {
    let size = |dtype: DType| (category(dtype), dtype.bytes());
    let (small, large) = if size(a) < size(b) { (a, b) } else { (b, a) };
    if a == b || size(small) != size(large) {
        return large;
    }
    // Neither holds the other's values: `f16` and `bf16`, or integers that differ in their sign.
    match large.bytes() {
        _ if large.is_float() => DType::F32,
        1 => DType::I16,
        2 => DType::I32,
        _ => DType::I64,
    }
}

/// Applies `build` to the arguments `names` in the type `dtype`. As in PyTorch, 16-bit floats are
/// computed in `f32` and rounded once.
pub(super) fn arithmetic(
    call: &Call,
    names: &[&str],
    dtype: DType,
    build: impl FnOnce(&mut Builder, &[Value]) -> Value,
) -> Outputs {
    let wide = if dtype.is_float() { dtype.accumulator() } else { dtype };
    let terms: Vec<_> = names.iter().map(|name| Term(name, wide)).collect();
    map(call, &terms, |b, x| {
        let result = build(b, x);
        b.convert(result, dtype)
    })
}

/// Applies `build` to the terms, converted and broadcast.
pub(super) fn map(
    call: &Call,
    terms: &[Term<'_>],
    build: impl FnOnce(&mut Builder, &[Value]) -> Value,
) -> Outputs {
    let mut operands = Vec::new();
    for Term(name, _) in terms {
        call.get(name).collect_tensors(&mut operands);
    }
    let shape = common_shape(operands.iter().map(|operand| operand.shape()))?;

    let mut tensors = Vec::new();
    let mut inputs = Vec::new();
    for &Term(name, dtype) in terms {
        let tensor = match (call.get(name), &call.scalars) {
            (Argument::Tensor(operand), _) => operand.read()?,
            // An optimizer's rates change with each step, and so may the weight of a loss. As inputs,
            // they cause no new program.
            (&Argument::Float(number), Some(scalars))
                if dtype.is_float() && (call.is_updating || shape.is_empty()) =>
            {
                scalars.input(dtype, number)
            }
            _ => {
                inputs.push(Input::Constant(call.number(name)?));
                continue;
            }
        };
        tensors.push(tensor);
        inputs.push(Input::Tensor);
    }

    let result = record(call.name(), &Vec::<&Tensor>::from_iter(&tensors), |b, x| {
        let mut next_tensor = x.iter();
        let mut values = Vec::new();
        for (input, &Term(_, dtype)) in inputs.iter().zip(terms) {
            let value = match input {
                Input::Constant(number) => b.scalar(dtype, *number),
                Input::Tensor => b.convert(*next_tensor.next().expect("it was pushed"), dtype),
            };
            values.push(stretch(b, value, &shape));
        }
        build(b, &values)
    })?;
    // Code that views the result counts on the strides of the first whole operand, as in PyTorch.
    let whole = operands.iter().find(|operand| operand.shape() == shape);
    Ok(vec![match whole {
        Some(operand) => Output::in_order(result, &operand.geometry.order()),
        None => result.into(),
    }])
}

/// Repeats `x` to fill `shape`, with the last dimensions aligned.
pub(super) fn stretch(b: &mut Builder, x: Value, shape: &[usize]) -> Value {
    let first = shape.len().saturating_sub(b.ty(x).rank());
    b.broadcast(x, shape, &Vec::from_iter(first..shape.len()))
}
