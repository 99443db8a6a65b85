//! Llama's `config.json`.

use meshloom_nn::Activation;
use serde::Deserialize;

use crate::settings::{fraction, layers, size};
use crate::{Config, Result};

/// The fields and defaults of transformers' `LlamaConfig`. Those of rope are in [`super::rope`].
#[derive(Deserialize)]
#[serde(default)]
pub(super) struct LlamaConfig {
    #[serde(deserialize_with = "size")]
    pub(super) vocab_size: usize,
    #[serde(deserialize_with = "size")]
    pub(super) hidden_size: usize,
    #[serde(deserialize_with = "size")]
    pub(super) intermediate_size: usize,
    #[serde(deserialize_with = "layers")]
    pub(super) num_hidden_layers: usize,
    #[serde(deserialize_with = "size")]
    pub(super) num_attention_heads: usize,
    #[serde(deserialize_with = "size")]
    num_key_value_heads: Option<usize>,
    #[serde(deserialize_with = "size")]
    head_dim: Option<usize>,
    #[serde(deserialize_with = "size")]
    pub(super) max_position_embeddings: usize,
    pub(super) hidden_act: Activation,
    #[serde(deserialize_with = "fraction")]
    pub(super) rms_norm_eps: f64,
    #[serde(deserialize_with = "fraction")]
    pub(super) attention_dropout: f64,
    pub(super) initializer_range: f64,
    pub(super) attention_bias: bool,
    pub(super) mlp_bias: bool,
    pub(super) tie_word_embeddings: bool,
    pad_token_id: Option<i64>,
}

impl Default for LlamaConfig {
    fn default() -> Self {
        Self {
            vocab_size: 32000,
            hidden_size: 4096,
            intermediate_size: 11008,
            num_hidden_layers: 32,
            num_attention_heads: 32,
            num_key_value_heads: None,
            head_dim: None,
            max_position_embeddings: 2048,
            hidden_act: Activation::Silu,
            rms_norm_eps: 1e-6,
            attention_dropout: 0.0,
            initializer_range: 0.02,
            attention_bias: false,
            mlp_bias: false,
            tie_word_embeddings: false,
            pad_token_id: None,
        }
    }
}

impl LlamaConfig {
    pub(super) fn read(file: &Config) -> Result<Self> {
        let config: Self = file.deserialize()?;
        let heads = config.num_attention_heads;
        let kv_heads = config.num_key_value_heads();
        if !heads.is_multiple_of(kv_heads) {
            let cause = format!("is {kv_heads}, which does not divide {heads} heads");
            return Err(file.error("num_key_value_heads", cause));
        }
        let head_dim = config.head_dim();
        if head_dim == 0 || head_dim % 2 == 1 {
            let cause = format!("is {head_dim}, but rotary positions need an even size");
            return Err(file.error("head_dim", cause));
        }
        Ok(config)
    }

    pub(super) fn num_key_value_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(super) fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// The embedding's row for padding. As in PyTorch, a negative id counts from the end.
    pub(super) fn padding_row(&self) -> Option<usize> {
        self.pad_token_id.map(|id| id.rem_euclid(self.vocab_size as i64) as usize)
    }
}
