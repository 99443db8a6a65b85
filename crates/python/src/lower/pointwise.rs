//! Elementwise ops.

use std::f64::consts::{LN_2, LOG2_E, LOG10_E};

use meshloom::DType;
use meshloom::ir::BinaryOp::{self, Add, And, Div, Max, Min, Mul, Or, Pow, Rem, Sub, Xor};
use meshloom::ir::Direction::{self, Eq, Ge, Gt, Le, Lt, Ne};
use meshloom::ir::{Activation, Builder, Composite, Op, UnaryOp, Value};

use super::elementwise::{Term, arithmetic, common_dtype, float_dtype, map};
use super::{Argument, Call, Lowering, Outputs};

const SELF: &[&str] = &["self"];
const PAIR: &[&str] = &["self", "other"];

pub(super) fn find(name: &str) -> Option<Lowering> {
    if float_function(name).is_some() {
        return Some(|call| {
            let op = float_function(call.name()).ok_or("it is no function of floats")?;
            of_float(call, |b, x| b.unary(op, x))
        });
    }
    Some(match name {
        "reciprocal" => |call| of_float(call, reciprocal),
        "exp2" => |call| {
            of_float(call, |b, x| {
                let exponent = b.with_scalar(Mul, x, LN_2);
                b.unary(UnaryOp::Exp, exponent)
            })
        },
        "log2" => |call| logarithm(call, LOG2_E),
        "log10" => |call| logarithm(call, LOG10_E),
        "neg" => |call| of_same_type(call, |b, x| b.unary(UnaryOp::Neg, x)),
        "abs" => |call| of_same_type(call, |b, x| b.unary(UnaryOp::Abs, x)),
        "sign" | "sgn" => |call| of_same_type(call, sign),
        "floor" => |call| rounded(call, |b, x| b.unary(UnaryOp::Floor, x)),
        "ceil" => |call| rounded(call, |b, x| b.unary(UnaryOp::Ceil, x)),
        "round" => |call| rounded(call, |b, x| b.unary(UnaryOp::RoundEven, x)),
        "trunc" => |call| rounded(call, truncate),

        "add" => |call| scaled_sum(call, Add, PAIR),
        "sub" => |call| scaled_sum(call, Sub, PAIR),
        "rsub" => |call| scaled_sum(call, Sub, &["other", "self"]),
        "mul" => |call| binary(call, Mul),
        "div" => |call| divide(call, call.text("rounding_mode")),
        "floor_divide" => |call| divide(call, Some("floor")),
        "fmod" => |call| binary(call, Rem),
        "remainder" => |call| {
            arithmetic(call, PAIR, common_dtype(call, PAIR)?, |b, x| remainder(b, x[0], x[1]))
        },
        "pow" => power,
        "maximum" => |call| binary(call, Max),
        "minimum" => |call| binary(call, Min),
        "atan2" => |call| {
            arithmetic(call, PAIR, float_dtype(call, PAIR)?, |b, x| {
                b.binary(BinaryOp::Atan2, x[0], x[1])
            })
        },
        "lerp" => interpolate,
        "addcmul" => |call| add_combined(call, Mul),
        "addcdiv" => |call| add_combined(call, Div),
        "clamp" | "clamp_min" | "clamp_max" => clamp,

        "eq" => |call| compare(call, Eq),
        "ne" => |call| compare(call, Ne),
        "lt" => |call| compare(call, Lt),
        "le" => |call| compare(call, Le),
        "gt" => |call| compare(call, Gt),
        "ge" => |call| compare(call, Ge),
        "isnan" => |call| {
            map(call, &[Term("self", common_dtype(call, SELF)?)], |b, x| b.compare(Ne, x[0], x[0]))
        },
        "logical_not" => |call| map(call, &[Term("self", DType::Bool)], |b, x| not(b, x[0])),
        "logical_and" => |call| logical(call, And),
        "logical_or" => |call| logical(call, Or),
        "logical_xor" => |call| logical(call, Xor),
        "bitwise_not" => |call| of_same_type(call, not),
        "bitwise_and" => |call| binary(call, And),
        "bitwise_or" => |call| binary(call, Or),
        "bitwise_xor" => |call| binary(call, Xor),
        "bitwise_left_shift" => |call| binary(call, BinaryOp::ShiftLeft),
        "bitwise_right_shift" => |call| match common_dtype(call, PAIR)?.is_signed() {
            true => binary(call, BinaryOp::ShiftRightArithmetic),
            false => binary(call, BinaryOp::ShiftRightLogical),
        },
        "where" => |call| {
            let dtype = common_dtype(call, PAIR)?;
            let terms = [Term("condition", DType::Bool), Term("self", dtype), Term("other", dtype)];
            map(call, &terms, |b, x| b.select(x[0], x[1], x[2]))
        },
        "masked_fill" => |call| {
            let dtype = call.operand("self")?.dtype;
            let terms = [Term("self", dtype), Term("mask", DType::Bool), Term("value", dtype)];
            map(call, &terms, |b, x| b.select(x[1], x[2], x[0]))
        },

        "relu" => |call| {
            of_same_type(call, |b, x| {
                // Unlike a maximum, this has the slope 0 at 0. It lets a NaN through.
                let is_off = b.compare_scalar(Le, x, 0);
                let zero = b.full_like(x, 0);
                b.select(is_off, zero, x)
            })
        },
        "gelu" => |call| match call.text("approximate") {
            Some("tanh") => activation(call, Activation::GeluTanh),
            _ => activation(call, Activation::Gelu),
        },
        "silu" => |call| activation(call, Activation::Silu),
        "softplus" => softplus,
        "elu" => exponential_linear,
        _ => return None,
    })
}

