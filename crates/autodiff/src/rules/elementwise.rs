use std::f64::consts::FRAC_2_SQRT_PI;

use meshloom_ir::BinaryOp::{self, Add, Mul, Sub};
use meshloom_ir::{Builder, Direction, UnaryOp, Value};

use super::Visit;
use crate::tape::Cotangents;

pub(super) fn unary(b: &mut Builder, op: UnaryOp, visit: &Visit) -> Option<Value> {
    use UnaryOp::*;
    let x = visit.x[0];
    let y = visit.y[0];
    let dy = visit.dy(b);
    // Each slope is `factor * base`, or `factor / base` for those that say so.
    let (factor, base, divides) = match op {
        Sign | Floor | Ceil | Round | RoundEven | Not | Popcount | LeadingZeros => return None,
        Neg => return Some(b.unary(Neg, dy)),
        Abs => (1.0, b.unary(Sign, x), false),
        Sqrt => (0.5, y, true),
        Rsqrt => (-0.5, b.div(y, x), false),
        Cbrt => (1.0 / 3.0, b.mul(y, y), true),
        Exp => (1.0, y, false),
        Expm1 => (1.0, b.with_scalar(Add, y, 1), false),
        Log => (1.0, x, true),
        Log1p => (1.0, b.with_scalar(Add, x, 1), true),
        Logistic => {
            let less_one = b.with_scalar(Sub, y, 1);
            (-1.0, b.mul(y, less_one), false)
        }
        Sin => (1.0, b.unary(Cos, x), false),
        Cos => (-1.0, b.unary(Sin, x), false),
        Tan => (1.0, quadratic(b, y, 1.0, 1.0), false),
        Sinh => (1.0, b.unary(Cosh, x), false),
        Cosh => (1.0, b.unary(Sinh, x), false),
        Tanh => (1.0, quadratic(b, y, -1.0, 1.0), false),
        Atan => (1.0, quadratic(b, x, 1.0, 1.0), true),
        Atanh => (1.0, quadratic(b, x, -1.0, 1.0), true),
        Asin => (1.0, b.unary(Cos, y), true),
        Acos => (-1.0, b.unary(Sin, y), true),
        Asinh => (1.0, b.unary(Cosh, y), true),
        Acosh => (1.0, b.unary(Sinh, y), true),
        Erf => (FRAC_2_SQRT_PI, bell(b, x), false),
        Erfc => (-FRAC_2_SQRT_PI, bell(b, x), false),
        ErfInv => (1.0 / FRAC_2_SQRT_PI, bell(b, y), true),
    };
    let dx = if divides { b.div(dy, base) } else { b.mul(dy, base) };
    Some(b.with_scalar(Mul, dx, factor))
}

/// `scale * x² + shift`.
fn quadratic(b: &mut Builder, x: Value, scale: f64, shift: f64) -> Value {
    let square = b.mul(x, x);
    let scaled = b.with_scalar(Mul, square, scale);
    b.with_scalar(Add, scaled, shift)
}

/// `exp(-x²)`.
fn bell(b: &mut Builder, x: Value) -> Value {
    let exponent = quadratic(b, x, -1.0, 0.0);
    b.unary(UnaryOp::Exp, exponent)
}

pub(super) fn binary(b: &mut Builder, op: BinaryOp, visit: &Visit) -> Cotangents {
    use BinaryOp::*;
    let x = &visit.x;
    let y = visit.y[0];
    let dy = visit.dy(b);
    visit.each(|i| {
        // The derivative by operand `i` is `slope`, or its negative.
        let this = x[i];
        let other = x[1 - i];
        let is_negated = i == 1 && matches!(op, Sub | Div | Rem | Atan2);
        let slope = match (op, i) {
            (Add | Sub, _) | (Rem, 0) => {
                return if is_negated { b.unary(UnaryOp::Neg, dy) } else { dy };
            }
            (Div, 0) => return b.div(dy, other),
            (Mul, _) => other,
            (Div, _) => b.div(y, this),
            (Rem, _) => {
                let multiple = b.sub(other, y);
                b.div(multiple, this)
            }
            (Atan2, _) => {
                let squares = [this, other].map(|side| b.mul(side, side));
                let radius = b.add(squares[0], squares[1]);
                b.div(other, radius)
            }
            (Pow, 0) => {
                let lower = b.with_scalar(Sub, other, 1);
                let power = b.binary(Pow, this, lower);
                unless_zero(b, other, other, power)
            }
            (Pow, _) => {
                let log = b.unary(UnaryOp::Log, other);
                unless_zero(b, other, y, log)
            }
            // A tie shares the gradient equally.
            (Max | Min, _) => {
                let wins = b.compare(Direction::Eq, this, y);
                let ties = b.compare(Direction::Eq, this, other);
                let half = b.with_scalar(Mul, dy, 0.5);
                let share = b.select(ties, half, dy);
                return b.mask(wins, share, 0);
            }
            (And | Or | Xor | ShiftLeft | ShiftRightLogical | ShiftRightArithmetic, _) => {
                unreachable!("{op:?} takes no floats")
            }
        };
        let dx = b.mul(dy, slope);
        if is_negated { b.unary(UnaryOp::Neg, dx) } else { dx }
    })
}

/// `left * right`, but 0 where `guard` is, whatever infinities they hold there.
fn unless_zero(b: &mut Builder, guard: Value, left: Value, right: Value) -> Value {
    let product = b.mul(left, right);
    let counts = b.compare_scalar(Direction::Ne, guard, 0);
    b.mask(counts, product, 0)
}

pub(super) fn select(b: &mut Builder, visit: &Visit) -> Cotangents {
    let dy = visit.dy(b);
    let zero = b.full_like(dy, 0);
    visit.each(
        |i| if i == 1 { b.select(visit.x[0], dy, zero) } else { b.select(visit.x[0], zero, dy) },
    )
}
