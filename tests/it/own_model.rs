//! A model that the crates do not know, through the loader, the trainer and the plan.

use std::ops::Range;
use std::path::Path;

use meshloom::checkpoint::{Checkpoints, TensorWriter};
use meshloom::compiler::Plan;
use meshloom::hub::Weights;
use meshloom::mesh::Target;
use meshloom::nn::{Embedding, Linear, ParameterGroup, Pass};
use meshloom::prelude::*;
use meshloom::runtime::Region;
use meshloom::train::data::{Batches, Examples, Order};
use meshloom::train::{Error, Loss, Model, OptimizerKind, Scores, TrainOptions, Trainer};

use crate::support::*;

const TOKENS: usize = 5;

/// Gives each token of a row one of three tags.
#[derive(Clone, Tree)]
struct Tagger {
    table: Embedding,
    blocks: Vec<Block>,
    head: Linear,
    dropout: f64,
}

#[derive(Clone, Tree)]
struct Block {
    up: Linear,
    down: Linear,
}

#[derive(Clone, Tree)]
struct Batch {
    ids: Tensor,
    tags: Tensor,
    lengths: Tensor,
}

impl Model for Tagger {
    type Batch = Batch;

    fn loss(&self, batch: &Batch, pass: &mut Pass) -> Loss {
        let mut x = self.table.forward(&batch.ids);
        for block in &self.blocks {
            let mixed = block.down.forward(&block.up.forward(&x).gelu());
            x = x + pass.dropout(mixed, self.dropout);
        }
        let logits = self.head.forward(&x);
        Loss::new(logits.cross_entropy(&batch.tags))
            .weighted(Tensor::arange(TOKENS).lt(batch.lengths.unsqueeze(1)))
            .metric("accuracy", logits.argmax(-1).eq(&batch.tags))
    }

    fn layout(&self, _mesh: &Mesh) -> Layout {
        Layout::new()
            .fsdp("fsdp")
            .rule("blocks.*.up.weight", spec!["tensor", "fsdp"])
            .rule("blocks.*.down.weight", spec!["fsdp", "tensor"])
    }
}

fn tagger(seed: u64, dropout: f64) -> Tagger {
    let rng = &mut Rng::new(seed);
    let table = Embedding::new(rng, 11, 6, 1.0);
    let block = |_| Block { up: Linear::new(rng, 6, 10), down: Linear::new(rng, 10, 6) };
    let blocks = (0..4).map(block).collect();
    Tagger { table, blocks, head: Linear::new(rng, 6, 3), dropout }
}

/// The number of an example decides its ids and its length, and an id decides its tag.
fn collate(examples: &[&usize]) -> Batch {
    let mut ids = Vec::new();
    let mut lengths = Vec::new();
    for &&example in examples {
        ids.extend((0..TOKENS).map(|token| ((example * 7 + token * token) % 11) as i32));
        lengths.push(1 + (example % TOKENS) as i32);
    }
    let tags: Vec<i32> = ids.iter().map(|id| id % 3).collect();
    let shape = [examples.len(), TOKENS];
    Batch {
        ids: Tensor::new(shape, &ids),
        tags: Tensor::new(shape, &tags),
        lengths: Tensor::new([examples.len()], &lengths),
    }
}

fn examples(training: Range<usize>, held_out: Range<usize>) -> impl Batches<Batch> {
    Examples::new(training.collect(), collate).held_out(held_out.collect())
}

fn options() -> TrainOptions {
    let mut options = TrainOptions::new(6, 4, 0.02);
    options.eval_every = 2;
    options.groups = vec![ParameterGroup::new("head.*").rate_scale(2.0)];
    options
}

fn trainer(options: TrainOptions, axes: &str) -> meshloom::train::Result<Trainer<Tagger>> {
    let mesh = start(axes);
    let model = tagger(0, 0.2).freeze("table.*")?;
    Trainer::with_model(model, examples(0..15, 15..28), options, &mesh)
}

fn numbers(scores: &Scores) -> [f64; 2] {
    [scores.loss.into(), scores.metrics["accuracy"].into()]
}

/// All that each step reports, and the weights after the last.
struct History {
    steps: Vec<Vec<f64>>,
    weights: Vec<f64>,
}

fn history(options: TrainOptions, axes: &str) -> History {
    let mut steps = Vec::new();
    let trained = trainer(options, axes).unwrap().run(|trainer, report| {
        let mut step = vec![report.grad_norm.into()];
        step.extend(numbers(trainer.training_scores().unwrap()));
        step.extend(trainer.held_out_scores().into_iter().flat_map(numbers));
        steps.push(step);
    });
    let trained = trained.unwrap();
    assert!(trained.is_complete && trained.summary.traces == 1);
    History { steps, weights: flat(&trained.model) }
}