fn float_function(name: &str) -> Option<UnaryOp> {
    use UnaryOp::*;
    Some(match name {
        "sqrt" => Sqrt,
        "rsqrt" => Rsqrt,
        "exp" => Exp,
        "expm1" => Expm1,
        "log" => Log,
        "log1p" => Log1p,
        "sigmoid" => Logistic,
        "sin" => Sin,
        "cos" => Cos,
        "tan" => Tan,
        "asin" => Asin,
        "acos" => Acos,
        "atan" => Atan,
        "sinh" => Sinh,
        "cosh" => Cosh,
        "tanh" => Tanh,
        "asinh" => Asinh,
        "acosh" => Acosh,
        "atanh" => Atanh,
        "erf" => Erf,
        "erfc" => Erfc,
        "erfinv" => ErfInv,
        _ => return None,
    })
}

fn of_float(call: &Call, function: impl FnOnce(&mut Builder, Value) -> Value) -> Outputs {
    arithmetic(call, SELF, float_dtype(call, SELF)?, |b, x| function(b, x[0]))
}

fn of_same_type(call: &Call, function: impl FnOnce(&mut Builder, Value) -> Value) -> Outputs {
    map(call, &[Term("self", common_dtype(call, SELF)?)], |b, x| function(b, x[0]))
}

/// Integers are round already.
fn rounded(call: &Call, round: impl FnOnce(&mut Builder, Value) -> Value) -> Outputs {
    call.require("decimals", !call.has("decimals"))?;
    of_same_type(call, |b, x| if b.ty(x).dtype.is_float() { round(b, x) } else { x })
}

fn binary(call: &Call, op: BinaryOp) -> Outputs {
    arithmetic(call, PAIR, common_dtype(call, PAIR)?, |b, x| b.binary(op, x[0], x[1]))
}

fn compare(call: &Call, direction: Direction) -> Outputs {
    let dtype = common_dtype(call, PAIR)?;
    let terms = [Term("self", dtype), Term("other", dtype)];
    map(call, &terms, |b, x| b.compare(direction, x[0], x[1]))
}

