//! The batch-norm ops, expanded.

use meshloom_ir::{BinaryOp, Builder, DType, UnaryOp, Value};

use super::Parsed;
use super::data::element;
use super::ops::Call;

pub(super) fn inference(call: &mut Call<'_, '_>) -> Parsed<Value> {
    let [x, scale, offset, mean, variance] = call.operands()?;
    Ok(Features::of(call, x)?.normalize(call.b, x, [scale, offset, mean, variance]))
}

pub(super) fn training(call: &mut Call<'_, '_>) -> Parsed<Vec<Value>> {
    let [x, scale, offset] = call.operands()?;
    let features = Features::of(call, x)?;
    let b = &mut *call.b;
    let mean = features.mean(b, x);
    let centred = features.apply(b, BinaryOp::Sub, x, mean);
    let square = b.mul(centred, centred);
    let variance = features.mean(b, square);
    Ok(vec![features.normalize(b, x, [scale, offset, mean, variance]), mean, variance])
}

pub(super) fn gradient(call: &mut Call<'_, '_>) -> Parsed<Vec<Value>> {
    let [x, scale, mean, variance, dy] = call.operands()?;
    let features = Features::of(call, x)?;
    let b = &mut *call.b;
    let (normal, rstd) = features.standardize(b, x, mean, variance);
    let aligned = b.mul(dy, normal);
    let drift = features.mean(b, dy);
    let stretch = features.mean(b, aligned);
    let centred = features.apply(b, BinaryOp::Sub, dy, drift);
    let along = features.apply(b, BinaryOp::Mul, normal, stretch);
    let across = b.sub(centred, along);
    let gain = b.mul(scale, rstd);
    Ok(vec![
        features.apply(b, BinaryOp::Mul, across, gain),
        b.sum(aligned, &features.others),
        b.sum(dy, &features.others),
    ])
}

struct Features {
    dim: usize,
    others: Vec<usize>,
    /// The elements that each feature has.
    count: usize,
    epsilon: f64,
}

impl Features {
    fn of(call: &Call<'_, '_>, x: Value) -> Parsed<Self> {
        let shape = call.b.shape(x);
        let dim = call.op.dim(&["feature_index"], shape.len())?;
        let others: Vec<_> = (0..shape.len()).filter(|&other| other != dim).collect();
        let epsilon = call
            .op
            .attribute(&["epsilon"])
            .and_then(|value| element(value.first()?.word()?, DType::F32));
        let epsilon = epsilon.ok_or_else(|| call.op.fault("`epsilon` is missing"))?.get(0).float();
        Ok(Self { dim, count: others.iter().map(|&other| shape[other]).product(), others, epsilon })
    }

    fn normalize(
        &self,
        b: &mut Builder,
        x: Value,
        [scale, offset, mean, variance]: [Value; 4],
    ) -> Value {
        let (normal, _) = self.standardize(b, x, mean, variance);
        let scaled = self.apply(b, BinaryOp::Mul, normal, scale);
        self.apply(b, BinaryOp::Add, scaled, offset)
    }

    /// `x` with zero mean and unit variance, and the factor that it took.
    fn standardize(
        &self,
        b: &mut Builder,
        x: Value,
        mean: Value,
        variance: Value,
    ) -> (Value, Value) {
        let variance = b.with_scalar(BinaryOp::Add, variance, self.epsilon);
        let centred = self.apply(b, BinaryOp::Sub, x, mean);
        let rstd = b.unary(UnaryOp::Rsqrt, variance);
        (self.apply(b, BinaryOp::Mul, centred, rstd), rstd)
    }

    fn mean(&self, b: &mut Builder, x: Value) -> Value {
        let dtype = b.ty(x).dtype;
        let wide = b.convert(x, dtype.accumulator());
        let total = b.sum(wide, &self.others);
        let mean = b.with_scalar(BinaryOp::Div, total, self.count);
        b.convert(mean, dtype)
    }

    fn apply(&self, b: &mut Builder, op: BinaryOp, x: Value, per_feature: Value) -> Value {
        let spread = b.broadcast_like(per_feature, x, &[self.dim]);
        b.binary(op, x, spread)
    }
}
