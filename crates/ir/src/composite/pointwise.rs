//! Elementwise composites.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::BinaryOp::{Add, Mul, ShiftLeft, ShiftRightLogical, Xor};
use crate::{Activation, Builder, UnaryOp, Value};

const SQRT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f64 = 0.044715;

pub(super) fn activation(b: &mut Builder, kind: Activation, x: Value) -> Value {
    let gate = gate(b, kind, x);
    b.mul(x, gate)
}

pub(super) fn activation_backward(b: &mut Builder, kind: Activation, operands: &[Value]) -> Value {
    let (x, dy) = (operands[0], operands[1]);
    let gate = gate(b, kind, x);
    let square = b.mul(x, x);
    let slope = match kind {
        Activation::Silu => logistic_slope(b, gate),
        Activation::Gelu => {
            let exponent = b.with_scalar(Mul, square, -0.5);
            let bell = b.unary(UnaryOp::Exp, exponent);
            b.with_scalar(Mul, bell, SQRT_2_OVER_PI / 2.0)
        }
        Activation::GeluTanh => {
            let inner = affine(b, square, 6.0 * GELU_CUBIC * SQRT_2_OVER_PI, 2.0 * SQRT_2_OVER_PI);
            let outer = logistic_slope(b, gate);
            b.mul(outer, inner)
        }
    };
    let through_gate = b.mul(x, slope);
    let derivative = b.add(gate, through_gate);
    b.mul(dy, derivative)
}

fn gate(b: &mut Builder, kind: Activation, x: Value) -> Value {
    match kind {
        Activation::Silu => b.unary(UnaryOp::Logistic, x),
        Activation::Gelu => {
            let scaled = b.with_scalar(Mul, x, FRAC_1_SQRT_2);
            let erf = b.unary(UnaryOp::Erf, scaled);
            affine(b, erf, 0.5, 0.5)
        }
        // (1 + tanh(u)) / 2 is logistic(2u).
        Activation::GeluTanh => {
            let square = b.mul(x, x);
            let factor = affine(b, square, 2.0 * GELU_CUBIC * SQRT_2_OVER_PI, 2.0 * SQRT_2_OVER_PI);
            let inner = b.mul(x, factor);
            b.unary(UnaryOp::Logistic, inner)
        }
    }
}

fn logistic_slope(b: &mut Builder, logistic: Value) -> Value {
    let rest = affine(b, logistic, -1.0, 1.0);
    b.mul(logistic, rest)
}

fn affine(b: &mut Builder, x: Value, scale: f64, shift: f64) -> Value {
    let scaled = b.with_scalar(Mul, x, scale);
    b.with_scalar(Add, scaled, shift)
}

/// From Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
pub(super) fn threefry(b: &mut Builder, operands: &[Value]) -> Value {
    const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    const PARITY: u32 = 0x1BD1_1BDA;
    let mixed = b.binary(Xor, operands[0], operands[1]);
    let keys = [operands[0], operands[1], b.with_scalar(Xor, mixed, PARITY)];
    let (mut x, mut y) = (b.add(operands[2], keys[0]), b.add(operands[3], keys[1]));
    for block in 1..=5 {
        for bits in ROTATIONS[(block - 1) % 2] {
            x = b.add(x, y);
            let high = b.with_scalar(ShiftLeft, y, bits);
            let low = b.with_scalar(ShiftRightLogical, y, 32 - bits);
            let rotated = b.or(high, low);
            y = b.binary(Xor, rotated, x);
        }
        x = b.add(x, keys[block % 3]);
        y = b.add(y, keys[(block + 1) % 3]);
        y = b.with_scalar(Add, y, block);
    }
    b.binary(Xor, x, y)
}
