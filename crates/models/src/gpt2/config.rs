//! GPT-2's `config.json`.

use meshloom_nn::Activation;
use serde::Deserialize;

use crate::settings::{fraction, layers, size};
use crate::{Config, Result};

/// The fields and defaults of transformers' `GPT2Config`.
#[derive(Deserialize)]
#[serde(default)]
pub(super) struct Gpt2Config {
    #[serde(deserialize_with = "size")]
    pub(super) vocab_size: usize,
    #[serde(deserialize_with = "size")]
    pub(super) n_positions: usize,
    #[serde(deserialize_with = "size")]
    pub(super) n_embd: usize,
    #[serde(deserialize_with = "layers")]
    pub(super) n_layer: usize,
    #[serde(deserialize_with = "size")]
    pub(super) n_head: usize,
    #[serde(deserialize_with = "size")]
    n_inner: Option<usize>,
    pub(super) activation_function: Activation,
    #[serde(deserialize_with = "fraction")]
    pub(super) embd_pdrop: f64,
    #[serde(deserialize_with = "fraction")]
    pub(super) attn_pdrop: f64,
    #[serde(deserialize_with = "fraction")]
    pub(super) resid_pdrop: f64,
    #[serde(deserialize_with = "fraction")]
    pub(super) layer_norm_epsilon: f64,
    pub(super) initializer_range: f64,
    scale_attn_weights: bool,
    scale_attn_by_inverse_layer_idx: bool,
    pub(super) tie_word_embeddings: bool,
}

/// GPT-2's own names of settings, each with the name that other models use, which it accepts too.
const SYNONYMS: [(&str, &str); 4] = [
    ("n_positions", "max_position_embeddings"),
    ("n_embd", "hidden_size"),
    ("n_layer", "num_hidden_layers"),
    ("n_head", "num_attention_heads"),
];

impl Default for Gpt2Config {
    fn default() -> Self {
        Self {
            vocab_size: 50257,
            n_positions: 1024,
            n_embd: 768,
            n_layer: 12,
            n_head: 12,
            n_inner: None,
            activation_function: Activation::GeluTanh,
            embd_pdrop: 0.1,
            attn_pdrop: 0.1,
            resid_pdrop: 0.1,
            layer_norm_epsilon: 1e-5,
            initializer_range: 0.02,
            scale_attn_weights: true,
            scale_attn_by_inverse_layer_idx: false,
            tie_word_embeddings: true,
        }
    }
}

impl Gpt2Config {
    pub(super) fn read(file: &Config) -> Result<Self> {
        file.refuse_unless("add_cross_attention", false)?;
        file.refuse_unless("pruned_heads", serde_json::Map::new())?;
        // Serde's aliases would refuse a file that has both names.
        let mut file = file.clone();
        for (name, synonym) in SYNONYMS {
            if file.get::<serde_json::Value>(name)?.is_none()
                && let Some(value) = file.get::<serde_json::Value>(synonym)?
            {
                file.set(name, value);
            }
        }
        let config: Self = file.deserialize()?;
        let Self { n_embd, n_head, .. } = config;
        if !n_embd.is_multiple_of(n_head) {
            let cause = format!("is {n_head}, which does not divide the width {n_embd}");
            return Err(file.error("n_head", cause));
        }
        Ok(config)
    }

    pub(super) fn head_dim(&self) -> usize {
        self.n_embd / self.n_head
    }

    pub(super) fn mlp_width(&self) -> usize {
        self.n_inner.unwrap_or(4 * self.n_embd)
    }

    /// What the attention scores of layer `depth`, from 0, are multiplied by.
    pub(super) fn attention_scale(&self, depth: usize) -> f64 {
        let mut scale = 1.0;
        if self.scale_attn_weights {
            scale /= (self.head_dim() as f64).sqrt();
        }
        if self.scale_attn_by_inverse_layer_idx {
            scale /= (depth + 1) as f64;
        }
        scale
    }
}
