//! Llama, and the models that share its architecture.

use std::f64::consts::TAU;
use std::sync::Arc;

use meshloom_mesh::Mesh;
use meshloom_nn::{Activation, Embedding, Linear, Pass, RmsNorm, Rotary, causal_attention};
use meshloom_tensor::{Layout, Rng, Tensor, Tree};

use crate::language::Sizes;
use crate::layout::Rules;
use crate::weights::Stored;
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
    head: usize,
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
        let x = self.embed_tokens.forward(ids).cast(pass.dtype());
        self.norm.forward(&self.layers.iter().fold(x, |x, layer| layer.forward(&x, &rotary, pass)))
    }

    /// The logits of hidden states.
    pub fn head(&self, hidden: &Tensor) -> Tensor {
        self.lm_head
            .as_ref()
            .map_or_else(|| self.embed_tokens.attend(hidden), |head| head.forward(hidden))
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
            y.reshape([y.dim(0), y.dim(1), y.dim(2) / self.head, self.head])
        });
        let scale = (self.head as f64).sqrt().recip();
        self.o_proj.forward(&causal_attention(
            [rotary.apply(&q), rotary.apply(&k), v],
            scale,
            self.dropout,
            pass,
        ))
    }
}

impl Mlp {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.down_proj.forward(
            &(self.activation.forward(&self.gate_proj.forward(x)) * self.up_proj.forward(x)),
        )
    }
}

impl Llama {
    /// The model that `config` describes, with normal initial weights.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        let (width, inner) = (
            config.size(&["hidden_size"], Some(4096))?,
            config.size(&["intermediate_size"], Some(11008))?,
        );
        let heads = config.size(&["num_attention_heads"], Some(32))?;
        let sizes = Sizes {
            vocabulary: config.size(&["vocab_size"], Some(32000))?,
            positions: config.size(&["max_position_embeddings"], Some(2048))?,
            layers: config.layers(&["num_hidden_layers"], Some(32))?,
            groups: config.size(&["num_key_value_heads"], Some(heads))?,
            head: config.size(&["head_dim"], Some(width / heads))?,
        };
        let Sizes { vocabulary, groups, head, .. } = sizes;
        if !heads.is_multiple_of(groups) {
            return Err(config.error(
                "num_key_value_heads",
                format!("is {groups}, which does not divide {heads} heads"),
            ));
        }
        if head == 0 || head % 2 == 1 {
            return Err(config
                .error("head_dim", format!("is {head}, but rotary positions need an even size")));
        }
        let (epsilon, deviation) =
            (config.fraction("rms_norm_eps", 1e-6)?, config.or("initializer_range", 0.02)?);
        let (attention_bias, mlp_bias) =
            (config.or("attention_bias", false)?, config.or("mlp_bias", false)?);
        let (activation, dropout) =
            (config.activation("hidden_act", "silu")?, config.fraction("attention_dropout", 0.0)?);

        let mut embed_tokens = Embedding::new(rng, vocabulary, width, deviation);
        embed_tokens.padding_row =
            config.get("pad_token_id")?.map(|id: i64| id.rem_euclid(vocabulary as i64) as usize);
        let mut linear = |inputs, outputs, biased: bool| {
            Linear::from_weights(
                rng.normal([outputs, inputs], deviation),
                biased.then(|| Tensor::zeros([outputs])),
            )
        };
        let lm_head =
            (!config.or("tie_word_embeddings", false)?).then(|| linear(width, vocabulary, false));
        let layer = |_| {
            let [q_proj, k_proj, v_proj] =
                [heads, groups, groups].map(|n| linear(width, n * head, attention_bias));
            let o_proj = linear(heads * head, width, attention_bias);
            let [gate_proj, up_proj] = [(); 2].map(|()| linear(width, inner, mlp_bias));
            Layer {
                input_layernorm: RmsNorm::new(width, epsilon),
                self_attn: Attention { q_proj, k_proj, v_proj, o_proj, head, dropout },
                post_attention_layernorm: RmsNorm::new(width, epsilon),
                mlp: Mlp {
                    gate_proj,
                    up_proj,
                    down_proj: linear(inner, width, mlp_bias),
                    activation,
                },
            }
        };
        let (layers, norm) = ((0..sizes.layers).map(layer).collect(), RmsNorm::new(width, epsilon));
        Ok(Self {
            embed_tokens,
            layers,
            norm,
            lm_head,
            frequencies: frequencies(config, head)?,
            sizes,
        })
    }

    pub(crate) fn layout(&self, mesh: &Mesh) -> Layout {
        let tables = ["embed_tokens.weight", "lm_head.weight"];
        let rules = Rules::new(mesh)
            .vocabulary(&tables[..1 + usize::from(self.lm_head.is_some())])
            .split(&["layers.*.*.*_proj.weight"], &["tensor", "fsdp"])
            .split(
                &["layers.*.*.o_proj.weight", "layers.*.*.down_proj.weight"],
                &["fsdp", "tensor"],
            );
        rules.layout
    }

    pub(crate) fn stored(&self, path: &str) -> Stored {
        let name = if path.starts_with("lm_head") { path.into() } else { format!("model.{path}") };
        Stored {
            is_tied: path == "embed_tokens.weight" && self.lm_head.is_none(),
            ..Stored::whole(name)
        }
    }
}

/// Newer files keep all of these settings in `rope_parameters`; older ones have `rope_theta` at the
/// top and the rest in `rope_scaling`.
fn frequencies(config: &Config, head: usize) -> Result<Arc<[f32]>> {
    let is_older = config.get::<serde_json::Value>("rope_scaling")?.is_some();
    let key = |name: &str| {
        format!("{}.{name}", if is_older { "rope_scaling" } else { "rope_parameters" })
    };
    let positive = |key: &str, default: Option<f64>| match config.get(key)?.or(default) {
        Some(value) if value > 0.0 => Ok(value),
        _ => Err(config.error(key, "must be a positive number")),
    };
    config.only("rope_interleaved", false)?;
    for key in ["partial_rotary_factor".into(), key("partial_rotary_factor")] {
        if positive(&key, Some(1.0))? != 1.0 {
            return Err(config.unsupported(&key, positive(&key, None)?));
        }
    }
    let base =
        positive("rope_parameters.rope_theta", Some(positive("rope_theta", Some(10000.0))?))?;
    let plain = Rotary::frequencies(head, positive(&key("rope_theta"), Some(base))?)
        .into_iter()
        .map(f64::from);
    let setting = |name| positive(&key(name), None);
    let scaled: Vec<f64> = match &*config
        .or(&key("rope_type"), config.or(&key("type"), "default".to_owned())?)?
    {
        "default" => plain.collect(),
        "linear" => {
            setting("factor").map(|factor| plain.map(|frequency| frequency / factor).collect())?
        }
        "llama3" => {
            let (factor, trained) =
                (setting("factor")?, setting("original_max_position_embeddings")?);
            let (low, high) = (setting("low_freq_factor")?, setting("high_freq_factor")?);
            if high <= low {
                return Err(
                    config.error(&key("high_freq_factor"), "must be above `low_freq_factor`")
                );
            }
            // Long waves are stretched, short ones are kept, and those between are blended.
            let kept =
                |frequency: f64| ((trained * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
            plain
                .map(|frequency| frequency * (kept(frequency) + (1.0 - kept(frequency)) / factor))
                .collect()
        }
        other => return Err(config.unsupported(&key("rope_type"), other)),
    };
    Ok(scaled.into_iter().map(|frequency| frequency as f32).collect())
}
