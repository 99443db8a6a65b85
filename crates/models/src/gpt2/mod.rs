//! GPT-2.

mod config;

use meshloom_hub::Stored;
use meshloom_mesh::Mesh;
use meshloom_nn::{Activation, Embedding, LayerNorm, Linear, Lora, Pass, causal_attention};
use meshloom_sharding::spec;
use meshloom_tensor::{Layout, Rng, Tensor, Tree};

use self::config::Gpt2Config;
use crate::adapter::{Site, split_adapters};
use crate::language::Sizes;
use crate::stored::{HEAD, in_base_model, vocabulary_layout};
use crate::{Config, Result};

/// GPT-2. Its paths are Hugging Face's, except that the fused `c_attn` is the three layers `q`, `k`
/// and `v`, so that a split by heads needs no exchange.
#[derive(Clone, Debug, Tree)]
pub struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Block>,
    ln_f: LayerNorm,
    pub(crate) lm_head: Option<Linear>,
    dropout: f64,
    #[tree(plain)]
    pub(crate) sizes: Sizes,
}

#[derive(Clone, Debug, Tree)]
struct Block {
    ln_1: LayerNorm,
    attn: Attention,
    ln_2: LayerNorm,
    mlp: Mlp,
    dropout: f64,
}

#[derive(Clone, Debug, Tree)]
struct Attention {
    q: Linear,
    k: Linear,
    v: Linear,
    /// The three share one adapter, as their fused layer has in peft.
    lora: Option<Lora>,
    c_proj: Linear,
    heads: usize,
    scale: f64,
    dropout: f64,
}

#[derive(Clone, Debug, Tree)]
struct Mlp {
    c_fc: Linear,
    c_proj: Linear,
    activation: Activation,
}

impl Gpt2 {
    /// The last hidden states, `[batch, tokens, width]`, of `ids`, `[batch, tokens]`.
    pub fn hidden(&self, ids: &Tensor, pass: &mut Pass) -> Tensor {
        let rows = [self.wte.forward(ids), self.wpe.forward(&pass.positions(ids.dim(1)))];
        let [tokens, places] = rows.map(|rows| rows.cast(rows.dtype().accumulator()));
        let x = tokens + places;
        let mut x = pass.dropout(x.cast(pass.dtype()), self.dropout);
        for block in &self.h {
            x = block.forward(&x, pass);
        }
        self.ln_f.forward(&x)
    }

    /// The logits of hidden states.
    pub fn head(&self, hidden: &Tensor) -> Tensor {
        match &self.lm_head {
            Some(head) => head.forward(hidden),
            None => self.wte.attend(hidden),
        }
    }
}

impl Block {
    fn forward(&self, x: &Tensor, pass: &mut Pass) -> Tensor {
        let attended = self.attn.forward(&self.ln_1.forward(x), pass);
        let x = x + pass.dropout(attended, self.dropout);
        let mixed = self.mlp.forward(&self.ln_2.forward(&x), pass);
        x + pass.dropout(mixed, self.dropout)
    }
}

impl Attention {
    fn forward(&self, x: &Tensor, pass: &mut Pass) -> Tensor {
        let [batch, tokens, width] = x.dims();
        let by_heads = [batch, tokens, self.heads, width / self.heads];
        let updates = self.lora.as_ref().map(|lora| lora.forward(x, pass).chunk::<3>(-1));
        let layers = [&self.q, &self.k, &self.v];
        let qkv = std::array::from_fn(|part| {
            let mut y = layers[part].forward(x);
            if let Some(updates) = &updates {
                y = y + &updates[part];
            }
            y.reshape(by_heads)
        });
        let attended = causal_attention(qkv, self.scale, self.dropout, pass);
        self.c_proj.forward_in(&attended, pass)
    }
}

impl Mlp {
    fn forward(&self, x: &Tensor, pass: &mut Pass) -> Tensor {
        let hidden = self.activation.forward(&self.c_fc.forward_in(x, pass));
        self.c_proj.forward_in(&hidden, pass)
    }
}

