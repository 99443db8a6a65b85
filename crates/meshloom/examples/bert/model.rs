//! BERT's encoder, with a head that fills in masked tokens and one that classifies a text.

use meshloom::hub::{self, Repo, Weights};
use meshloom::nn::{Activation, Embedding, LayerNorm, Linear, Pass};
use meshloom::prelude::*;
use meshloom::tensor::Attention;
use meshloom::train::{Loss, Model};

/// The part of `config.json` that the model needs.
#[derive(serde::Deserialize)]
pub(crate) struct BertConfig {
    vocab_size: usize,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    hidden_act: Activation,
    layer_norm_eps: f64,
    hidden_dropout_prob: f64,
    attention_probs_dropout_prob: f64,
    initializer_range: f64,
}

/// Rows of tokens, padded to one length.
#[derive(Clone, Tree)]
pub(crate) struct Tokens {
    /// `[rows, tokens]`.
    pub(crate) ids: Tensor,
    /// Likewise, and false for padding.
    pub(crate) mask: Tensor,
}

#[derive(Clone, Tree)]
pub(crate) struct Batch {
    pub(crate) tokens: Tokens,
    /// The class of each row.
    pub(crate) labels: Tensor,
}

#[derive(Clone, Tree)]
struct Bert {
    embeddings: Embeddings,
    layers: Vec<Layer>,
}

#[derive(Clone, Tree)]
struct Embeddings {
    word_embeddings: Embedding,
    position_embeddings: Embedding,
    token_type_embeddings: Embedding,
    norm: LayerNorm,
    dropout: f64,
}

#[derive(Clone, Tree)]
struct Layer {
    query: Linear,
    key: Linear,
    value: Linear,
    attention_output: Residual,
    intermediate: Linear,
    output: Residual,
    heads: usize,
    attention_dropout: f64,
    activation: Activation,
}

/// The end of each half of a layer: a projection, dropout, the residual sum and a norm.
#[derive(Clone, Tree)]
struct Residual {
    dense: Linear,
    norm: LayerNorm,
    dropout: f64,
}

/// BERT as it was pretrained. Its output layer is the table of word embeddings.
#[derive(Clone, Tree)]
pub(crate) struct MaskedLm {
    bert: Bert,
    dense: Linear,
    activation: Activation,
    norm: LayerNorm,
    bias: Tensor,
}

/// BERT with a new layer on the pooled state of each row's first token.
#[derive(Clone, Tree)]
pub(crate) struct Classifier {
    bert: Bert,
    pooler: Linear,
    classifier: Linear,
    dropout: f64,
}

impl Bert {
    fn new(config: &BertConfig, rng: &mut Rng) -> Self {
        let mut table =
            |rows| Embedding::new(rng, rows, config.hidden_size, config.initializer_range);
        let embeddings = Embeddings {
            word_embeddings: table(config.vocab_size),
            position_embeddings: table(config.max_position_embeddings),
            token_type_embeddings: table(config.type_vocab_size),
            norm: LayerNorm::new(config.hidden_size, config.layer_norm_eps),
            dropout: config.hidden_dropout_prob,
        };
        let layers = (0..config.num_hidden_layers).map(|_| Layer::new(config, rng)).collect();
        Self { embeddings, layers }
    }

    /// The last layer's states, `[rows, tokens, width]`.
    fn forward(&self, tokens: &Tokens, pass: &mut Pass) -> Tensor {
        let mut x = self.embeddings.forward(&tokens.ids, pass);
        for layer in &self.layers {
            x = layer.forward(&x, &tokens.mask, pass);
        }
        x
    }
}

impl Embeddings {
    fn forward(&self, ids: &Tensor, pass: &mut Pass) -> Tensor {
        let words = self.word_embeddings.forward(ids);
        let positions = self.position_embeddings.forward(&Tensor::arange(ids.dim(1)));
        // Each row is one text, so all of its tokens are of the first type.
        let token_type = self.token_type_embeddings.weight.slice(0, 0..1);
        let x = self.norm.forward(&(words + positions + token_type).cast(pass.dtype()));
        pass.dropout(x, self.dropout)
    }
}

impl Layer {
    fn new(config: &BertConfig, rng: &mut Rng) -> Self {
        let width = config.hidden_size;
        Self {
            query: Linear::new(rng, width, width),
            key: Linear::new(rng, width, width),
            value: Linear::new(rng, width, width),
            attention_output: Residual::new(config, width, rng),
            intermediate: Linear::new(rng, width, config.intermediate_size),
            output: Residual::new(config, config.intermediate_size, rng),
            heads: config.num_attention_heads,
            attention_dropout: config.attention_probs_dropout_prob,
            activation: config.hidden_act,
        }
    }

