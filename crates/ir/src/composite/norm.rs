//! Layer norm and RMS norm.

use super::rows::{RowTypes, by_row, last_dim};
use super::{Composite, expect_type, in_accumulators, named};
use crate::BinaryOp::{self, Add, Div, Mul, Sub};
use crate::{
    Builder, Call, Cotangents, CustomOp, Einsum, Graph, Real, Result, Type, UnaryOp, Value,
};

#[derive(Debug)]
pub(super) struct Norm {
    pub epsilon: Real,
    /// Whether it subtracts the mean and adds a shift, as a layer norm does.
    pub centred: bool,
}

impl CustomOp for Norm {
    fn name(&self) -> &str {
        "norm"
    }

    fn operand_names(&self) -> Vec<&str> {
        if self.centred { vec!["x", "scale", "shift"] } else { vec!["x", "scale"] }
    }

    fn result_types(&self, operands: &[Type]) -> Result<Vec<Type>> {
        let [x] = named(operands);
        let RowTypes { row, statistic } = RowTypes::of(x)?;
        for (name, weight) in self.operand_names().into_iter().zip(operands).skip(1) {
            expect_type(name, weight, &row)?;
        }
        Ok(vec![x.clone(), statistic.clone(), statistic])
    }

    fn decompose(&self, operands: &[Type]) -> Result<Graph> {
        in_accumulators(self, operands, |b, operands| {
            let &[x, scale] = named(operands);
            let mean = row_mean(b, x);
            let mean = if self.centred { mean } else { b.full_like(mean, 0) };
            let deviation = by_row(b, Sub, x, mean);
            let square = b.mul(deviation, deviation);
            let variance = row_mean(b, square);
            let variance = b.with_scalar(Add, variance, self.epsilon.0);
            let rstd = b.unary(UnaryOp::Rsqrt, variance);
            let normal = by_row(b, Mul, deviation, rstd);
            let mut y = by_column(b, Mul, normal, scale);
            if let &[_, _, shift] = operands {
                y = by_column(b, Add, y, shift);
            }
            vec![y, mean, rstd]
        })
    }

    fn factor_rule(&self, _: &[Type]) -> Option<Einsum> {
        let shift = if self.centred { "shift:w" } else { "" };
        let equation = format!("x:...w scale:w {shift} -> y:...w mean:... rstd:...");
        Some(Einsum::new(equation).parallel("..."))
    }

    fn gradient(&self, b: &mut Builder, call: &Call<'_>) -> Result<Option<Cotangents>> {
        // The fused backward pass takes no cotangents of the statistics.
        let &[Some(dy), None, None] = call.cotangents else { return Ok(None) };
        let &[x, scale] = named(call.operands);
        let &[_, mean, rstd] = named(call.results);
        let backward = Composite::NormBackward { centred: self.centred };
        let found = backward.add(b, &[x, scale, mean, rstd, dy]);
        Ok(Some(found.into_iter().take(call.operands.len()).map(Some).collect()))
    }

    fn flops(&self, _: &[Type]) -> f64 {
        0.0
    }
}

#[derive(Debug)]
pub(super) struct NormBackward {
    pub centred: bool,
}

impl CustomOp for NormBackward {
    fn name(&self) -> &str {
        "norm_backward"
    }

    fn operand_names(&self) -> Vec<&str> {
        vec!["x", "scale", "mean", "rstd", "dy"]
    }

    fn result_types(&self, operands: &[Type]) -> Result<Vec<Type>> {
        let [x, scale, mean, rstd, dy] = named(operands);
        let RowTypes { row, statistic } = RowTypes::of(x)?;
        expect_type("scale", scale, &row)?;
        expect_type("mean", mean, &statistic)?;
        expect_type("rstd", rstd, &statistic)?;
        expect_type("dy", dy, x)?;
        let total = row.with_dtype(statistic.dtype);
        Ok(vec![x.clone(), total.clone(), total])
    }

    fn decompose(&self, operands: &[Type]) -> Result<Graph> {
        in_accumulators(self, operands, |b, operands| {
            let &[x, scale, mean, rstd, dy] = named(operands);
            let deviation = by_row(b, Sub, x, mean);
            let normal = by_row(b, Mul, deviation, rstd);
            let d_normal = by_column(b, Mul, dy, scale);
            // Normalising undoes any change along the row itself, and centring any common shift.
            let aligned = b.mul(d_normal, normal);
            let aligned = row_mean(b, aligned);
            let along = by_row(b, Mul, normal, aligned);
            let mut across = b.sub(d_normal, along);
            if self.centred {
                let drift = row_mean(b, d_normal);
                across = by_row(b, Sub, across, drift);
            }
            let rows: Vec<_> = (0..last_dim(b, x)).collect();
            let d_scale = b.mul(dy, normal);
            vec![by_row(b, Mul, across, rstd), b.sum(d_scale, &rows), b.sum(dy, &rows)]
        })
    }

    fn factor_rule(&self, _: &[Type]) -> Option<Einsum> {
        let equation = "x:...w scale:w mean:... rstd:... dy:...w -> dx:...w dscale:w dshift:w";
        Some(Einsum::new(equation).sum("..."))
    }

    fn flops(&self, _: &[Type]) -> f64 {
        0.0
    }
}

/// Combines each column of `x` with its own element of `per_column`.
fn by_column(b: &mut Builder, op: BinaryOp, x: Value, per_column: Value) -> Value {
    let dim = last_dim(b, x);
    let spread = b.broadcast_like(per_column, x, &[dim]);
    b.binary(op, x, spread)
}

fn row_mean(b: &mut Builder, x: Value) -> Value {
    let dim = last_dim(b, x);
    let total = b.sum(x, &[dim]);
    b.with_scalar(Div, total, b.shape(x)[dim])
}
