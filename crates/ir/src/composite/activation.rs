//! Smooth gates, and their derivatives.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use serde::{Deserialize, Serialize};

use super::{Composite, expect_float, expect_type, in_accumulators, named};
use crate::BinaryOp::{Add, Mul};
use crate::{Builder, Call, Cotangents, CustomOp, Einsum, Graph, Result, Type, UnaryOp, Value};

const SQRT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
/// The coefficient of `x³` in the usual approximation of GELU by `tanh`.
const GELU_CUBIC: f64 = 0.044715;

/// A smooth gate of the form `x * gate(x)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Activation {
    /// The gate is the normal distribution function.
    Gelu,
    /// The gate is its approximation by `tanh`.
    GeluTanh,
    /// The gate is the logistic function.
    Silu,
}

#[derive(Debug)]
pub(super) struct Forward(pub Activation);

impl CustomOp for Forward {
    fn name(&self) -> &str {
        "activation"
    }

    fn operand_names(&self) -> Vec<&str> {
        vec!["x"]
    }

    fn result_types(&self, operands: &[Type]) -> Result<Vec<Type>> {
        let [x] = named(operands);
        expect_float(x)?;
        Ok(vec![x.clone()])
    }

    fn decompose(&self, operands: &[Type]) -> Result<Graph> {
        in_accumulators(self, operands, |b, operands| {
            let &[x] = named(operands);
            let gate = gate(b, self.0, x);
            vec![b.mul(x, gate)]
        })
    }

    fn factor_rule(&self, _: &[Type]) -> Option<Einsum> {
        Some(Einsum::new("... -> ...").parallel("..."))
    }

    fn gradient(&self, b: &mut Builder, call: &Call<'_>) -> Result<Option<Cotangents>> {
        let &[x] = named(call.operands);
        let dy = call.cotangent(b, 0);
        Ok(Some(vec![Some(Composite::ActivationBackward(self.0).add(b, &[x, dy])[0])]))
    }

    fn flops(&self, _: &[Type]) -> f64 {
        0.0
    }
}

#[derive(Debug)]
pub(super) struct Backward(pub Activation);

impl CustomOp for Backward {
    fn name(&self) -> &str {
        "activation_backward"
    }

    fn operand_names(&self) -> Vec<&str> {
        vec!["x", "dy"]
    }

    fn result_types(&self, operands: &[Type]) -> Result<Vec<Type>> {
        let [x, dy] = named(operands);
        expect_float(x)?;
        expect_type("dy", dy, x)?;
        Ok(vec![x.clone()])
    }

    fn decompose(&self, operands: &[Type]) -> Result<Graph> {
        in_accumulators(self, operands, |b, operands| {
            let &[x, dy] = named(operands);
            vec![pull_back(b, self.0, x, dy)]
        })
    }

    fn factor_rule(&self, _: &[Type]) -> Option<Einsum> {
        Some(Einsum::new("... ... -> ...").parallel("..."))
    }

    fn flops(&self, _: &[Type]) -> f64 {
        0.0
    }
}

/// `dy * (gate(x) + x * gate'(x))`.
fn pull_back(b: &mut Builder, kind: Activation, x: Value, dy: Value) -> Value {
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
