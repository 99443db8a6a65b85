//! LoRA adapters on language models, and peft's folders for them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use meshloom_hub::{Stored, Weights};
use meshloom_ir::{DType, Literal};
use meshloom_mesh::suggest;
use meshloom_nn::{Linear, Lora};
use meshloom_sharding::spec;
use meshloom_tensor::{Layout, Rng, Tree};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::settings::{fraction, positive};
use crate::{Config, Error, Export, LanguageModel, Repo, Result};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";

/// Past this rank nothing is thin any more.
const MAX_RANK: usize = 1 << 14;

/// Settings of peft that change the mathematics, and must be off or empty.
const UNSUPPORTED: [&str; 10] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
];

/// The settings of new adapters. Start from [`new`](Self::new), and change its fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LoraOptions {
    /// The width between an adapter's two matrices.
    pub rank: usize,
    /// An adapter's output is scaled by this over the rank. It is 8 by default, as in peft.
    pub alpha: f64,
    /// The rate of dropout on an adapter's input.
    pub dropout: f64,
    /// The ends of the layers' names, such as `q_proj`. None is every linear layer but the head.
    pub targets: Vec<String>,
}

impl LoraOptions {
    /// Adapters of this rank on every linear layer but the head.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: 8.0, dropout: 0.0, targets: Vec::new() }
    }
}

/// A model's adapters as peft describes them: new ones, or those of a folder.
#[derive(Clone)]
pub struct Adapter {
    config: Config,
    source: Source,
}

#[derive(Clone)]
enum Source {
    New(LoraOptions),
    Stored(Weights),
}

/// What is read of `adapter_config.json`. The tensors tell which layers are adapted, and their ranks.
#[derive(Deserialize)]
struct PeftConfig {
    #[serde(deserialize_with = "positive")]
    lora_alpha: f64,
    #[serde(default, deserialize_with = "fraction")]
    lora_dropout: f64,
    #[serde(default)]
    use_rslora: bool,
}

/// A layer that can have an adapter.
pub(crate) struct Site<'a> {
    /// Its name in transformers.
    pub(crate) name: String,
    pub(crate) inputs: usize,
    pub(crate) outputs: usize,
    pub(crate) lora: &'a mut Option<Lora>,
}

impl<'a> Site<'a> {
    pub(crate) fn of(name: String, layer: &'a mut Linear) -> Self {
        Self { name, inputs: layer.inputs(), outputs: layer.outputs(), lora: &mut layer.lora }
    }
}

impl Adapter {
    /// New adapters for `model`, which peft is to find under the name `base_model`.
    pub fn new(options: &LoraOptions, model: &LanguageModel, base_model: &str) -> Result<Self> {
        if !(1..=MAX_RANK).contains(&options.rank) {
            return Err(Error::Input(format!("LoRA's rank must be from 1 to {MAX_RANK}")));
        }
        if !(options.alpha.is_finite() && options.alpha > 0.0) {
            return Err(Error::Input("LoRA's alpha must be a positive number".into()));
        }
        if !(0.0..1.0).contains(&options.dropout) {
            return Err(Error::Input("LoRA's dropout must be from 0 to below 1".into()));
        }
        let names: Vec<_> =
            model.clone().adapter_sites().into_iter().map(|site| site.name).collect();
        let kinds: BTreeSet<_> = names.iter().filter_map(|name| name.rsplit('.').next()).collect();
        let kinds: Vec<_> = kinds.into_iter().map(String::from).collect();
        let mut options = options.clone();
        if options.targets.is_empty() || options.targets == ["all-linear"] {
            options.targets.clone_from(&kinds);
        }
        for target in &options.targets {
            if !names.iter().any(|name| is_target(name, target)) {
                return Err(Error::Input(format!(
                    "the LoRA target `{target}` is none of the model's {}{}",
                    kinds.join(", "),
                    suggest(target, &kinds)
                )));
            }
        }
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "r": options.rank,
            "lora_alpha": options.alpha,
            "lora_dropout": options.dropout,
            "target_modules": options.targets,
            "fan_in_fan_out": model.stores_inputs_first(),
            "bias": "none",
            "inference_mode": true,
        });
        let config = Config::parse(&config.to_string(), CONFIG.as_ref())?;
        Ok(Self { config, source: Source::New(options) })
    }

    /// The adapters in a peft folder, or on the Hub.
    pub fn open(repo: &Repo) -> Result<Self> {
        let config = Config::read(&repo.get(CONFIG)?)?;
        config.refuse_unless("peft_type", "LORA")?;
        config.refuse_unless("bias", "none")?;
        for key in UNSUPPORTED {
            let off = match config.get(key)? {
                Some(Value::Array(_)) => json!([]),
                Some(Value::Object(_)) => json!({}),
                _ => json!(false),
            };
            config.refuse_unless(key, off)?;
        }
        // PiSSA and its like change the base model's weights too.
        if let Some(Value::String(method)) = config.get("init_lora_weights")?
            && !matches!(method.as_str(), "gaussian" | "eva" | "orthogonal")
        {
            config.refuse_unless("init_lora_weights", true)?;
        }
        Ok(Self { config, source: Source::Stored(Weights::from_file(&repo.get(WEIGHTS)?)?) })
    }

    /// Makes and locks a folder for [`LanguageModel::write_adapters_to`].
    pub fn prepare_export(&self, folder: &Path) -> Result<Export> {
        Export::prepare_adapter(&self.config, folder)
    }

    /// The rank of the layer called `name`, if it is adapted.
    fn rank_at(&self, name: &str) -> Option<usize> {
        match &self.source {
            Source::New(LoraOptions { rank, targets, .. }) => {
                targets.iter().any(|target| is_target(name, target)).then_some(*rank)
            }
            Source::Stored(weights) => {
                weights.shape(&stored(&format!("{name}.a")))?.first().copied()
            }
        }
    }
}