    fn forward(&self, x: &Tensor, mask: &Tensor, pass: &mut Pass) -> Tensor {
        let [rows, tokens, _] = x.dims();
        let by_head = [rows, tokens, self.heads, Tensor::INFER];
        let queries = self.query.forward(x).reshape(by_head);
        let keys = self.key.forward(x).reshape(by_head);
        let values = self.value.forward(x).reshape(by_head);

        let mut attention = Attention::new().key_mask(mask);
        if let Some(key) = pass.next_key() {
            attention = attention.dropout(self.attention_dropout, &key);
        }
        let attended = attention.apply(&queries, &keys, &values).flatten_from(2);
        let x = self.attention_output.forward(&attended, x, pass);
        let hidden = self.activation.forward(&self.intermediate.forward(&x));
        self.output.forward(&hidden, &x, pass)
    }
}

impl Residual {
    fn new(config: &BertConfig, inputs: usize, rng: &mut Rng) -> Self {
        Self {
            dense: Linear::new(rng, inputs, config.hidden_size),
            norm: LayerNorm::new(config.hidden_size, config.layer_norm_eps),
            dropout: config.hidden_dropout_prob,
        }
    }

    fn forward(&self, x: &Tensor, residual: &Tensor, pass: &mut Pass) -> Tensor {
        let x = pass.dropout(self.dense.forward(x), self.dropout);
        self.norm.forward(&(x + residual))
    }
}

impl MaskedLm {
    pub(crate) fn pretrained(repo: &Repo) -> hub::Result<Self> {
        let config: BertConfig = repo.config()?.deserialize()?;
        let rng = &mut Rng::new(0);
        let width = config.hidden_size;
        let model = Self {
            bert: Bert::new(&config, rng),
            dense: Linear::new(rng, width, width),
            activation: config.hidden_act,
            norm: LayerNorm::new(width, config.layer_norm_eps),
            bias: Tensor::zeros([config.vocab_size]),
        };
        weights(repo)?
            .rename("cls.predictions.transform.", "")
            .rename("cls.predictions.bias", "bias")
            .ignore("bert.pooler.**")
            .ignore("cls.**")
            .load(&model)
    }

    /// `[rows, tokens, vocabulary]`.
    pub(crate) fn logits(&self, tokens: &Tokens) -> Tensor {
        let x = self.bert.forward(tokens, &mut Pass::inference(DType::F32));
        let x = self.norm.forward(&self.activation.forward(&self.dense.forward(&x)));
        self.bert.embeddings.word_embeddings.attend(&x) + &self.bias
    }
}

impl Classifier {
    pub(crate) fn new(config: &BertConfig, classes: usize) -> Self {
        let rng = &mut Rng::new(0);
        let width = config.hidden_size;
        Self {
            bert: Bert::new(config, rng),
            pooler: Linear::new(rng, width, width),
            classifier: Linear::new(rng, width, classes),
            dropout: config.hidden_dropout_prob,
        }
    }

    pub(crate) fn pretrained(repo: &Repo, classes: usize) -> hub::Result<Self> {
        let model = Self::new(&repo.config()?.deserialize()?, classes);
        weights(repo)?
            .rename("bert.pooler.dense.", "pooler.")
            .ignore("cls.**")
            .keep_initial("classifier.*")
            .load(&model)
    }

    /// `[rows, classes]`.
    pub(crate) fn logits(&self, tokens: &Tokens, pass: &mut Pass) -> Tensor {
        let first_token = self.bert.forward(tokens, pass).slice(1, 0..1).squeeze(1);
        let pooled = self.pooler.forward(&first_token).tanh();
        self.classifier.forward(&pass.dropout(pooled, self.dropout))
    }
}

impl Model for Classifier {
    type Batch = Batch;

    fn loss(&self, batch: &Batch, pass: &mut Pass) -> Loss {
        let logits = self.logits(&batch.tokens, pass);
        Loss::new(logits.cross_entropy(&batch.labels))
            .metric("accuracy", logits.argmax(-1).eq(&batch.labels))
    }

    /// Megatron's tensor parallelism: each half of a layer splits its outputs, and then its inputs.
    fn layout(&self, _mesh: &Mesh) -> Layout {
        let mut layout = Layout::new().fsdp("fsdp");
        for name in ["query", "key", "value", "intermediate"] {
            layout = layout
                .rule(format!("bert.layers.*.{name}.weight"), spec!["tensor", "fsdp"])
                .rule(format!("bert.layers.*.{name}.bias"), spec!["tensor"]);
        }
        layout.rule("bert.layers.*.*output.dense.weight", spec!["fsdp", "tensor"])
    }
}

/// The published tensors, with the encoder's under the paths of [`Bert`].
fn weights(repo: &Repo) -> hub::Result<Weights> {
    repo.config()?.refuse_unless("position_embedding_type", "absolute")?;
    Ok(Weights::open(repo)?
        .rename("encoder.layer.", "layers.")
        .rename("attention.self.", "")
        .rename("attention.output.", "attention_output.")
        .rename("intermediate.dense.", "intermediate.")
        // The first BERT checkpoints have TensorFlow's names for a norm's scale and shift.
        .rename("LayerNorm.gamma", "LayerNorm.weight")
        .rename("LayerNorm.beta", "LayerNorm.bias")
        .rename("LayerNorm.", "norm.")
        .ignore("**.position_ids"))
}