#[test]
fn every_layout_trains_and_evaluates_as_one_device_does() {
    let alone = history(options(), "data=1");
    type Change = fn(&mut TrainOptions);
    let layouts: [(&str, Change); 7] = [
        ("data=4", |options| options.zero1 = true),
        ("fsdp=2,tensor=3", |options| options.compiler.remat = true),
        ("sequence=2,tensor=2", |_| ()),
        ("data=2", |options| options.compiler.pipeline.microbatches = 2),
        ("stage=2,tensor=2", |options| options.compiler.pipeline.microbatches = 4),
        ("stage=2,data=2", |options| {
            options.compiler.pipeline.microbatches = 3;
            options.compiler.pipeline.schedule =
                meshloom::pipeline::schedule_named("zero-bubble").unwrap();
        }),
        ("x=2,y=2", |options| options.compiler.auto = true),
    ];
    for (axes, change) in layouts {
        let mut options = options();
        change(&mut options);
        let sharded = history(options, axes);
        assert_close(&sharded.steps.concat(), &alone.steps.concat(), 2e-5);
        assert_close(&sharded.weights, &alone.weights, 1e-4);
    }
}

#[test]
fn scores_are_weighted_means_that_count_each_held_out_row_once() {
    start("x=1");
    let model = tagger(0, 0.0);
    let by_hand = |rows: Range<usize>| {
        let mut sums = [0.0; 2];
        let mut count = 0.0;
        for example in rows {
            let batch = collate(&[&example]);
            let mut x = model.table.forward(&batch.ids);
            for block in &model.blocks {
                x = &x + block.down.forward(&block.up.forward(&x).gelu());
            }
            let logits = model.head.forward(&x);
            let losses = values(&logits.cross_entropy(&batch.tags));
            let right = values(&logits.argmax(-1).eq(&batch.tags).cast(DType::F32));
            for token in 0..=example % TOKENS {
                sums[0] += losses[token];
                sums[1] += right[token];
                count += 1.0;
            }
        }
        sums.map(|sum| sum / count)
    };
    // Two batches and a row, and then fewer rows than there are microbatches.
    for held_out in [15..28, 15..17] {
        let data = Examples::new((0..15).collect(), collate)
            .held_out(held_out.clone().collect())
            .order(Order::Sequential, 0);
        let mut options = options();
        options.compiler.pipeline.microbatches = 3;
        let mut trainer =
            Trainer::with_model(model.clone(), data, options, &mesh("data=2")).unwrap();
        assert_close(&numbers(&trainer.evaluate().unwrap()), &by_hand(held_out), 1e-5);
        trainer.step().unwrap();
        assert_close(&numbers(trainer.training_scores().unwrap()), &by_hand(0..6), 1e-5);
    }
}

#[test]
fn a_run_resumes_on_another_mesh_and_names_what_has_changed() {
    let unbroken = history(options(), "data=1");
    let folder = tempfile::tempdir().unwrap();
    let mut saving = options();
    saving.checkpoint_dir = Some(folder.path().into());
    saving.model_settings.insert("tags".into(), "3".into());
    saving.steps = 2;
    history(saving.clone(), "fsdp=2,tensor=2");
    assert_says(trainer(saving.clone(), "data=1"), &["is there already"]);

    saving.resume = true;
    saving.steps = 4;
    let mut other = saving.clone();
    other.groups.clear();
    let data = examples(1..16, 16..28);
    let model = tagger(0, 0.2).freeze("table.*").unwrap();
    let changed = Trainer::with_model(model, data, other.clone(), &mesh("data=1")).unwrap();
    let changes = changed.resumed().unwrap().changes.iter();
    let serious: Vec<_> =
        changes.filter(|change| change.affects_training).map(|change| change.flag).collect();
    assert_eq!(serious, ["--data", "parameter groups"]);
    other.model_settings.insert("tags".into(), "4".into());
    assert_says(trainer(other, "data=1"), &["`config.tags` was 3, and is now 4"]);

    saving.compiler.pipeline.microbatches = 2;
    let resumed = history(saving, "stage=2");
    assert_close(&resumed.steps.concat(), &unbroken.steps[2..].concat(), 2e-5);
    assert_close(&resumed.weights, &unbroken.weights, 1e-4);
}

