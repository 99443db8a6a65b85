//! Functions of single elements, before they are rounded to their type.

use std::f64::consts::{FRAC_2_SQRT_PI, PI};

use meshloom_ir::{BinaryOp, DType, Literal, Scalar, UnaryOp};

use crate::Result;

pub(crate) fn unary(op: UnaryOp, dtype: DType, x: Scalar) -> Scalar {
    let Scalar::Int(n) = x else { return Scalar::Float(unary_float(op, x.float())) };
    let bits = unsigned(n, dtype);
    Scalar::Int(match op {
        UnaryOp::Neg => -n,
        UnaryOp::Abs => n.abs(),
        UnaryOp::Sign => n.signum(),
        UnaryOp::Not if dtype == DType::Bool => 1 - n,
        UnaryOp::Not => !n,
        UnaryOp::Popcount => bits.count_ones().into(),
        UnaryOp::LeadingZeros => i128::from(bits.leading_zeros()) - 128 + width(dtype),
        _ => unreachable!("the verifier allows {op:?} only on floats"),
    })
}

fn unary_float(op: UnaryOp, x: f64) -> f64 {
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Abs => x.abs(),
        UnaryOp::Sign if x == 0.0 => x,
        UnaryOp::Sign => x.signum(),
        UnaryOp::Floor => x.floor(),
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Round => x.round(),
        UnaryOp::RoundEven => x.round_ties_even(),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Rsqrt => 1.0 / x.sqrt(),
        UnaryOp::Cbrt => x.cbrt(),
        UnaryOp::Exp => x.exp(),
        UnaryOp::Expm1 => x.exp_m1(),
        UnaryOp::Log => x.ln(),
        UnaryOp::Log1p => x.ln_1p(),
        UnaryOp::Logistic => 1.0 / (1.0 + (-x).exp()),
        UnaryOp::Sin => x.sin(),
        UnaryOp::Cos => x.cos(),
        UnaryOp::Tan => x.tan(),
        UnaryOp::Asin => x.asin(),
        UnaryOp::Acos => x.acos(),
        UnaryOp::Atan => x.atan(),
        UnaryOp::Sinh => x.sinh(),
        UnaryOp::Cosh => x.cosh(),
        UnaryOp::Tanh => x.tanh(),
        UnaryOp::Asinh => libm::asinh(x),
        UnaryOp::Acosh if x < 1.0 => f64::NAN,
        UnaryOp::Acosh => libm::acosh(x),
        UnaryOp::Atanh => libm::atanh(x),
        UnaryOp::Erf => libm::erf(x),
        UnaryOp::Erfc => libm::erfc(x),
        UnaryOp::ErfInv => erf_inv(x),
        UnaryOp::Not | UnaryOp::Popcount | UnaryOp::LeadingZeros => {
            unreachable!("the verifier allows {op:?} only on integers")
        }
    }
}

/// Newton's method, from Winitzki's approximation.
fn erf_inv(x: f64) -> f64 {
    const A: f64 = 0.147;
    if x.abs() == 1.0 {
        return x * f64::INFINITY;
    }
    let log = (-x * x).ln_1p();
    let middle = 2.0 / (PI * A) + log / 2.0;
    let mut y = ((middle * middle - log / A).sqrt() - middle).abs().sqrt();
    for _ in 0..6 {
        let miss = if y < 0.5 { libm::erf(y) - x.abs() } else { 1.0 - x.abs() - libm::erfc(y) };
        y -= miss / (FRAC_2_SQRT_PI * (-y * y).exp());
    }
    y.copysign(x)
}

pub(crate) fn zip(op: BinaryOp, a: &Literal, b: &Literal) -> Result<Literal> {
    Ok(Literal::try_from_fn(a.ty().clone(), |i| binary(op, a.ty().dtype, a.get(i), b.get(i)))?)
}

/// A step of a reduction: floats stay wide until the end, while integers wrap at once.
pub(crate) fn accumulate(op: BinaryOp, dtype: DType, total: Scalar, next: Scalar) -> Scalar {
    let total = binary(op, dtype, total, next);
    if dtype.is_float() { total } else { total.convert(dtype) }
}

fn binary(op: BinaryOp, dtype: DType, a: Scalar, b: Scalar) -> Scalar {
    match dtype.is_float() {
        true => Scalar::Float(binary_float(op, a.float(), b.float())),
        false => Scalar::Int(binary_int(op, dtype, a.int(), b.int())),
    }
}

fn binary_float(op: BinaryOp, a: f64, b: f64) -> f64 {
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Rem => a % b,
        BinaryOp::Pow => a.powf(b),
        BinaryOp::Atan2 => a.atan2(b),
        BinaryOp::Max | BinaryOp::Min if a.is_nan() || b.is_nan() => f64::NAN,
        BinaryOp::Max => std::cmp::max_by(a, b, f64::total_cmp),
        BinaryOp::Min => std::cmp::min_by(a, b, f64::total_cmp),
        _ => unreachable!("the verifier allows {op:?} only on integers"),
    }
}

fn binary_int(op: BinaryOp, dtype: DType, a: i128, b: i128) -> i128 {
    let shift = unsigned(b, dtype).min(width(dtype));
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a.wrapping_mul(b),
        BinaryOp::Div => a.checked_div(b).unwrap_or(-1),
        BinaryOp::Rem => a.checked_rem(b).unwrap_or(a),
        BinaryOp::Pow if b < 0 && a.abs() != 1 => 0,
        BinaryOp::Pow => (0..64).rev().fold(1, |power: i128, bit| {
            power.wrapping_mul(power).wrapping_mul(if b >> bit & 1 == 1 { a } else { 1 })
        }),
        BinaryOp::Max => a.max(b),
        BinaryOp::Min => a.min(b),
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        BinaryOp::ShiftLeft => a << shift,
        BinaryOp::ShiftRightLogical => unsigned(a, dtype) >> shift,
        BinaryOp::ShiftRightArithmetic => {
            a << (128 - width(dtype)) >> (128 - width(dtype)) >> shift
        }
        BinaryOp::Atan2 => unreachable!("the verifier allows atan2 only on floats"),
    }
}

fn width(dtype: DType) -> i128 {
    8 * dtype.bytes() as i128
}

fn unsigned(n: i128, dtype: DType) -> i128 {
    n & ((1 << width(dtype)) - 1)
}