/// Adapters.
impl LanguageModel {
    /// This model with `adapter`'s matrices at `LAYER.lora.a` and `LAYER.lora.b`. New ones are drawn
    /// from `rng`. To train them alone, [freeze](Tree::freeze) the model first.
    ///
    /// `dropout` replaces the adapter's own rate.
    pub fn with_adapter(
        &self,
        adapter: &Adapter,
        dropout: Option<f64>,
        rng: &mut Rng,
    ) -> Result<Self> {
        let config: PeftConfig = adapter.config.deserialize()?;
        let mut model = self.clone();
        let mut adapters = BTreeMap::new();
        for Site { name, inputs, outputs, .. } in model.adapter_sites() {
            let Some(rank) = adapter.rank_at(&name) else { continue };
            let divisor = if config.use_rslora { (rank as f64).sqrt() } else { rank as f64 };
            let mut lora = Lora::new(rng, inputs, outputs, rank, config.lora_alpha / divisor);
            lora.dropout = dropout.unwrap_or(config.lora_dropout);
            adapters.insert(name, lora);
        }
        if let Source::Stored(weights) = &adapter.source {
            adapters = weights.load_with(&adapters, stored)?;
        }
        if adapters.is_empty() {
            return Err(Error::Input("the adapter has no tensors".into()));
        }
        for site in model.adapter_sites() {
            *site.lora = adapters.remove(&site.name);
        }
        Ok(model)
    }

    /// Writes the adapters alone, to a folder from [`Adapter::prepare_export`].
    pub fn write_adapters_to(&self, export: &Export) -> Result<()> {
        export.write(&self.clone().take_adapters(), stored)
    }

    /// Writes the model under its published names, with its adapters merged into the weights.
    pub fn write_to(&self, export: &Export) -> Result<()> {
        let mut base = self.clone();
        let adapters = base.take_adapters();
        let merge = |name: &str, weight| match name
            .strip_suffix(".weight")
            .and_then(|layer| adapters.get(layer))
        {
            Some(lora) => merged(weight, lora, self.stores_inputs_first()),
            None => Ok(weight),
        };
        export.write_with(&base, |path| base.stored(path), merge)
    }

    /// Removes the adapters, and gives them by their layers' names.
    fn take_adapters(&mut self) -> BTreeMap<String, Lora> {
        let sites = self.adapter_sites().into_iter();
        sites.filter_map(|site| Some((site.name, site.lora.take()?))).collect()
    }

    fn adapter_sites(&mut self) -> Vec<Site<'_>> {
        match self {
            Self::Gpt2(model) => model.adapter_sites(),
            Self::Llama(model) => model.adapter_sites(),
        }
    }

    fn stores_inputs_first(&self) -> bool {
        matches!(self, Self::Gpt2(_))
    }
}

/// Splits each adapter's inputs and outputs as its layer's are: the outputs over `tensor` and the
/// inputs over `fsdp`, and the other way round in the `narrowing` layers.
pub(crate) fn split_adapters(mut layout: Layout, model: &impl Tree, narrowing: &[&str]) -> Layout {
    let mut add = |layers: &str, a, b| {
        // A rule that matches nothing is an error.
        if model.matching(&format!("{layers}.lora.a")).is_ok() {
            let with_a = layout.clone().rule(format!("{layers}.lora.a"), a);
            layout = with_a.rule(format!("{layers}.lora.b"), b);
        }
    };
    add("**", spec![_, "fsdp"], spec!["tensor", _]);
    for layers in narrowing {
        add(layers, spec![_, "tensor"], spec!["fsdp", _]);
    }
    layout
}

fn is_target(name: &str, target: &str) -> bool {
    name.strip_suffix(target).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

/// Where peft keeps the matrix at `LAYER.a` or `LAYER.b`.
fn stored(path: &str) -> Stored {
    let (layer, matrix) = path.rsplit_once('.').unwrap_or_default();
    Stored::named(format!("base_model.model.{layer}.lora_{}.weight", matrix.to_uppercase()))
}

/// `weight` plus the adapter's update, in `f32`. The host computes it, so that only one merged
/// weight exists at a time, wherever the devices keep the three matrices.
fn merged(weight: Literal, lora: &Lora, inputs_first: bool) -> Result<Literal> {
    let floats = |data: Literal| -> Vec<f32> {
        data.convert(DType::F32).values().expect("it was converted").to_vec()
    };
    let a = floats(lora.a.gather()?);
    let b = floats(lora.b.gather()?);
    let [rank, inputs] = lora.a.dims();
    let outputs = lora.b.dim(0);
    let shape = weight.ty().shape.clone();
    let mut sum = floats(weight);
    for (output, weights_of_b) in b.chunks_exact(rank).enumerate() {
        let mut update = vec![0.0; inputs];
        for (from_b, row_of_a) in weights_of_b.iter().zip(a.chunks_exact(inputs)) {
            for (total, from_a) in update.iter_mut().zip(row_of_a) {
                *total += from_b * from_a;
            }
        }
        for (input, total) in update.into_iter().enumerate() {
            let place =
                if inputs_first { input * outputs + output } else { output * inputs + input };
            sum[place] += lora.scale as f32 * total;
        }
    }
    Ok(Literal::new(shape, &sum).expect("it has the weight's elements"))
}
