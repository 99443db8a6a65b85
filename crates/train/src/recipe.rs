//! The settings of a training run.

use std::path::PathBuf;

use meshloom_ir::DType;
use meshloom_nn::Rate;
use meshloom_runtime::CompileOptions;
use meshloom_sharding::Spec;

use crate::data::Order;
use crate::{Error, Result};

/// Which model to train.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelSource {
    /// A small language model over bytes.
    BuiltIn,
    /// The id of a model on the Hugging Face Hub, or a folder.
    HuggingFace(String),
    /// The benchmark [`StackedLinear`](meshloom_models::StackedLinear), with its own fixed batch.
    StackedLinear {
        /// The width of its input.
        width: usize,
    },
}

/// What a language model is trained on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dataset {
    /// Generated sentences.
    BuiltIn,
    /// [`Tokens::synthetic`](crate::data::Tokens::synthetic).
    Synthetic,
    /// A file for [`Tokens::open`](crate::data::Tokens::open).
    File(PathBuf),
}

/// How gradients become updates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OptimizerKind {
    /// [`AdamW`](meshloom_nn::AdamW).
    AdamW,
    /// [`Sgd`](meshloom_nn::Sgd), without momentum.
    Sgd,
}

/// The settings of a training run. Start from [`new`](Self::new), and change its fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recipe {
    /// The model.
    pub model: ModelSource,
    /// Ignores the model's weights, and draws new ones.
    pub from_scratch: bool,
    /// The data.
    pub data: Dataset,
    /// The order of the rows.
    pub order: Order,
    /// The rows of a step, over all devices.
    pub batch: usize,
    /// The tokens of a row.
    pub seq: usize,
    /// The steps of the run, resumed ones included.
    pub steps: usize,
    /// Decides the initial weights, the order of the rows and the dropout masks.
    pub seed: u64,
    /// The optimizer.
    pub optimizer: OptimizerKind,
    /// The highest learning rate.
    pub rate: f64,
    /// The steps over which the rate rises to that.
    pub warmup: usize,
    /// Lets the rate fall to zero along half a cosine.
    pub cosine: bool,
    /// The weight decay of every parameter.
    pub weight_decay: f64,
    /// The limit on the gradients' global norm; 0 is none.
    pub clip: f64,
    /// Replaces the rates of dropout in the model's configuration.
    pub dropout: Option<f64>,
    /// The element type of activations and products. Weights and their updates stay `f32`.
    pub dtype: DType,
    /// Rules that override the layout of the parameters which they match.
    pub rules: Vec<(String, Spec)>,
    /// Splits the optimizer's state over the axis `data` too.
    pub zero1: bool,
    /// What the compiler is told.
    pub compiler: CompileOptions,
    /// The fraction of the data, at its end, that is kept out of training and only evaluated.
    pub held_out: f64,
    /// Evaluates the held-out rows after so many steps each time, besides the last; 0 is never.
    pub eval_every: usize,
    /// The most held-out batches that one evaluation reads.
    pub eval_batches: usize,
    /// Where checkpoints go.
    pub checkpoint_dir: Option<PathBuf>,
    /// Saves after so many steps each time, besides the last; 0 is never.
    pub save_every: usize,
    /// How many checkpoints are kept.
    pub keep_last: usize,
    /// Goes on from the newest good checkpoint, if there is one.
    pub resume: bool,
    /// Where the trained model goes, as a Hugging Face folder.
    pub export: Option<PathBuf>,
}

impl Recipe {
    /// Settings that suit `model`.
    pub fn new(model: ModelSource) -> Self {
        let usual = Self {
            model,
            from_scratch: false,
            data: Dataset::BuiltIn,
            order: Order::Shuffled,
            batch: 4,
            seq: 128,
            steps: 100,
            seed: 0,
            optimizer: OptimizerKind::AdamW,
            rate: 1e-4,
            warmup: 0,
            cosine: false,
            weight_decay: 0.01,
            clip: 1.0,
            dropout: None,
            dtype: DType::F32,
            rules: Vec::new(),
            zero1: false,
            compiler: CompileOptions::default(),
            held_out: 0.0,
            eval_every: 0,
            eval_batches: 16,
            checkpoint_dir: None,
            save_every: 0,
            keep_last: 3,
            resume: false,
            export: None,
        };
        match usual.model {
            ModelSource::HuggingFace(_) => usual,
            ModelSource::BuiltIn => Self { batch: 8, seq: 64, steps: 200, rate: 3e-3, ..usual },
            ModelSource::StackedLinear { .. } => Self {
                batch: 64,
                seq: 2,
                optimizer: OptimizerKind::Sgd,
                rate: 0.1,
                weight_decay: 0.0,
                clip: 0.0,
                ..usual
            },
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let require = |holds: bool, problem: &str| {
            holds.then_some(()).ok_or_else(|| Error::Setting(problem.into()))
        };
        let is_amount = |value: f64| value.is_finite() && value >= 0.0;
        let is_stacked = matches!(self.model, ModelSource::StackedLinear { .. });
        require(
            self.batch > 0 && self.seq > 0,
            "the batch and the sequence length must be at least 1",
        )?;
        require(
            self.batch.saturating_mul(self.seq) < 1 << 31,
            "a batch must have fewer than 2^31 tokens",
        )?;
        require(self.steps < 1 << 31, "a run must have fewer than 2^31 steps")?;
        require(is_amount(self.rate), "the learning rate must be a number from 0 up")?;
        require(is_amount(self.weight_decay), "the weight decay must be a number from 0 up")?;
        require(is_amount(self.clip), "the limit for clipping must be a number from 0 up")?;
        require(
            self.dropout.is_none_or(|rate| (0.0..1.0).contains(&rate)),
            "dropout must be from 0 to below 1",
        )?;
        require(matches!(self.dtype, DType::F32 | DType::BF16), "training takes f32 or bf16")?;
        require(
            self.checkpoint_dir.is_some() || !self.resume,
            "resuming needs a checkpoint folder",
        )?;
        require(
            self.checkpoint_dir.is_some() || self.save_every == 0,
            "saving needs a checkpoint folder",
        )?;
        require(
            self.held_out > 0.0 || self.eval_every == 0,
            "evaluating needs a held-out fraction",
        )?;
        require(self.eval_batches > 0, "an evaluation reads at least one batch")?;
        require(
            self.model != ModelSource::StackedLinear { width: 0 },
            "the width must be at least 1",
        )?;
        let needs_text =
            self.export.is_some() || self.held_out != 0.0 || matches!(self.data, Dataset::File(_));
        require(
            !(is_stacked && needs_text),
            "stacked-linear has one fixed batch, and no Hugging Face form",
        )
    }

    /// The settings that reach the step as data, which comparing programs would not show.
    pub(crate) fn fingerprint(&self) -> String {
        format!(
            "{:?}",
            (
                self.schedule(),
                self.steps,
                self.seed,
                self.from_scratch,
                self.save_every,
                self.eval_every
            )
        )
    }

    pub(crate) fn schedule(&self) -> Rate {
        let rate = if self.cosine {
            Rate::cosine(self.rate, self.steps)
        } else {
            Rate::constant(self.rate)
        };
        rate.with_warmup(self.warmup)
    }
}
