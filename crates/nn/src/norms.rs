//! Normalisation layers. All work on the last dimension.

use meshloom_tensor::{Tensor, Tree};

use crate::layers::enter;

/// [`Tensor::layer_norm`] with a learned scale and shift.
#[derive(Clone, Debug, Tree)]
pub struct LayerNorm {
    /// The scale.
    pub weight: Tensor,
    /// The shift.
    pub bias: Tensor,
    epsilon: f64,
}

impl LayerNorm {
    /// A layer that starts with scale 1 and shift 0.
    pub fn new(width: usize, epsilon: f64) -> Self {
        Self::from_weights(Tensor::ones([width]), Tensor::zeros([width]), epsilon)
    }

    /// A layer with the scale `weight` and the shift `bias`, both `[width]`.
    pub fn from_weights(weight: Tensor, bias: Tensor, epsilon: f64) -> Self {
        Self { weight, bias, epsilon }
    }

    /// Normalises each row.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let _name = enter("LayerNorm::forward", x, self);
        x.layer_norm(&self.weight.cast(x.dtype()), &self.bias.cast(x.dtype()), self.epsilon)
    }
}

/// [`Tensor::rms_norm`] with a learned scale.
#[derive(Clone, Debug, Tree)]
pub struct RmsNorm {
    /// The scale.
    pub weight: Tensor,
    epsilon: f64,
    is_zero_centred: bool,
}

impl RmsNorm {
    /// A layer that starts with scale 1.
    pub fn new(width: usize, epsilon: f64) -> Self {
        Self::from_weights(Tensor::ones([width]), epsilon)
    }

    /// A layer with the scale `weight`, which is `[width]`.
    pub fn from_weights(weight: Tensor, epsilon: f64) -> Self {
        Self { weight, epsilon, is_zero_centred: false }
    }

    /// A layer whose scale is `1 + weight`, as in Gemma. The weight starts at 0.
    pub fn zero_centred(width: usize, epsilon: f64) -> Self {
        Self { weight: Tensor::zeros([width]), epsilon, is_zero_centred: true }
    }

    /// Normalises each row.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let _name = enter("RmsNorm::forward", x, self);
        let mut scale = self.weight.clone();
        if self.is_zero_centred {
            scale = scale.cast(scale.dtype().accumulator()) + 1;
        }
        x.rms_norm(&scale.cast(x.dtype()), self.epsilon)
    }
}

/// Normalises each channel over the whole batch, however that is split, with PyTorch's constants.
#[derive(Clone, Debug, Tree)]
#[non_exhaustive]
pub struct BatchNorm {
    /// The scale.
    pub weight: Tensor,
    /// The shift.
    pub bias: Tensor,
    /// The moving average of the batches' means.
    #[tree(buffer)]
    pub running_mean: Tensor,
    /// The moving average of the batches' unbiased variances.
    #[tree(buffer)]
    pub running_var: Tensor,
}

/// Added to the variance, so that a constant channel is not divided by zero.
const EPSILON: f64 = 1e-5;

/// The share of each batch in the running statistics.
const MOMENTUM: f64 = 0.1;

impl BatchNorm {
    /// A layer that starts as the identity.
    pub fn new(channels: usize) -> Self {
        Self::from_weights(Tensor::ones([channels]), Tensor::zeros([channels]))
    }

    /// A layer with the scale `weight` and the shift `bias`, both `[channels]`. Its running mean
    /// is 0 and its running variance 1, until you set those fields.
    pub fn from_weights(weight: Tensor, bias: Tensor) -> Self {
        let running_mean = Tensor::full(weight.dtype(), weight.shape(), 0);
        let running_var = Tensor::full(weight.dtype(), weight.shape(), 1);
        Self { weight, bias, running_mean, running_var }
    }

    /// Normalises by the running statistics.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let _name = enter("BatchNorm::forward", x, self);
        let centred = x.cast(self.weight.dtype()) - self.running_mean.stop_gradient();
        (centred * self.scale(&self.running_var.stop_gradient()) + &self.bias).cast(x.dtype())
    }

    /// Normalises by the batch's statistics, and also gives the next running mean and variance.
    #[track_caller]
    pub fn forward_training(&self, x: &Tensor) -> (Tensor, [Tensor; 2]) {
        let _name = enter("BatchNorm::forward_training", x, self);
        let wide = x.cast(self.weight.dtype());
        let rows = 0..x.rank().saturating_sub(1);
        let count = x.shape()[rows.clone()].iter().product::<usize>() as f64;
        let mean = wide.mean(rows.clone());
        // The mean's gradient flows through `drift`, which is zero and has one element a channel. So
        // the backward pass reads the batch twice: for its sums, and then for its result.
        let centred = wide - mean.stop_gradient();
        let drift = &mean - mean.stop_gradient();
        let variance = centred.square().mean(rows) - drift.square();
        let scale = self.scale(&variance);
        let normalised = centred * &scale + (&self.bias - drift * &scale);
        let next_mean = &self.running_mean * (1.0 - MOMENTUM) + mean * MOMENTUM;
        let next_var = &self.running_var * (1.0 - MOMENTUM)
            + &variance * (MOMENTUM * count / (count - 1.0).max(1.0));
        (normalised.cast(x.dtype()), [next_mean, next_var])
    }

    #[track_caller]
    fn scale(&self, variance: &Tensor) -> Tensor {
        (variance + EPSILON).rsqrt() * &self.weight
    }
}