fn logical(call: &Call, op: BinaryOp) -> Outputs {
    let terms = [Term("self", DType::Bool), Term("other", DType::Bool)];
    map(call, &terms, |b, x| b.binary(op, x[0], x[1]))
}

fn not(b: &mut Builder, x: Value) -> Value {
    b.unary(UnaryOp::Not, x)
}

fn reciprocal(b: &mut Builder, x: Value) -> Value {
    let one = b.full_like(x, 1);
    b.div(one, x)
}

/// PyTorch gives 0 for a NaN.
fn sign(b: &mut Builder, x: Value) -> Value {
    let sign = b.unary(UnaryOp::Sign, x);
    let is_number = b.compare(Eq, x, x);
    b.mask(is_number, sign, 0)
}

fn truncate(b: &mut Builder, x: Value) -> Value {
    let is_negative = b.compare_scalar(Lt, x, 0);
    let up = b.unary(UnaryOp::Ceil, x);
    let down = b.unary(UnaryOp::Floor, x);
    b.select(is_negative, up, down)
}

fn logarithm(call: &Call, of_e: f64) -> Outputs {
    of_float(call, |b, x| {
        let natural = b.unary(UnaryOp::Log, x);
        b.with_scalar(Mul, natural, of_e)
    })
}

/// `first op alpha * second`.
fn scaled_sum(call: &Call, op: BinaryOp, names: &[&str]) -> Outputs {
    let dtype = common_dtype(call, names)?;
    if matches!(call.get("alpha"), Argument::None | Argument::Int(1)) {
        return arithmetic(call, names, dtype, |b, x| b.binary(op, x[0], x[1]));
    }
    arithmetic(call, &[names[0], names[1], "alpha"], dtype, |b, x| {
        let scaled = b.mul(x[1], x[2]);
        b.binary(op, x[0], scaled)
    })
}

fn divide(call: &Call, rounding: Option<&str>) -> Outputs {
    let Some(rounding) = rounding else {
        return arithmetic(call, PAIR, float_dtype(call, PAIR)?, |b, x| b.div(x[0], x[1]));
    };
    let dtype = common_dtype(call, PAIR)?;
    arithmetic(call, PAIR, dtype, |b, x| {
        let quotient = b.div(x[0], x[1]);
        if rounding == "trunc" {
            return if dtype.is_float() { truncate(b, quotient) } else { quotient };
        }
        // Taking the remainder off first keeps a quotient just below an integer from rounding up to it.
        let rest = remainder(b, x[0], x[1]);
        let multiple = b.sub(x[0], rest);
        let whole = b.div(multiple, x[1]);
        if !dtype.is_float() {
            return whole;
        }
        let whole = b.unary(UnaryOp::Round, whole);
        let is_number = b.compare(Eq, whole, whole);
        let plain = b.unary(UnaryOp::Floor, quotient);
        b.select(is_number, whole, plain)
    })
}

/// Python's remainder, which has the divisor's sign.
fn remainder(b: &mut Builder, dividend: Value, divisor: Value) -> Value {
    let rest = b.binary(Rem, dividend, divisor);
    let [rest_sign, divisor_sign] = [rest, divisor].map(|x| b.compare_scalar(Lt, x, 0));
    let signs_differ = b.binary(Xor, rest_sign, divisor_sign);
    let is_left = b.compare_scalar(Ne, rest, 0);
    let wraps = b.and(signs_differ, is_left);
    let wrapped = b.add(rest, divisor);
    b.select(wraps, wrapped, rest)
}

fn power(call: &Call) -> Outputs {
    let names = &["self", "exponent"];
    let dtype = common_dtype(call, names)?;
    // The exponents that models and optimizers use are products and roots.
    let function: fn(&mut Builder, Value) -> Value =
        match call.number("exponent").map(|x| x.float()) {
            Ok(1.0) => |_, x| x,
            Ok(2.0) => |b, x| b.mul(x, x),
            Ok(3.0) => |b, x| {
                let square = b.mul(x, x);
                b.mul(square, x)
            },
            Ok(0.5) => |b, x| b.unary(UnaryOp::Sqrt, x),
            Ok(-0.5) => |b, x| b.unary(UnaryOp::Rsqrt, x),
            Ok(-1.0) if dtype.is_float() => reciprocal,
            _ => return arithmetic(call, names, dtype, |b, x| b.binary(Pow, x[0], x[1])),
        };
    arithmetic(call, SELF, dtype, |b, x| function(b, x[0]))
}

