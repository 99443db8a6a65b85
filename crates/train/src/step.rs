//! The training step: forward, backward and update as one function.

use meshloom_capture::{CaptureOptions, Compiled, CompiledMut, compile, compile_mut};
use meshloom_ir::DType;
use meshloom_mesh::Mesh;
use meshloom_models::{Config, LanguageModel, Repo, StackedLinear};
use meshloom_nn::{AdamW, Pass, Sgd, clip_by_norm, global_norm};
use meshloom_runtime::Computation;
use meshloom_tensor::{Key, Rng, Tensor, Tree, forward_batched, value_and_grad_batched};

use crate::feed::Feed;
use crate::{Error, ModelSource, OptimizerKind, Recipe, Result, builtin, layout};

const DROPOUT_KEYS: [&str; 4] = ["embd_pdrop", "attn_pdrop", "resid_pdrop", "attention_dropout"];

/// The step that `recipe` would run on `mesh`, captured and not compiled.
///
/// It needs only the model's `config.json`, allocates no tensor, and works on devices that do not
/// exist. The parameters are the inputs whose names start with `state.model.`.
pub fn capture_step(recipe: &Recipe, mesh: &Mesh) -> Result<Computation> {
    recipe.check()?;
    let (model, _) = Model::new(&Recipe { from_scratch: true, ..recipe.clone() })?;
    let batch = Feed::placeholder(recipe, mesh, &model)?.training_batch(0);
    let state = State::new(recipe, mesh, &model)?;
    Ok(training_step(recipe, mesh)
        .computation(&state, &Input { batch, rate: Tensor::scalar(0f32) })?)
}

#[derive(Clone, Tree)]
pub(crate) enum Model {
    Language(Box<LanguageModel>),
    Stacked(StackedLinear),
}

/// Where a language model came from.
pub(crate) struct Provenance {
    pub(crate) config: Config,
    pub(crate) repo: Option<Repo>,
}

/// All that a step changes, and so all that a checkpoint holds.
#[derive(Clone, Tree)]
pub(crate) struct State {
    pub(crate) model: Model,
    optimizer: Optimizer,
    key: Key,
}

#[derive(Clone, Tree)]
enum Optimizer {
    AdamW(AdamW<Model>),
    Sgd(Sgd<Model>),
}

#[derive(Clone, Tree)]
pub(crate) struct Batch {
    pub(crate) inputs: Tensor,
    pub(crate) targets: Tensor,
}

#[derive(Clone, Tree)]
pub(crate) struct Input {
    pub(crate) batch: Batch,
    pub(crate) rate: Tensor,
}

/// Gives the loss before the update, and the gradients' norm before clipping.
pub(crate) type Step = CompiledMut<State, Input, (Tensor, Tensor)>;
/// Gives the losses of a batch's tokens.
pub(crate) type Evaluation = Compiled<(Model, Batch), Tensor>;

pub(crate) fn training_step(recipe: &Recipe, mesh: &Mesh) -> Step {
    let Recipe { dtype, clip, .. } = *recipe;
    let step = compile_mut(move |state: &mut State, input: &Input| {
        let key = state.key.split();
        let (loss, mut gradients) =
            value_and_grad_batched(&state.model, &input.batch, |model, batch| {
                let (losses, counted) = model.losses(batch, &mut Pass::training(dtype, &key));
                (losses.sum(..), counted.cast(DType::F32).sum(..))
            });
        let norm = global_norm(&gradients);
        if clip > 0.0 {
            gradients = clip_by_norm(&gradients, &norm, clip);
        }
        state.optimizer.update(&mut state.model, &gradients, &input.rate);
        (loss, norm)
    });
    step.with(options(recipe, mesh))
}

pub(crate) fn evaluation(recipe: &Recipe, mesh: &Mesh) -> Evaluation {
    let dtype = recipe.dtype;
    let losses =
        move |model: &Model, batch: &Batch| model.losses(batch, &mut Pass::inference(dtype)).0;
    compile(move |(model, batch): &(Model, Batch)| forward_batched(model, batch, losses).mean(..))
        .with(options(recipe, mesh))
}

