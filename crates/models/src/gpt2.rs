//! GPT-2.

use meshloom_mesh::Mesh;
use meshloom_nn::{Activation, Embedding, LayerNorm, Linear, Pass, causal_attention};
use meshloom_tensor::{Layout, Rng, Tensor, Tree};

use crate::language::Sizes;
use crate::layout::Rules;
use crate::weights::Stored;
use crate::{Config, Result};

/// GPT-2. Its paths are Hugging Face's, except that the fused `c_attn` is the three layers `q`, `k`
/// and `v`, so that a split by heads needs no exchange.
#[derive(Clone, Debug, Tree)]
pub struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Block>,
    ln_f: LayerNorm,
    lm_head: Option<Linear>,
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
        let x = self.wte.forward(ids) + self.wpe.forward(&pass.positions(ids.dim(1)));
        let x = pass.dropout(x.cast(pass.dtype()), self.dropout);
        self.ln_f.forward(&self.h.iter().fold(x, |x, block| block.forward(&x, pass)))
    }

    /// The logits of hidden states.
    pub fn head(&self, hidden: &Tensor) -> Tensor {
        self.lm_head.as_ref().map_or_else(|| self.wte.attend(hidden), |head| head.forward(hidden))
    }
}

impl Block {
    fn forward(&self, x: &Tensor, pass: &mut Pass) -> Tensor {
        let attended = self.attn.forward(&self.ln_1.forward(x), pass);
        let x = x + pass.dropout(attended, self.dropout);
        let Mlp { c_fc, c_proj, activation } = &self.mlp;
        let mixed = c_proj.forward(&activation.forward(&c_fc.forward(&self.ln_2.forward(&x))));
        x + pass.dropout(mixed, self.dropout)
    }
}

impl Attention {
    fn forward(&self, x: &Tensor, pass: &mut Pass) -> Tensor {
        let [batch, tokens, width] = x.dims();
        let heads = |layer: &Linear| {
            layer.forward(x).reshape([batch, tokens, self.heads, width / self.heads])
        };
        let mixed = causal_attention(
            [&self.q, &self.k, &self.v].map(heads),
            self.scale,
            self.dropout,
            pass,
        );
        self.c_proj.forward(&mixed)
    }
}

impl Gpt2 {
    /// The model that `config` describes, with GPT-2's initial weights.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        config.only("add_cross_attention", false)?;
        config.only("pruned_heads", serde_json::Map::new())?;
        let width = config.size(&["n_embd", "hidden_size"], Some(768))?;
        let heads = config.size(&["n_head", "num_attention_heads"], Some(12))?;
        if !width.is_multiple_of(heads) {
            return Err(config
                .error("n_head", format!("is {heads}, which does not divide the width {width}")));
        }
        let sizes = Sizes {
            vocabulary: config.size(&["vocab_size"], Some(50257))?,
            positions: config.size(&["n_positions", "max_position_embeddings"], Some(1024))?,
            layers: config.layers(&["n_layer", "num_hidden_layers"], Some(12))?,
            groups: heads,
            head: width / heads,
        };
        let inner = config.size(&["n_inner"], Some(4 * width))?;
        let (epsilon, deviation) =
            (config.fraction("layer_norm_epsilon", 1e-5)?, config.or("initializer_range", 0.02)?);
        let scale = if config.or("scale_attn_weights", true)? {
            (sizes.head as f64).sqrt().recip()
        } else {
            1.0
        };
        let scales_by_depth = config.or("scale_attn_by_inverse_layer_idx", false)?;

        let wte = Embedding::new(rng, sizes.vocabulary, width, deviation);
        let wpe = Embedding::new(rng, sizes.positions, width, deviation);
        let head = Linear::from_weights(rng.normal([sizes.vocabulary, width], deviation), None);
        let mut linear = |inputs, outputs, gain: f64| {
            Linear::transposed(
                rng.normal([inputs, outputs], gain * deviation),
                Some(Tensor::zeros([outputs])),
            )
        };
        let residual = (2.0 * sizes.layers as f64).sqrt().recip();
        let block = |depth: usize| {
            let [q, k, v, c_proj] =
                [1.0, 1.0, 1.0, residual].map(|gain| linear(width, width, gain));
            let scale = if scales_by_depth { scale / (depth + 1) as f64 } else { scale };
            let attn = Attention {
                q,
                k,
                v,
                c_proj,
                heads,
                scale,
                dropout: config.fraction("attn_pdrop", 0.1)?,
            };
            let activation = config.activation("activation_function", "gelu_new")?;
            let mlp = Mlp {
                c_fc: linear(width, inner, 1.0),
                c_proj: linear(inner, width, residual),
                activation,
            };
            let [ln_1, ln_2] = [(); 2].map(|()| LayerNorm::new(width, epsilon));
            Ok(Block { ln_1, attn, ln_2, mlp, dropout: config.fraction("resid_pdrop", 0.1)? })
        };
        let h = (0..sizes.layers).map(block).collect::<Result<_>>()?;
        let lm_head = (!config.or("tie_word_embeddings", true)?).then_some(head);
        let (ln_f, dropout) = (LayerNorm::new(width, epsilon), config.fraction("embd_pdrop", 0.1)?);
        Ok(Self { wte, wpe, h, ln_f, lm_head, dropout, sizes })
    }

    pub(crate) fn layout(&self, mesh: &Mesh) -> Layout {
        let tables = ["wte.weight", "lm_head.weight"];
        let rules = Rules::new(mesh)
            .vocabulary(&tables[..1 + usize::from(self.lm_head.is_some())])
            .split(&["wpe.weight"], &["", "fsdp"])
            .split(&["h.*.attn.*.weight", "h.*.mlp.c_fc.weight"], &["fsdp", "tensor"])
            .split(&["h.*.attn.*.bias", "h.*.mlp.c_fc.bias"], &["tensor"])
            .split(&["h.*.*.c_proj.weight"], &["tensor", "fsdp"])
            .split(&["h.*.*.c_proj.bias"], &[""]);
        rules.layout
    }

    pub(crate) fn stored(&self, path: &str) -> Stored {
        let name =
            if path.starts_with("lm_head") { path.into() } else { format!("transformer.{path}") };
        match [".q.", ".k.", ".v."].into_iter().enumerate().find(|(_, part)| path.contains(part)) {
            Some((index, part)) => {
                Stored { part: (index, 3), ..Stored::whole(name.replace(part, ".c_attn.")) }
            }
            None => Stored {
                is_tied: path == "wte.weight" && self.lm_head.is_none(),
                ..Stored::whole(name)
            },
        }
    }
}