fn interpolate(call: &Call) -> Outputs {
    let names = &["self", "end", "weight"];
    arithmetic(call, names, common_dtype(call, names)?, |b, x| lerp(b, x[0], x[1], x[2]))
}

fn lerp(b: &mut Builder, start: Value, end: Value, weight: Value) -> Value {
    let distance = b.sub(end, start);
    let step = b.mul(weight, distance);
    b.add(start, step)
}

/// `self + value * tensor1 op tensor2`.
fn add_combined(call: &Call, op: BinaryOp) -> Outputs {
    let names = ["self", "tensor1", "tensor2", "value"];
    arithmetic(call, &names, common_dtype(call, &names[..3])?, |b, x| {
        let scaled = b.mul(x[3], x[1]);
        let combined = b.binary(op, scaled, x[2]);
        b.add(x[0], combined)
    })
}

/// An element that equals a bound gets no gradient if that is a number, and half if it is a tensor.
fn clamp(call: &Call) -> Outputs {
    let bounds: Vec<_> = ["min", "max"].into_iter().filter(|name| call.has(name)).collect();
    call.require("min", !bounds.is_empty())?;
    let names = [SELF, &bounds].concat();
    let dtype = common_dtype(call, &names)?;
    arithmetic(call, &names, dtype, |b, x| {
        let mut result = x[0];
        for (&name, &bound) in bounds.iter().zip(&x[1..]) {
            let (direction, extreme) = if name == "min" { (Le, Max) } else { (Ge, Min) };
            result = match call.number(name) {
                Ok(number) if !number.float().is_nan() => {
                    let is_past = b.compare(direction, result, bound);
                    b.select(is_past, bound, result)
                }
                _ => b.binary(extreme, result, bound),
            };
        }
        result
    })
}

fn activation(call: &Call, kind: Activation) -> Outputs {
    of_same_type(call, |b, x| b.op(Op::Composite(Composite::Activation(kind)), &[x]))
}

/// Here and in [`exponential_linear`], the exponential never sees an element for which it is not
/// chosen. Its overflow would otherwise make a NaN of that element's gradient.
fn softplus(call: &Call) -> Outputs {
    let beta = call.float_or("beta", 1.0)?;
    let threshold = call.float_or("threshold", 20.0)?;
    of_float(call, |b, x| {
        let scaled = b.with_scalar(Mul, x, beta);
        let is_curved = b.compare_scalar(Le, scaled, threshold);
        let exponent = b.mask(is_curved, scaled, 0);
        let exponential = b.unary(UnaryOp::Exp, exponent);
        let curve = b.unary(UnaryOp::Log1p, exponential);
        let curve = b.with_scalar(Div, curve, beta);
        b.select(is_curved, curve, x)
    })
}

fn exponential_linear(call: &Call) -> Outputs {
    let alpha = call.float_or("alpha", 1.0)?;
    let scale = call.float_or("scale", 1.0)?;
    let input_scale = call.float_or("input_scale", 1.0)?;
    of_float(call, |b, x| {
        let is_curved = b.compare_scalar(Le, x, 0);
        let exponent = b.mask(is_curved, x, 0);
        let exponent = b.with_scalar(Mul, exponent, input_scale);
        let curve = b.unary(UnaryOp::Expm1, exponent);
        let curve = b.with_scalar(Mul, curve, alpha);
        let unscaled = b.select(is_curved, curve, x);
        b.with_scalar(Mul, unscaled, scale)
    })
}
