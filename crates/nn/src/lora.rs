//! Low-rank adaptation (LoRA; Hu et al., 2021).

use meshloom_tensor::{Rng, Tensor, Tree};

use crate::Pass;

/// An update `scale * b a` to a layer's weight, which is trained in the weight's place.
///
/// The update is never formed: an input goes through the two thin matrices in turn.
#[derive(Clone, Debug, Tree)]
#[non_exhaustive]
pub struct Lora {
    /// `[rank, inputs]`.
    pub a: Tensor,
    /// `[outputs, rank]`.
    pub b: Tensor,
    /// Usually alpha over the rank.
    pub scale: f64,
    /// The rate of dropout on the input.
    pub dropout: f64,
}

impl Lora {
    /// An update that starts at zero, initialised as peft does.
    #[track_caller]
    pub fn new(rng: &mut Rng, inputs: usize, outputs: usize, rank: usize, scale: f64) -> Self {
        let a = rng.uniform([rank, inputs], (inputs as f64).sqrt().recip());
        Self { a, b: Tensor::zeros([outputs, rank]), scale, dropout: 0.0 }
    }

    /// What it adds to the layer's output for the input `x`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, pass: &mut Pass) -> Tensor {
        let x = pass.dropout(x.clone(), self.dropout);
        let narrow = x.contract(-1, &self.a.cast(x.dtype()), 1) * self.scale;
        narrow.contract(-1, &self.b.cast(x.dtype()), 1)
    }
}
