//! Softmax cross-entropy, as the two terms that can be merged over a split vocabulary.

use super::rows::{RowTypes, along_rows, by_row, exponentials, last_dim};
use super::{Composite, expect_type, in_accumulators, named};
use crate::{
    BinaryOp, Builder, Call, Cotangents, CustomOp, DType, Direction, Einsum, Graph, Merge, Result,
    Type, UnaryOp, Value,
};

#[derive(Debug)]
pub(super) struct CrossEntropy;

impl CustomOp for CrossEntropy {
    fn name(&self) -> &str {
        "cross_entropy"
    }

    fn operand_names(&self) -> Vec<&str> {
        vec!["logits", "targets", "valid"]
    }

    fn result_types(&self, operands: &[Type]) -> Result<Vec<Type>> {
        let [logits, targets, valid] = named(operands);
        let statistic = RowTypes::of(logits)?.statistic;
        expect_type("targets", targets, &statistic.with_dtype(DType::I32))?;
        expect_type("valid", valid, &Type::scalar(DType::I32))?;
        Ok(vec![statistic; 2])
    }

    fn decompose(&self, operands: &[Type]) -> Result<Graph> {
        in_accumulators(self, operands, |b, operands| {
            let &[logits, targets, valid] = named(operands);
            let columns = columns(b, logits);
            let valid = b.broadcast_like(valid, logits, &[]);
            let counts = b.compare(Direction::Lt, columns, valid);
            let masked = b.mask(counts, logits, f64::NEG_INFINITY);
            let lse = exponentials(b, masked).lse;
            let is_target = one_hot(b, columns, targets);
            let chosen = b.and(is_target, counts);
            let picked = b.mask(chosen, logits, 0);
            vec![lse, b.sum(picked, &[last_dim(b, logits)])]
        })
    }

    fn factor_rule(&self, _: &[Type]) -> Option<Einsum> {
        let rule = Einsum::new("logits:...v targets:... valid: -> lse:... picked:...")
            .parallel("...")
            .merge("v")
            .merged_by("lse", Merge::LogSumExp)
            .merged_by("picked", Merge::Sum)
            .index("targets", 'v')
            .limit("valid", 'v');
        Some(rule)
    }

    fn gradient(&self, b: &mut Builder, call: &Call<'_>) -> Result<Option<Cotangents>> {
        let &[logits, targets, valid] = named(call.operands);
        let &[lse, _] = named(call.results);
        // The fused backward pass counts every column.
        let classes = b.shape(logits)[last_dim(b, logits)];
        if b.splat(valid).is_none_or(|valid| valid.int() < classes as i128) {
            return Ok(None);
        }
        let d_lse = call.cotangent(b, 0);
        let d_picked = call.cotangent(b, 1);
        let found =
            Composite::CrossEntropyBackward.add(b, &[logits, targets, lse, d_lse, d_picked]);
        Ok(Some(vec![Some(found[0]), None, None]))
    }

    fn flops(&self, _: &[Type]) -> f64 {
        0.0
    }
}

#[derive(Debug)]
pub(super) struct CrossEntropyBackward;

impl CustomOp for CrossEntropyBackward {
    fn name(&self) -> &str {
        "cross_entropy_backward"
    }

    fn operand_names(&self) -> Vec<&str> {
        vec!["logits", "targets", "lse", "d_lse", "d_picked"]
    }

    fn result_types(&self, operands: &[Type]) -> Result<Vec<Type>> {
        let [logits, targets, lse, d_lse, d_picked] = named(operands);
        let statistic = RowTypes::of(logits)?.statistic;
        expect_type("targets", targets, &statistic.with_dtype(DType::I32))?;
        expect_type("lse", lse, &statistic)?;
        expect_type("d_lse", d_lse, &statistic)?;
        expect_type("d_picked", d_picked, &statistic)?;
        Ok(vec![logits.clone()])
    }

    fn decompose(&self, operands: &[Type]) -> Result<Graph> {
        in_accumulators(self, operands, |b, operands| {
            let &[logits, targets, lse, d_lse, d_picked] = named(operands);
            let shifted = by_row(b, BinaryOp::Sub, logits, lse);
            let softmax = b.unary(UnaryOp::Exp, shifted);
            let spread = by_row(b, BinaryOp::Mul, softmax, d_lse);
            let at_target = by_row(b, BinaryOp::Add, spread, d_picked);
            let columns = columns(b, logits);
            let is_target = one_hot(b, columns, targets);
            vec![b.select(is_target, at_target, spread)]
        })
    }

    fn factor_rule(&self, _: &[Type]) -> Option<Einsum> {
        let equation = "logits:...v targets:... lse:... d_lse:... d_picked:... -> d_logits:...v";
        Some(Einsum::new(equation).parallel("...v").index("targets", 'v'))
    }

    fn flops(&self, _: &[Type]) -> f64 {
        0.0
    }
}

/// The column of each logit.
fn columns(b: &mut Builder, logits: Value) -> Value {
    let shape = b.shape(logits).to_vec();
    b.iota(&shape, shape.len() - 1)
}

/// Whether each column is its row's target.
fn one_hot(b: &mut Builder, columns: Value, targets: Value) -> Value {
    let targets = along_rows(b, targets, columns);
    b.compare(Direction::Eq, columns, targets)
}
