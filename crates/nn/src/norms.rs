//! Normalisation layers. All work on the last dimension.

use meshloom_tensor::{Tensor, Tree};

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
        Self { weight: Tensor::ones([width]), bias: Tensor::zeros([width]), epsilon }
    }

    /// Normalises each row.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.layer_norm(&self.weight.cast(x.dtype()), &self.bias.cast(x.dtype()), self.epsilon)
    }
}

/// [`Tensor::rms_norm`] with a learned scale.
#[derive(Clone, Debug, Tree)]
pub struct RmsNorm {
    /// The scale.
    pub weight: Tensor,
    epsilon: f64,
}

impl RmsNorm {
    /// A layer that starts with scale 1.
    pub fn new(width: usize, epsilon: f64) -> Self {
        Self { weight: Tensor::ones([width]), epsilon }
    }

    /// Normalises each row.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.rms_norm(&self.weight.cast(x.dtype()), self.epsilon)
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

const EPSILON: f64 = 1e-5;
const MOMENTUM: f64 = 0.1;

impl BatchNorm {
    /// A layer that starts as the identity.
    pub fn new(channels: usize) -> Self {
        let (ones, zeros) = (|| Tensor::ones([channels]), || Tensor::zeros([channels]));
        Self { weight: ones(), bias: zeros(), running_mean: zeros(), running_var: ones() }
    }

    /// Normalises by the running statistics.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let centred = x.cast(self.weight.dtype()) - self.running_mean.stop_gradient();
        self.scaled(&centred, &self.running_var.stop_gradient()).cast(x.dtype())
    }

    /// Normalises by the batch's statistics, and also gives the next running mean and variance.
    #[track_caller]
    pub fn forward_training(&self, x: &Tensor) -> (Tensor, [Tensor; 2]) {
        let (wide, rows) = (x.cast(self.weight.dtype()), 0..x.rank().saturating_sub(1));
        let count = x.shape()[rows.clone()].iter().product::<usize>() as f64;
        let mean = wide.mean(rows.clone());
        let centred = wide - &mean;
        let variance = centred.square().mean(rows);
        let next_mean = &self.running_mean * (1.0 - MOMENTUM) + mean * MOMENTUM;
        let next_var = &self.running_var * (1.0 - MOMENTUM)
            + &variance * (MOMENTUM * count / (count - 1.0).max(1.0));
        (self.scaled(&centred, &variance).cast(x.dtype()), [next_mean, next_var])
    }

    #[track_caller]
    fn scaled(&self, centred: &Tensor, variance: &Tensor) -> Tensor {
        centred * ((variance + EPSILON).rsqrt() * &self.weight) + &self.bias
    }
}
