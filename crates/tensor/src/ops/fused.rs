//! Ops that a backend may run as one kernel, forwards and backwards.

use meshloom_ir::{Activation, Composite, DType, Direction, Op, Real};

use super::indexing::as_index;
use crate::{Attention, Tensor};

/// The building blocks of transformers.
impl Tensor {
    /// The Gaussian error linear unit.
    #[must_use]
    #[track_caller]
    pub fn gelu(&self) -> Self {
        Self::composite("gelu", Composite::Activation(Activation::Gelu), &[self])
    }

    /// The approximation of [`gelu`](Self::gelu) by `tanh`.
    #[must_use]
    #[track_caller]
    pub fn gelu_tanh(&self) -> Self {
        Self::composite("gelu_tanh", Composite::Activation(Activation::GeluTanh), &[self])
    }

    /// `x * sigmoid(x)`.
    #[must_use]
    #[track_caller]
    pub fn silu(&self) -> Self {
        Self::composite("silu", Composite::Activation(Activation::Silu), &[self])
    }

    /// Gives the last dimension mean 0 and variance 1, and then scales and shifts it.
    #[must_use]
    #[track_caller]
    pub fn layer_norm(&self, scale: &Self, shift: &Self, epsilon: f64) -> Self {
        Self::composite(
            "layer_norm",
            Composite::Norm { epsilon: Real(epsilon), centred: true },
            &[self, scale, shift],
        )
    }

    /// Gives the last dimension a mean square of 1, and then scales it.
    #[must_use]
    #[track_caller]
    pub fn rms_norm(&self, scale: &Self, epsilon: f64) -> Self {
        Self::composite(
            "rms_norm",
            Composite::Norm { epsilon: Real(epsilon), centred: false },
            &[self, scale],
        )
    }

    /// The loss of each row of these logits against its class in `targets`, in at least `f32`.
    /// A negative target is ignored and gives 0; one past the classes gives NaN, and is an error
    /// under `MESHLOOM_DEBUG=check`.
    #[must_use]
    #[track_caller]
    pub fn cross_entropy(&self, targets: &Self) -> Self {
        Self::apply("cross_entropy", &[self, targets], |b, x| {
            let classes = *self.shape().last().ok_or("the logits are a scalar")?;
            if targets.shape() != &self.shape()[..self.rank() - 1] {
                return Err("the targets must have the logits' shape without the classes".into());
            }
            let targets = as_index(b, x[1])?;
            let operands = [x[0], targets, b.scalar(DType::I32, classes)];
            // The op gives each row's log-sum-exp, and the logit of its target.
            let parts = b.node(Op::Composite(Composite::CrossEntropy), &operands, Vec::new());
            let loss = b.sub(parts[0], parts[1]);
            let exists = b.compare_scalar(Direction::Lt, targets, classes);
            let counts = b.compare_scalar(Direction::Ge, targets, 0);
            let loss = b.mask(exists, loss, f64::NAN);
            Ok(b.mask(counts, loss, 0))
        })
    }

    /// Attention of these queries, `[batch, queries, heads, size]`, to `keys` and `values`,
    /// `[batch, keys, groups, size]`. Each group serves `heads / groups` neighbouring heads.
    ///
    /// Query `i` sees the first `visible[i]` keys, and scores are multiplied by `scale`. This is a
    /// short form of [`Attention`], which has every other mask.
    #[must_use]
    #[track_caller]
    pub fn attention(&self, keys: &Self, values: &Self, visible: &Self, scale: f64) -> Self {
        Attention::new().ends(visible).scale(scale).apply(self, keys, values)
    }

    #[track_caller]
    fn composite(name: &str, op: Composite, operands: &[&Self]) -> Self {
        Self::apply(name, operands, |b, x| Ok(b.op(Op::Composite(op), x)))
    }
}