#[test]
fn a_signal_stops_the_run_after_a_step_that_is_saved() {
    let folder = tempfile::tempdir().unwrap();
    let mut options = options();
    options.checkpoint_dir = Some(folder.path().into());
    // The flag is the whole process's, so this needs a process to itself.
    if std::env::var_os("SIGNALS_ITSELF").is_none() {
        let output = std::process::Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "own_model::a_signal_stops_the_run_after_a_step_that_is_saved"])
            .env("SIGNALS_ITSELF", "1")
            .output()
            .unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(printed.contains("1 passed"), "{printed}");
        return;
    }
    let stopped = trainer(options, "data=1").unwrap().run(|_, report| {
        if report.step == 3 {
            signal_hook::low_level::raise(signal_hook::consts::SIGUSR1).unwrap();
        }
    });
    assert!(!stopped.unwrap().is_complete);
    assert!(folder.path().join("step-00000003").is_dir());
}

#[test]
fn frozen_weights_stay_and_take_no_state_and_groups_scale_the_step() {
    let one_step = |groups| {
        let mut options = options();
        options.optimizer = OptimizerKind::Sgd;
        options.groups = groups;
        let mut trainer = trainer(options, "data=2").unwrap();
        trainer.step().unwrap();
        let before = tagger(0, 0.2);
        assert_eq!(flat(&trainer.model().table), flat(&before.table));
        let moved = flat(&trainer.model().head).into_iter().zip(flat(&before.head));
        Vec::from_iter(moved.map(|(after, before)| after - before))
    };
    let doubled: Vec<_> = one_step(Vec::new()).iter().map(|step| 2.0 * step).collect();
    assert!(doubled.iter().any(|step| step.abs() > 1e-3));
    assert_close(&one_step(options().groups), &doubled, 1e-6);

    let memory = trainer(options(), "data=1").unwrap().memory();
    let trained = 4 * (4 * (70 + 66) + 21);
    assert_eq!([memory.frozen_bytes, memory.trained_bytes], [4 * 66, trained]);
    // Two moments, the rate and the count of steps.
    assert_eq!(memory.optimizer_bytes, 2 * trained + 8);
}

#[test]
fn the_plan_needs_no_devices_and_knows_what_is_frozen() {
    let devices = (0..4).map(|id| Device::new("tpu", id));
    let mesh = Mesh::new(devices, [("data", 2), ("tensor", 2)]).unwrap();
    let plan = |model: Tagger| {
        let step = options().capture_step(&model, &collate(&[&0; 6]), &mesh).unwrap();
        Plan::new(&step, &Target::cpu()).unwrap()
    };
    let full = plan(tagger(0, 0.0));
    let up = full.tensors.iter().find(|tensor| tensor.name == "state.model.blocks.0.up.weight");
    assert_eq!(up.unwrap().shard_bytes, 4 * 5 * 6);
    assert!(full.to_html().contains("all_reduce"));
    let frozen = plan(tagger(0, 0.0).freeze("blocks.**").unwrap());
    let moments = 2 * 4 * 4 * (30 + 10 + 30 + 6);
    assert!(frozen.estimate.peak_bytes + moments <= full.estimate.peak_bytes);
}

/// Has no rows from the seventh on.
struct Ending;

impl Batches<Batch> for Ending {
    fn training_batch(&self, rows: Range<usize>) -> meshloom::train::Result<Batch> {
        if rows.end > 6 {
            return Err(Error::Data("the stream has ended".into()));
        }
        Ok(collate(&vec![&0; rows.len()]))
    }
}

#[test]
fn a_failing_source_leaves_the_last_step_saved() {
    let folder = tempfile::tempdir().unwrap();
    let mut options = TrainOptions::new(3, 5, 0.1);
    options.checkpoint_dir = Some(folder.path().into());
    let trainer = Trainer::with_model(tagger(0, 0.0), Ending, options, &start("data=1")).unwrap();
    assert_says(trainer.run(|_, _| ()), &["the stream has ended"]);
    assert!(folder.path().join("step-00000002").is_dir());
}

/// Trains on three rows a step, in order, until `run` fails. Gives the steps that are saved.
fn saved_after_failure(data: impl Batches<Batch> + 'static, cause: &str) -> Vec<u64> {
    let folder = tempfile::tempdir().unwrap();
    let mut options = TrainOptions::new(3, 5, 0.1);
    options.checkpoint_dir = Some(folder.path().into());
    let trainer = Trainer::with_model(tagger(0, 0.0), data, options, &start("data=2")).unwrap();
    assert_says(trainer.run(|_, _| ()), &[cause]);
    Checkpoints::new(folder.path()).steps().unwrap()
}

/// Gives the batch that starts with example 9 the ids that `spoil` makes of its own.
fn spoiled(spoil: fn(&Tensor) -> Tensor, training: usize) -> impl Batches<Batch> {
    let collate = move |examples: &[&usize]| {
        let batch = collate(examples);
        let is_spoiled = examples.len() == 3 && *examples[0] == 9;
        if is_spoiled { Batch { ids: spoil(&batch.ids), ..batch } } else { batch }
    };
    let examples = Examples::new((0..training).collect(), collate).order(Order::Sequential, 0);
    examples.held_out(vec![9, 10, 11])
}

