//! Ops that make a tensor out of numbers.

use meshloom::ir::{BinaryOp, Op, Scalar, Type};
use meshloom::{DType, Tensor};

use super::elementwise::stretch;
use super::{Argument, Call, Lowering, Output, Outputs, cast, one};
use crate::error::Result;
use crate::geometry::Geometry;
use crate::storage::record;

/// The ops that take nothing of an operand but its type.
pub(super) fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "empty" | "empty_like" | "new_empty" | "zeros" | "zeros_like" | "new_zeros" | "zero" => {
            |call| filled(call, 0.into(), call.default_dtype)
        }
        "ones" | "ones_like" | "new_ones" => |call| filled(call, 1.into(), call.default_dtype),
        "full" | "full_like" | "new_full" => |call| {
            let dtype = match call.get("fill_value") {
                Argument::Bool(_) => DType::Bool,
                Argument::Int(_) => DType::I64,
                _ => call.default_dtype,
            };
            filled(call, call.number("fill_value")?, dtype)
        },
        "scalar_tensor" => |call| filled(call, call.number("s")?, call.default_dtype),
        "empty_strided" | "new_empty_strided" => strided,
        "arange" => range,
        "rand" | "rand_like" | "uniform" => |call| {
            let low = call.float_or("from", 0.0)?;
            let width = call.float_or("to", 1.0)? - low;
            drawn(call, |shape| call.key().uniform(shape) * width + low)
        },
        "randn" | "randn_like" | "normal_functional" => |call| {
            let mean = call.float_or("mean", 0.0)?;
            let deviation = call.float_or("std", 1.0)?;
            drawn(call, |shape| call.key().normal(shape) * deviation + mean)
        },
        "exponential" => |call| {
            let rate = call.float_or("lambd", 1.0)?;
            // Half a step keeps the draw off zero, by which sampling would divide.
            let off_zero = 0.5f64.powi(25);
            drawn(call, |shape| (-(call.key().uniform(shape) + off_zero)).log1p() / -rate)
        },
        _ => return None,
    })
}

/// The random ops that read their operands, and `fill`, whose value may be a tensor.
pub(super) fn find_random(name: &str) -> Option<Lowering> {
    Some(match name {
        "fill" => |call| match call.optional_tensor("value")? {
            None => filled(call, call.number("value")?, call.default_dtype),
            Some(value) => {
                let Type { dtype, shape } = result_type(call, call.default_dtype)?;
                one(cast(value, dtype).broadcast_to(shape))
            }
        },
        "bernoulli" => |call| {
            let like = call.operand("self")?;
            let draws = call.key().uniform(like.shape());
            let is_set = match call.get("p") {
                Argument::None => draws.lt(cast(like.read()?, DType::F32)),
                Argument::Tensor(chances) => draws.lt(cast(chances.read()?, DType::F32)),
                _ => draws.lt(call.number("p")?.float()),
            };
            one(cast(is_set, like.dtype))
        },
        "native_dropout" => dropout,
        _ => return None,
    })
}

/// The sizes and the element type that the arguments ask for, or else those of the operand.
fn result_type(call: &Call, default: DType) -> Result<Type> {
    let like = call.operand("self").ok();
    let dtype = call.dtype_or(like.map_or(default, |like| like.dtype))?;
    Ok(match like {
        Some(like) if !call.has("size") => Type::new(dtype, like.shape()),
        _ => Type::new(dtype, call.sizes("size")?),
    })
}

fn laid_out(call: &Call, value: Tensor) -> Outputs {
    let preserved = match call.operand("self") {
        Ok(like) if !call.has("size") => like.geometry.order(),
        _ => (0..value.rank()).collect(),
    };
    one(Output::in_order(value, &call.memory_order(preserved)))
}

fn filled(call: &Call, number: Scalar, default: DType) -> Outputs {
    laid_out(call, full(call, result_type(call, default)?, number)?)
}

fn full(call: &Call, ty: Type, number: Scalar) -> Result<Tensor> {
    // An optimizer's new state is data, as it will be from then on, so that the first step's program
    // can serve the others.
    if call.is_updating {
        return Ok(Tensor::full(ty.dtype, ty.shape, number));
    }
    record(call.name(), &[], |b, _| b.full(ty, number))
}

fn strided(call: &Call) -> Outputs {
    let ty = result_type(call, call.default_dtype)?;
    let geometry = Geometry { shape: ty.shape.clone(), strides: call.sizes("stride")?, offset: 0 };
    call.require("stride", geometry.strides.len() == geometry.rank())?;
    let output = if geometry.is_dense() {
        Output::in_order(full(call, ty, 0.into())?, &geometry.order())
    } else {
        full(call, ty.with_shape([geometry.span()]), 0.into())?.into()
    };
    one(Output { geometry, ..output })
}

fn range(call: &Call) -> Outputs {
    let number =
        |name, default: i64| if call.has(name) { call.number(name) } else { Ok(default.into()) };
    let [start, end, step] = [number("start", 0)?, call.number("end")?, number("step", 1)?];
    let is_integral = [start, end, step].iter().all(|x| matches!(x, Scalar::Int(_)));
    let dtype = call.dtype_or(if is_integral { DType::I64 } else { call.default_dtype })?;
    let count = ((end.float() - start.float()) / step.float()).ceil();
    call.require("step", count.is_finite() && count >= 0.0 && (is_integral || dtype.is_float()))?;

    let wide = if dtype.is_float() { dtype.accumulator() } else { dtype };
    let value = record("arange", &[], |b, _| {
        let index = b.op(Op::Iota { ty: Type::new(wide, [count as usize]), dim: 0 }, &[]);
        let scaled = b.with_scalar(BinaryOp::Mul, index, step);
        let shifted = b.with_scalar(BinaryOp::Add, scaled, start);
        b.convert(shifted, dtype)
    })?;
    one(Output { is_range: start.float() == 0.0 && step.float() == 1.0, ..value.into() })
}

fn drawn(call: &Call, draw: impl FnOnce(Vec<usize>) -> Tensor) -> Outputs {
    let Type { dtype, shape } = result_type(call, call.default_dtype)?;
    call.require("dtype", dtype.is_float())?;
    laid_out(call, cast(draw(shape), dtype))
}

/// Gives the result, and which elements were kept.
fn dropout(call: &Call) -> Outputs {
    let input = call.operand("input")?;
    let rate = match call.get("train") {
        Argument::Bool(false) => 0.0,
        _ => call.number("p")?.float(),
    };
    let kept = call.key().uniform(input.shape()).ge(rate);
    let scale = if rate < 1.0 { 1.0 / (1.0 - rate) } else { 0.0 };
    let result = record("dropout", &[&input.read()?, &kept], |b, x| {
        let wide = b.convert(x[0], input.dtype.accumulator());
        let scale = b.scalar(input.dtype.accumulator(), scale);
        let scale = stretch(b, scale, input.shape());
        let scaled = b.mul(wide, scale);
        let scaled = b.convert(scaled, input.dtype);
        b.mask(x[1], scaled, 0)
    })?;
    let order = input.geometry.order();
    Ok(vec![Output::in_order(result, &order), Output::in_order(kept, &order)])
}
