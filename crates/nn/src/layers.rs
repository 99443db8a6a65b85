//! Layers with weights, and activations.

use meshloom_tensor::{Convolution, Rng, Tensor, Tree};

/// `x Wᵀ + b` over the last dimension, as one contraction that keeps the others' shardings.
#[derive(Clone, Debug, Tree)]
pub struct Linear {
    /// `[outputs, inputs]`, unless the layer is [`transposed`](Self::transposed).
    pub weight: Tensor,
    /// `[outputs]`.
    pub bias: Option<Tensor>,
    inputs_first: bool,
}

impl Linear {
    /// A layer with a bias, initialised as PyTorch does.
    #[track_caller]
    pub fn new(rng: &mut Rng, inputs: usize, outputs: usize) -> Self {
        let bound = (inputs as f64).sqrt().recip();
        Self::from_weights(
            rng.uniform([outputs, inputs], bound),
            Some(rng.uniform([outputs], bound)),
        )
    }

    /// Like [`new`](Self::new), without the bias.
    #[track_caller]
    pub fn without_bias(rng: &mut Rng, inputs: usize, outputs: usize) -> Self {
        Self { bias: None, ..Self::new(rng, inputs, outputs) }
    }

    /// A layer whose weight is `[outputs, inputs]`.
    pub fn from_weights(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight, bias, inputs_first: false }
    }

    /// A layer whose weight is `[inputs, outputs]`, as GPT-2 stores it.
    pub fn transposed(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight, bias, inputs_first: true }
    }

    /// Maps `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let product =
            x.contract(-1, &self.weight.cast(x.dtype()), if self.inputs_first { 0 } else { 1 });
        match &self.bias {
            Some(bias) => product + bias.cast(x.dtype()),
            None => product,
        }
    }
}

/// A table of vectors.
#[derive(Clone, Debug, Tree)]
#[non_exhaustive]
pub struct Embedding {
    /// `[rows, width]`.
    pub weight: Tensor,
    /// A row that gets no gradient.
    pub padding_row: Option<usize>,
}

impl Embedding {
    /// A table of normal values with the given standard deviation.
    #[track_caller]
    pub fn new(rng: &mut Rng, rows: usize, width: usize, deviation: f64) -> Self {
        Self { weight: rng.normal([rows, width], deviation), padding_row: None }
    }

    /// The row of each id; see [`Tensor::embedding`].
    #[track_caller]
    pub fn forward(&self, ids: &Tensor) -> Tensor {
        let rows = self.weight.embedding(ids);
        match self.padding_row {
            Some(padding) => ids.eq(padding).unsqueeze(-1).select(rows.stop_gradient(), rows),
            None => rows,
        }
    }

    /// The product of `x` with every row: the table as a tied output layer.
    #[track_caller]
    pub fn attend(&self, x: &Tensor) -> Tensor {
        x.contract(-1, &self.weight.cast(x.dtype()), 1)
    }
}

/// A convolution without a bias, over `[batch, spatial.., channels]`.
#[derive(Clone, Debug, Tree)]
#[non_exhaustive]
pub struct Conv {
    /// `[outputs, inputs / groups, window..]`.
    pub weight: Tensor,
    /// How the window moves.
    #[tree(plain)]
    pub settings: Convolution,
}

impl Conv {
    /// A square window of `size`, padded so that only the stride shrinks the image, with He's
    /// initialisation.
    #[track_caller]
    pub fn square(
        rng: &mut Rng,
        inputs: usize,
        outputs: usize,
        size: usize,
        stride: usize,
    ) -> Self {
        let deviation = (2.0 / (outputs * size * size) as f64).sqrt();
        let settings = Convolution::new(stride, size as u32 / 2);
        Self { weight: rng.normal([outputs, inputs, size, size], deviation), settings }
    }

    /// Convolves `x`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.conv(&self.weight.cast(x.dtype()), self.settings)
    }
}

/// An elementwise function, for models that choose one by their configuration. It
/// deserializes from the names that Hugging Face uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Tree, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Activation {
    /// [`Tensor::relu`].
    Relu,
    /// [`Tensor::gelu`].
    #[serde(alias = "gelu_python")]
    Gelu,
    /// [`Tensor::gelu_tanh`].
    #[serde(rename = "gelu_new", alias = "gelu_fast", alias = "gelu_pytorch_tanh")]
    GeluTanh,
    /// [`Tensor::silu`].
    #[serde(alias = "swish")]
    Silu,
}

impl Activation {
    /// Applies the function.
    #[track_caller]
    pub fn forward(self, x: &Tensor) -> Tensor {
        match self {
            Self::Relu => x.relu(),
            Self::Gelu => x.gelu(),
            Self::GeluTanh => x.gelu_tanh(),
            Self::Silu => x.silu(),
        }
    }
}