#[test]
fn a_faulty_tensor_in_a_batch_or_an_evaluation_leaves_the_last_step_saved() {
    let ragged = |_: &Tensor| Tensor::invalid("a row is too short");
    assert_eq!(saved_after_failure(spoiled(ragged, 15), "a row is too short"), [3]);

    let unreadable = |ids: &Tensor| {
        Tensor::deferred(ids.ty().clone(), |_: &Region, _: &mut [u8]| {
            Err(meshloom::runtime::Error::Data("the disk is gone".into()))
        })
    };
    assert_eq!(saved_after_failure(spoiled(unreadable, 15), "the disk is gone"), [3]);
    // Only the held-out rows are bad, and they are first read after the last step.
    assert_eq!(saved_after_failure(spoiled(unreadable, 9), "the disk is gone"), [5]);
}

#[test]
fn mistakes_in_the_data_and_the_loss_are_named() {
    let mesh = start("data=1");
    let short = |examples: &[&usize]| Batch { lengths: ints([1]), ..collate(examples) };
    let data = Examples::new(vec![0], short);
    let plain = || TrainOptions::new(6, 1, 0.1);
    assert_says(
        Trainer::with_model(tagger(0, 0.0), data, plain(), &mesh),
        &["6 rows", "`lengths` is i32[1]"],
    );
    assert_says(
        Trainer::with_model(tagger(0, 0.0), examples(0..0, 0..0), plain(), &mesh),
        &["no examples"],
    );
    assert_says(
        Trainer::with_model(tagger(0, 0.0), Ending, options(), &mesh),
        &["needs held-out rows"],
    );
    assert_says(trainer(plain(), "expert=2"), &["nothing would use the mesh axis `expert`"]);
    assert_says(Loss::new(iota([2]).mean(..)).eval(), &["own_model.rs", "a loss for each row"]);
    assert_says(Loss::new(iota([2])).metric("hits", iota([3])).eval(), &["`hits`", "[3]", "[2]"]);
}

fn write(path: &Path, tensors: &[(String, Tensor)]) {
    let header = tensors.iter().map(|(name, tensor)| (name.clone(), tensor.ty().clone()));
    let mut writer = TensorWriter::create(path, header.collect()).unwrap();
    for (_, tensor) in tensors {
        writer.write(&tensor.to_literal().unwrap()).unwrap();
    }
    writer.finish().unwrap();
}

#[test]
fn the_loader_renames_and_transposes_and_names_all_that_does_not_fit() {
    let mesh = start("fsdp=2,tensor=3");
    let published = tagger(1, 0.0).map(|tensor| tensor.cast(DType::BF16));
    let mut stored = vec![("decoder.bias".to_owned(), iota([4]))];
    for (path, tensor) in published.named_tensors() {
        let is_transposed = path.ends_with("up.weight");
        let tensor = if is_transposed { tensor.transpose(0, 1) } else { tensor.clone() };
        if !path.starts_with("head.") {
            stored.push((path.replace("blocks.", "encoder.layer."), tensor));
        }
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    write(file.path(), &stored);
    let model = tagger(0, 0.0).freeze("table.*").unwrap();
    let weights = Weights::from_file(file.path()).unwrap();

    assert_says(
        weights.load(&model),
        &["`blocks.0.up.weight` is missing", "10 more are missing", "17 tensors are left over"],
    );
    let weights = weights.rename("encoder.layer.", "blocks.");
    assert_says(
        weights.load(&model),
        &[
            "`head.bias` is missing",
            "`encoder.layer.3.up.weight` is bf16[6,10], but should be floats of shape [10, 6]",
            "`decoder.bias` is left over",
        ],
    );
    assert_says(
        weights.clone().rename(".1.", ".0.").load(&model),
        &["are both renamed to `blocks.0."],
    );
    assert_says(
        weights.clone().transpose("bloks.**").load(&model),
        &["`bloks.**` matches no tensor"],
    );

    let weights = weights.transpose("**.up.weight").keep_initial("head.*").ignore("decoder.*");
    let loaded = weights.load(&model).unwrap().shard(&mesh, &model.layout(&mesh)).unwrap();
    assert_eq!(flat(&loaded), flat(&Tagger { head: model.head.clone(), ..published }));
    assert_eq!(loaded.trainable(), model.trainable());
    assert!(loaded.tensors().iter().all(|tensor| tensor.dtype() == DType::F32));
}