fn options(recipe: &Recipe, mesh: &Mesh) -> CaptureOptions {
    let mut compiler = recipe.compiler.clone();
    compiler.pipeline.axis =
        compiler.pipeline.axis.or(mesh.find_axis("stage").ok().map(|_| "stage".into()));
    CaptureOptions::new().full_graph().mesh(mesh).compiler(compiler)
}

impl Model {
    pub(crate) fn new(recipe: &Recipe) -> Result<(Self, Option<Provenance>)> {
        let (config, repo) = match &recipe.model {
            ModelSource::StackedLinear { width } => {
                return Ok((Self::Stacked(StackedLinear::new(*width)), None));
            }
            ModelSource::BuiltIn => {
                (Config::parse(builtin::CONFIG, "the built-in model".as_ref())?, None)
            }
            ModelSource::HuggingFace(name) => {
                Repo::open(name).and_then(|repo| Ok((repo.config()?, Some(repo))))?
            }
        };
        let mut adjusted = config.clone();
        recipe
            .dropout
            .iter()
            .for_each(|&rate| DROPOUT_KEYS.iter().for_each(|key| adjusted.set(key, rate)));
        let mut model = LanguageModel::new(&adjusted, &mut Rng::new(recipe.seed))?;
        model.check_length(recipe.seq)?;
        if let Some(repo) = repo.as_ref().filter(|_| !recipe.from_scratch) {
            model = model.with_weights(repo)?;
        }
        Ok((Self::Language(model.into()), Some(Provenance { config, repo })))
    }

    /// The loss of each token, and which tokens count.
    fn losses(&self, batch: &Batch, pass: &mut Pass) -> (Tensor, Tensor) {
        match self {
            Self::Language(model) => {
                let logits = model.head(&model.hidden(&batch.inputs, pass));
                (logits.cross_entropy(&batch.targets), batch.targets.ge(0))
            }
            Self::Stacked(model) => {
                let outputs = model.forward(&batch.inputs.cast(pass.dtype())).cast(DType::F32);
                let losses = (outputs - &batch.targets).square().mean(-1);
                (losses.clone(), losses.ge(0))
            }
        }
    }
}

impl State {
    pub(crate) fn new(recipe: &Recipe, mesh: &Mesh, model: &Model) -> Result<Self> {
        let usual = match model {
            Model::Language(model) => model.layout(mesh),
            Model::Stacked(model) => model.layout(mesh),
        };
        let model = model.shard(mesh, &layout::of_parameters(recipe, mesh, usual)?)?;
        if recipe.zero1 && mesh.find_axis("data").is_err() {
            return Err(Error::Setting(format!(
                "ZeRO-1 splits over the axis `data`, which `{mesh}` lacks"
            )));
        }
        let optimizer = match recipe.optimizer {
            OptimizerKind::AdamW => {
                let mut adam = AdamW::new(&model, recipe.rate);
                adam.weight_decay = recipe.weight_decay;
                Optimizer::AdamW(if recipe.zero1 { adam.zero1(mesh, "data") } else { adam })
            }
            OptimizerKind::Sgd => {
                let mut sgd = Sgd::for_model(&model, recipe.rate);
                sgd.weight_decay = recipe.weight_decay;
                Optimizer::Sgd(sgd)
            }
        };
        Ok(Self { model, optimizer, key: Key::new(recipe.seed) })
    }
}

impl Optimizer {
    fn update(&mut self, model: &mut Model, gradients: &Model, rate: &Tensor) {
        match self {
            Self::AdamW(adam) => {
                adam.rate = rate.clone();
                adam.update(model, gradients);
            }
            Self::Sgd(sgd) => {
                sgd.rate = rate.clone();
                sgd.update(model, gradients);
            }
        }
    }
}