impl Gpt2 {
    /// The model that `config` describes, with GPT-2's initial weights.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        let config = Gpt2Config::read(config)?;
        let width = config.n_embd;
        let deviation = config.initializer_range;
        let wte = Embedding::new(rng, config.vocab_size, width, deviation);
        let wpe = Embedding::new(rng, config.n_positions, width, deviation);
        // It is drawn even if it is tied, so that tying changes no other weight.
        let head = Linear::from_weights(rng.normal([config.vocab_size, width], deviation), None);
        Ok(Self {
            wte,
            wpe,
            h: (0..config.n_layer).map(|depth| Block::new(&config, depth, rng)).collect(),
            ln_f: LayerNorm::new(width, config.layer_norm_epsilon),
            lm_head: (!config.tie_word_embeddings).then_some(head),
            dropout: config.embd_pdrop,
            sizes: Sizes {
                vocabulary: config.vocab_size,
                width,
                positions: config.n_positions,
                layers: config.n_layer,
                kv_heads: config.n_head,
                head_dim: config.head_dim(),
            },
        })
    }

    pub(crate) fn layout(&self, mesh: &Mesh) -> Layout {
        let layout = vocabulary_layout(mesh, "wte.weight", self.lm_head.is_none())
            .rule("wpe.weight", spec![_, "fsdp"])
            .rule("h.*.attn.*.weight", spec!["fsdp", "tensor"])
            .rule("h.*.attn.*.bias", spec!["tensor"])
            .rule("h.*.mlp.c_fc.weight", spec!["fsdp", "tensor"])
            .rule("h.*.mlp.c_fc.bias", spec!["tensor"])
            .rule("h.*.*.c_proj.weight", spec!["tensor", "fsdp"])
            .rule("h.*.*.c_proj.bias", spec![_]);
        split_adapters(layout, self, &["h.*.*.c_proj"]).restricted_to(mesh)
    }

    pub(crate) fn adapter_sites(&mut self) -> Vec<Site<'_>> {
        let width = self.sizes.width;
        let mut sites = Vec::new();
        for (depth, Block { attn, mlp, .. }) in self.h.iter_mut().enumerate() {
            let name = |layer: &str| format!("transformer.h.{depth}.{layer}");
            let fused = name("attn.c_attn");
            sites.extend([
                Site { name: fused, inputs: width, outputs: 3 * width, lora: &mut attn.lora },
                Site::of(name("attn.c_proj"), &mut attn.c_proj),
                Site::of(name("mlp.c_fc"), &mut mlp.c_fc),
                Site::of(name("mlp.c_proj"), &mut mlp.c_proj),
            ]);
        }
        sites
    }

    pub(crate) fn stored(&self, path: &str) -> Stored {
        if path == HEAD {
            return Stored::named(HEAD);
        }
        for (part, layer) in [".q.", ".k.", ".v."].into_iter().enumerate() {
            if path.contains(layer) {
                let fused = path.replace(layer, ".c_attn.");
                return in_base_model("transformer", &fused).part(part, 3);
            }
        }
        let stored = in_base_model("transformer", path);
        if path == "wte.weight" && self.lm_head.is_none() { stored.alias(HEAD) } else { stored }
    }
}

impl Block {
    fn new(config: &Gpt2Config, depth: usize, rng: &mut Rng) -> Self {
        let width = config.n_embd;
        let mut linear = |inputs, outputs, gain: f64| {
            let weight = rng.normal([inputs, outputs], gain * config.initializer_range);
            Linear::transposed(weight, Some(Tensor::zeros([outputs])))
        };
        // Each block adds to the residual stream twice. This keeps the sum's variance at any depth.
        let residual_gain = (2.0 * config.n_layer as f64).sqrt().recip();
        Self {
            ln_1: LayerNorm::new(width, config.layer_norm_epsilon),
            attn: Attention {
                q: linear(width, width, 1.0),
                k: linear(width, width, 1.0),
                v: linear(width, width, 1.0),
                lora: None,
                c_proj: linear(width, width, residual_gain),
                heads: config.n_head,
                scale: config.attention_scale(depth),
                dropout: config.attn_pdrop,
            },
            ln_2: LayerNorm::new(width, config.layer_norm_epsilon),
            mlp: Mlp {
                c_fc: linear(width, config.mlp_width(), 1.0),
                c_proj: linear(config.mlp_width(), width, residual_gain),
                activation: config.activation_function,
            },
            dropout: config.resid_pdrop,
        }
    }
}
