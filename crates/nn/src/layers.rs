//! Layers with weights, and activations.

use meshloom_tensor::{Convolution, OpName, Rng, Tensor, Tree};

use crate::{Lora, Pass};

/// `x Wᵀ + b` over the last dimension, as one contraction that keeps the others' shardings.
#[derive(Clone, Debug, Tree)]
pub struct Linear {
    /// `[outputs, inputs]`, unless the layer is [`transposed`](Self::transposed).
    pub weight: Tensor,
    /// `[outputs]`.
    pub bias: Option<Tensor>,
    /// An adapter, whose output is added to the layer's.
    pub lora: Option<Lora>,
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
        Self { weight, bias, lora: None, inputs_first: false }
    }

    /// A layer whose weight is `[inputs, outputs]`, as GPT-2 stores it.
    pub fn transposed(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight, bias, lora: None, inputs_first: true }
    }

    /// The width of the input.
    #[track_caller]
    pub fn inputs(&self) -> usize {
        self.weight.dim(if self.inputs_first { 0 } else { 1 })
    }

    /// The width of the output.
    #[track_caller]
    pub fn outputs(&self) -> usize {
        self.weight.dim(if self.inputs_first { 1 } else { 0 })
    }

    /// Maps `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        self.forward_in(x, &mut Pass::inference(x.dtype()))
    }

    /// Like [`forward`](Self::forward), with the adapter's dropout if `pass` is training.
    #[track_caller]
    pub fn forward_in(&self, x: &Tensor, pass: &mut Pass) -> Tensor {
        let _name = enter("Linear::forward", x, self);
        let input_dim = if self.inputs_first { 0 } else { 1 };
        let mut product = x.contract(-1, &self.weight.cast(x.dtype()), input_dim);
        if let Some(lora) = &self.lora {
            product = product + lora.forward(x, pass);
        }
        add_bias(product, self.bias.as_ref())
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
        Self::from_weights(rng.normal([rows, width], deviation))
    }

    /// The table `weight`, which is `[rows, width]`.
    pub fn from_weights(weight: Tensor) -> Self {
        Self { weight, padding_row: None }
    }

    /// The row of each id; see [`Tensor::embedding`].
    #[track_caller]
    pub fn forward(&self, ids: &Tensor) -> Tensor {
        let _name = enter("Embedding::forward", ids, self);
        let rows = self.weight.embedding(ids);
        match self.padding_row {
            Some(padding) => ids.eq(padding).unsqueeze(-1).select(rows.stop_gradient(), rows),
            None => rows,
        }
    }

    /// The product of `x` with every row: the table as a tied output layer.
    #[track_caller]
    pub fn attend(&self, x: &Tensor) -> Tensor {
        let _name = enter("Embedding::attend", x, self);
        x.contract(-1, &self.weight.cast(x.dtype()), 1)
    }
}

/// A convolution over `[batch, spatial.., channels]`.
#[derive(Clone, Debug, Tree)]
#[non_exhaustive]
pub struct Conv {
    /// `[outputs, inputs / groups, window..]`.
    pub weight: Tensor,
    /// `[outputs]`.
    pub bias: Option<Tensor>,
    /// How the window moves.
    #[tree(plain)]
    pub settings: Convolution,
}

impl Conv {
    /// A square window of `size`, padded so that only the stride shrinks the image, with He's
    /// initialisation and no bias.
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
        Self::from_weights(rng.normal([outputs, inputs, size, size], deviation), None, settings)
    }

    /// A layer whose weight is `[outputs, inputs / groups, window..]`, as PyTorch stores it.
    pub fn from_weights(weight: Tensor, bias: Option<Tensor>, settings: Convolution) -> Self {
        Self { weight, bias, settings }
    }

    /// The same layer with a bias that starts at zero.
    #[must_use]
    #[track_caller]
    pub fn with_bias(self) -> Self {
        let bias = Tensor::full(self.weight.dtype(), [self.weight.dim(0)], 0);
        Self { bias: Some(bias), ..self }
    }

    /// Convolves `x`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let _name = enter("Conv::forward", x, self);
        let product = x.conv(&self.weight.cast(x.dtype()), self.settings);
        add_bias(product, self.bias.as_ref())
    }
}

/// Has errors name the method of `layer` that the user called, with its input and its weights.
pub(crate) fn enter(method: &'static str, input: &Tensor, layer: &impl Tree) -> OpName {
    let mut operands = vec![input];
    layer.visit(&mut operands);
    OpName::enter(method, &operands)
}

#[track_caller]
fn add_bias(product: Tensor, bias: Option<&Tensor>) -> Tensor {
    match bias {
        Some(bias) => &product + bias.cast(product.dtype()),
        None => product,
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
