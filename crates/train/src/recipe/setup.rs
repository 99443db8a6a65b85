//! From a recipe to the model, the data and the options that a trainer takes.

use std::path::Path;

use meshloom_checkpoint::Notes;
use meshloom_hub::{Config, Export, Repo, Tokenizer};
use meshloom_mesh::Mesh;
use meshloom_models::{LanguageModel, StackedLinear};
use meshloom_runtime::{Computation, Runtime};
use meshloom_tensor::Rng;

use super::batches::{FixedBatch, TokenBatches};
use super::{Batch, Dataset, ModelSource, Recipe, RecipeModel, builtin};
use crate::data::{Batches, Tokens, Vocabulary};
use crate::settings::{Settings, or_unset};
use crate::{Result, TrainOptions, Trainer};

const DROPOUT_KEYS: [&str; 4] = ["embd_pdrop", "attn_pdrop", "resid_pdrop", "attention_dropout"];

/// Settings of `config.json` that may change without changing the model.
const INCIDENTAL_KEYS: [&str; 7] = [
    "_name_or_path",
    "architectures",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "use_cache",
    "task_specific_params",
];

/// The step that `recipe` would run on `mesh`, captured and not compiled.
///
/// It needs only the model's `config.json`, allocates no tensor, and works on devices that do not
/// exist. The parameters are the inputs whose names start with `state.model.`.
pub fn capture_step(recipe: &Recipe, mesh: &Mesh) -> Result<Computation> {
    recipe.check()?;
    let recipe = Recipe { from_scratch: true, data: Dataset::Synthetic, ..recipe.clone() };
    let (model, origin) = Origin::open(&recipe)?;
    let batch = origin.data(&recipe, mesh)?.training_batch(0..recipe.batch)?;
    recipe.options().capture_step(&model, &batch, mesh)
}

impl Trainer {
    /// A run of the model and the data that `recipe` names. It also locks the folder of the export
    /// before it reads the data, and is otherwise [`with_model`](Self::with_model).
    pub fn new(recipe: Recipe, mesh: &Mesh) -> Result<Self> {
        recipe.check()?;
        let (model, origin) = Origin::open(&recipe)?;
        let mut options = recipe.options();
        options.model_settings = origin.model_settings();
        Runtime::current()?.check_same("the settings", &[recipe.from_scratch.into()])?;

        let mut export = None;
        let trainer = Self::open(model, options, mesh, recipe.settings(), || {
            export = origin.prepare_export(&recipe)?;
            origin.data(&recipe, mesh)
        })?;
        let Some(export) = export else { return Ok(trainer) };
        Ok(trainer.export_with(move |model| match model {
            RecipeModel::Language(model) => Ok(export.write(&**model, |path| model.stored(path))?),
            RecipeModel::StackedLinear(_) => {
                unreachable!("only a language model prepares an export")
            }
        }))
    }
}

/// What a recipe's model was made from.
enum Origin {
    Language { config: Config, repo: Option<Repo>, vocabulary: usize },
    StackedLinear { width: usize },
}

impl Origin {
    fn open(recipe: &Recipe) -> Result<(RecipeModel, Self)> {
        let repo = match recipe.model {
            ModelSource::StackedLinear { width } => {
                let model = RecipeModel::StackedLinear(StackedLinear::new(width));
                return Ok((model, Self::StackedLinear { width }));
            }
            ModelSource::BuiltIn => None,
            ModelSource::HuggingFace(ref name) => Some(Repo::open(name)?),
        };
        let config = match &repo {
            Some(repo) => repo.config()?,
            None => Config::parse(builtin::CONFIG, "the built-in model".as_ref())?,
        };
        // The export and the checkpoints keep the model's own rates of dropout.
        let mut adjusted = config.clone();
        if let Some(rate) = recipe.dropout {
            for key in DROPOUT_KEYS {
                adjusted.set(key, rate);
            }
        }
        let mut model = LanguageModel::new(&adjusted, &mut Rng::new(recipe.seed))?;
        model.check_length(recipe.seq)?;
        if let Some(repo) = &repo
            && !recipe.from_scratch
        {
            model = model.with_weights(repo)?;
        }
        let origin = Self::Language { config, repo, vocabulary: model.vocabulary() };
        Ok((RecipeModel::Language(model.into()), origin))
    }

