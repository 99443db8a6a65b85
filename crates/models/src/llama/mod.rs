//! Llama, and the models that share its architecture.

mod config;
mod rope;

use std::sync::Arc;

use meshloom_hub::Stored;
use meshloom_mesh::Mesh;
use meshloom_nn::{Activation, Embedding, Linear, Pass, RmsNorm, Rotary, causal_attention};
use meshloom_sharding::spec;
use meshloom_tensor::{Layout, Rng, Tensor, Tree};

use self::config::LlamaConfig;
use crate::language::Sizes;
use crate::stored::{HEAD, in_base_model, vocabulary_layout};
use crate::{Config, Result};

/// Llama. Its paths are Hugging Face's, without the leading `model.`.
#[derive(Clone, Debug, Tree)]
pub struct Llama {
    embed_tokens: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    lm_head: Option<Linear>,
    #[tree(plain)]
    frequencies: Arc<[f32]>,
    #[tree(plain)]
    pub(crate) sizes: Sizes,
}

#[derive(Clone, Debug, Tree)]
struct Layer {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

#[derive(Clone, Debug, Tree)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    head_dim: usize,
    dropout: f64,
}

#[derive(Clone, Debug, Tree)]
struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    activation: Activation,
}

impl Llama {
    /// The last hidden states, `[batch, tokens, width]`, of `ids`, `[batch, tokens]`.
    pub fn hidden(&self, ids: &Tensor, pass: &mut Pass) -> Tensor {
        let rotary = Rotary::at(&pass.positions(ids.dim(1)), &self.frequencies, pass.dtype());
        let mut x = self.embed_tokens.forward(ids).cast(pass.dtype());
        for layer in &self.layers {
            x = layer.forward(&x, &rotary, pass);
        }
        self.norm.forward(&x)
    }

    /// The logits of hidden states.
    pub fn head(&self, hidden: &Tensor) -> Tensor {
        match &self.lm_head {
            Some(head) => head.forward(hidden),
            None => self.embed_tokens.attend(hidden),
        }
    }
}

impl Layer {
    fn forward(&self, x: &Tensor, rotary: &Rotary, pass: &mut Pass) -> Tensor {
        let x = x + self.self_attn.forward(&self.input_layernorm.forward(x), rotary, pass);
        &x + self.mlp.forward(&self.post_attention_layernorm.forward(&x))
    }
}

impl Attention {
    fn forward(&self, x: &Tensor, rotary: &Rotary, pass: &mut Pass) -> Tensor {
        let [q, k, v] = [&self.q_proj, &self.k_proj, &self.v_proj].map(|layer| {
            let y = layer.forward(x);
            let [batch, tokens, width] = y.dims();
            y.reshape([batch, tokens, width / self.head_dim, self.head_dim])
        });
        let qkv = [rotary.apply(&q), rotary.apply(&k), v];
        let scale = (self.head_dim as f64).sqrt().recip();
        self.o_proj.forward(&causal_attention(qkv, scale, self.dropout, pass))
    }
}

impl Mlp {
    fn forward(&self, x: &Tensor) -> Tensor {
        let gate = self.activation.forward(&self.gate_proj.forward(x));
        self.down_proj.forward(&(gate * self.up_proj.forward(x)))
    }
}

impl Llama {
    /// The model that `config` describes, with normal initial weights.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        let file = config;
        let config = LlamaConfig::read(file)?;
        let LlamaConfig { vocab_size, hidden_size, initializer_range, .. } = config;
        let mut embed_tokens = Embedding::new(rng, vocab_size, hidden_size, initializer_range);
        embed_tokens.padding_row = config.padding_row();
        let lm_head = (!config.tie_word_embeddings).then(|| {
            Linear::from_weights(rng.normal([vocab_size, hidden_size], initializer_range), None)
        });
        Ok(Self {
            embed_tokens,
            layers: (0..config.num_hidden_layers).map(|_| Layer::new(&config, rng)).collect(),
            norm: RmsNorm::new(hidden_size, config.rms_norm_eps),
            lm_head,
            frequencies: rope::frequencies(file, config.head_dim())?,
            sizes: Sizes {
                vocabulary: vocab_size,
                positions: config.max_position_embeddings,
                layers: config.num_hidden_layers,
                kv_heads: config.num_key_value_heads(),
                head_dim: config.head_dim(),
            },
        })
    }

    pub(crate) fn layout(&self, mesh: &Mesh) -> Layout {
        vocabulary_layout(mesh, "embed_tokens.weight", self.lm_head.is_none())
            .rule("layers.*.*.*_proj.weight", spec!["tensor", "fsdp"])
            .rule("layers.*.*.o_proj.weight", spec!["fsdp", "tensor"])
            .rule("layers.*.*.down_proj.weight", spec!["fsdp", "tensor"])
            .restricted_to(mesh)
    }

    pub(crate) fn stored(&self, path: &str) -> Stored {
        match path {
            HEAD => Stored::named(HEAD),
            "embed_tokens.weight" if self.lm_head.is_none() => {
                in_base_model("model", path).alias(HEAD)
            }
            _ => in_base_model("model", path),
        }
    }
}

impl Layer {
    fn new(config: &LlamaConfig, rng: &mut Rng) -> Self {
        let LlamaConfig { hidden_size, intermediate_size, attention_bias, mlp_bias, .. } = *config;
        let query_width = config.num_attention_heads * config.head_dim();
        let key_width = config.num_key_value_heads() * config.head_dim();
        let mut linear = |inputs, outputs, has_bias: bool| {
            let weight = rng.normal([outputs, inputs], config.initializer_range);
            Linear::from_weights(weight, has_bias.then(|| Tensor::zeros([outputs])))
        };
        Self {
            input_layernorm: RmsNorm::new(hidden_size, config.rms_norm_eps),
            self_attn: Attention {
                q_proj: linear(hidden_size, query_width, attention_bias),
                k_proj: linear(hidden_size, key_width, attention_bias),
                v_proj: linear(hidden_size, key_width, attention_bias),
                o_proj: linear(query_width, hidden_size, attention_bias),
                head_dim: config.head_dim(),
                dropout: config.attention_dropout,
            },
            post_attention_layernorm: RmsNorm::new(hidden_size, config.rms_norm_eps),
            mlp: Mlp {
                gate_proj: linear(hidden_size, intermediate_size, mlp_bias),
                up_proj: linear(hidden_size, intermediate_size, mlp_bias),
                down_proj: linear(intermediate_size, hidden_size, mlp_bias),
                activation: config.hidden_act,
            },
        }
    }
}