    fn model_settings(&self) -> Notes {
        let Self::Language { config, .. } = self else { return Notes::new() };
        let essential = config.entries().filter(|(key, _)| !INCIDENTAL_KEYS.contains(key));
        essential.map(|(key, value)| (key.into(), value)).collect()
    }

    fn prepare_export(&self, recipe: &Recipe) -> Result<Option<Export>> {
        let (Some(folder), Self::Language { config, repo, .. }) = (&recipe.export, self) else {
            return Ok(None);
        };
        Ok(Some(Export::prepare(config, repo.as_ref(), folder)?))
    }

    fn data(&self, recipe: &Recipe, mesh: &Mesh) -> Result<Box<dyn Batches<Batch>>> {
        match self {
            Self::StackedLinear { width } => Ok(Box::new(FixedBatch::new(recipe, *width, mesh))),
            Self::Language { config, repo, vocabulary } => {
                let vocabulary = Vocabulary {
                    size: *vocabulary,
                    end_of_text: config.end_of_text()?.first().copied(),
                    tokenizer: &|| repo.as_ref().map_or(Ok(Tokenizer::bytes()), Repo::tokenizer),
                };
                let tokens = match &recipe.data {
                    Dataset::BuiltIn => {
                        Tokens::of_text("the built-in text", &builtin::text(), &vocabulary)?
                    }
                    Dataset::Synthetic => Tokens::synthetic(vocabulary.size),
                    Dataset::File(path) => Tokens::open(path, &vocabulary)?,
                };
                Ok(Box::new(TokenBatches::new(tokens, recipe)?))
            }
        }
    }
}

impl Recipe {
    pub(super) fn options(&self) -> TrainOptions {
        // Every field is named, so that a new one does not build until it has its place.
        let Self {
            batch,
            steps,
            seed,
            optimizer,
            rate,
            warmup,
            cosine,
            weight_decay,
            clip,
            dtype,
            rules,
            zero1,
            compiler,
            eval_every,
            eval_batches,
            checkpoint_dir,
            save_every,
            keep_last,
            resume,
            // These make the model and the data, and `settings` records them.
            model: _,
            from_scratch: _,
            dropout: _,
            data: _,
            order: _,
            seq: _,
            held_out: _,
            export: _,
        } = self.clone();
        TrainOptions {
            seed,
            optimizer,
            warmup,
            cosine,
            weight_decay,
            clip,
            dtype,
            rules,
            zero1,
            compiler,
            eval_every,
            eval_batches,
            checkpoint_dir,
            save_every,
            keep_last,
            resume,
            ..TrainOptions::new(batch, steps, rate)
        }
    }

    /// What checkpoints remember of the recipe beside its options. The data go by their contents.
    fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        settings.fixed("seq", self.seq);
        settings.fixed("order", format!("{:?}", self.order));
        settings.training("--model", model_name(&self.model));
        settings.training("--dropout", or_unset(self.dropout));
        settings.training("--held-out", self.held_out);
        settings.other("--from-scratch", self.from_scratch);
        settings.other("--export", or_unset(self.export.as_deref().map(Path::display)));
        settings
    }
}

fn model_name(model: &ModelSource) -> String {
    match model {
        ModelSource::BuiltIn => "the built-in model".into(),
        ModelSource::StackedLinear { .. } => "stacked-linear".into(),
        // A folder has one name here, however it is spelled. An id is no path.
        ModelSource::HuggingFace(name) => match Path::new(name).canonicalize() {
            Ok(folder) => folder.display().to_string(),
            Err(_) => name.clone(),
        },
    }
}
