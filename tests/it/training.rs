//! Whole runs, against what PyTorch gets on one device.

use meshloom::checkpoint::Checkpoints;
use meshloom::prelude::*;
use meshloom::train::data::Order;
use meshloom::train::{
    Dataset, ModelSource, OptimizerKind, Recipe, StepReport, Trainer, capture_step,
};
use serde_json::Value;

use crate::support::*;

/// A fixture's runs, each with PyTorch's losses and gradient norms.
pub(crate) fn runs(model: &str) -> Vec<(Recipe, [Vec<f64>; 2])> {
    let runs: Vec<Value> =
        serde_json::from_slice(&std::fs::read(fixture(model).join("expected.json")).unwrap())
            .unwrap();
    let run = |run: &Value| {
        let number = |key: &str| run[key].as_f64().unwrap();
        let mut recipe =
            Recipe::new(ModelSource::HuggingFace(fixture(model).display().to_string()));
        let data = run["data"].as_str().unwrap_or("tokens.npy");
        recipe.data = Dataset::File(fixture(model).join(data));
        recipe.order = Order::Sequential;
        recipe.epochs = run["epochs"].as_u64().map(|epochs| epochs as usize);
        [recipe.batch, recipe.seq, recipe.steps] =
            ["batch", "seq", "steps"].map(|key| number(key) as usize);
        [recipe.rate, recipe.weight_decay, recipe.clip] =
            ["lr", "weight_decay", "clip"].map(number);
        recipe.optimizer =
            if run["optimizer"] == "sgd" { OptimizerKind::Sgd } else { OptimizerKind::AdamW };
        recipe.dropout = Some(0.0);
        (
            recipe,
            ["losses", "grad_norms"].map(|key| serde_json::from_value(run[key].clone()).unwrap()),
        )
    };
    runs.iter().map(run).collect()
}

pub(crate) fn reports(recipe: &Recipe, axes: &str) -> meshloom::train::Result<Vec<StepReport>> {
    let mut trainer = Trainer::new(recipe.clone(), &start(axes))?;
    let steps = std::iter::from_fn(|| trainer.step().transpose()).collect::<Result<_, _>>()?;
    assert_eq!(trainer.finish()?.traces, 1);
    Ok(steps)
}

/// The losses and the gradient norms.
pub(crate) fn train(recipe: &Recipe, axes: &str) -> [Vec<f64>; 2] {
    let steps = reports(recipe, axes).unwrap().into_iter();
    <(Vec<_>, Vec<_>)>::from_iter(
        steps.map(|step| (f64::from(step.loss), f64::from(step.grad_norm))),
    )
    .into()
}

fn gpt2(change: impl FnOnce(&mut Recipe)) -> Recipe {
    let mut recipe = runs("tiny-gpt2").remove(0).0;
    change(&mut recipe);
    recipe
}

#[test]
fn every_layout_gives_pytorchs_numbers() {
    for (recipe, expected) in [runs("tiny-gpt2"), runs("tiny-llama")].concat() {
        for axes in ["data=1", "fsdp=2,tensor=2", "data=3,sequence=2"] {
            assert_close(&train(&recipe, axes).concat(), &expected.concat(), 2e-5);
        }
    }
}

#[test]
fn recomputation_zero1_and_rules_change_nothing_and_bf16_little() {
    let (mut recipe, expected) = runs("tiny-llama").remove(0);
    (recipe.compiler.remat, recipe.zero1) = (true, true);
    recipe.rules.push(("layers.*.mlp.up_proj.weight".into(), spec![_, "other"]));
    assert_close(&train(&recipe, "data=2,other=2").concat(), &expected.concat(), 2e-5);
    recipe.dtype = DType::BF16;
    let rough = train(&recipe, "data=2,other=2").concat();
    assert_close(&rough, &expected.concat(), 2e-2);
    assert!((rough[0] - expected[0][0]).abs() > 1e-5);
}

#[test]
fn dropout_and_shuffling_do_not_depend_on_the_layout() {
    let mut recipe = gpt2(|recipe| {
        (recipe.dropout, recipe.order, recipe.steps) = (Some(0.2), Order::Shuffled, 3)
    });
    let expected = train(&recipe, "data=1").concat();
    recipe.compiler.remat = true;
    assert_close(&train(&recipe, "fsdp=3,tensor=2").concat(), &expected, 2e-5);
    recipe.dropout = Some(0.0);
    assert!((train(&recipe, "data=1")[0][0] - expected[0]).abs() > 1e-3);
}

#[test]
fn a_resumed_run_equals_an_unbroken_one() {
    let recipe = gpt2(|recipe| {
        (recipe.dropout, recipe.order, recipe.steps, recipe.warmup) = (None, Order::Shuffled, 6, 5)
    });
    let unbroken = train(&recipe, "data=2").map(|numbers| numbers[3..].to_vec());
    for (axes, tolerance) in [("data=2", 0.0), ("fsdp=4", 2e-5), ("data=1", 2e-5)] {
        let folder = tempfile::tempdir().unwrap();
        let mut recipe = recipe.clone();
        (recipe.checkpoint_dir, recipe.steps) = (Some(folder.path().into()), 3);
        train(&recipe, "data=2");
        assert_says(reports(&recipe, axes), &["step-00000003 is there already"]);
        (recipe.resume, recipe.steps) = (true, 6);
        assert_close(&train(&recipe, axes).concat(), &unbroken.concat(), tolerance);
        recipe.model = runs("tiny-llama")[0].0.model.clone();
        assert_says(reports(&recipe, axes), &["`config.hidden_size` was null, and is now 48"]);
    }
}

#[test]
fn a_loss_that_is_not_finite_stops_the_run_before_it_is_saved() {
    let folder = tempfile::tempdir().unwrap();
    let mut recipe = gpt2(|recipe| {
        (recipe.optimizer, recipe.rate, recipe.clip) = (OptimizerKind::Sgd, 1e30, 0.0)
    });
    (recipe.checkpoint_dir, recipe.save_every) = (Some(folder.path().into()), 1);
    assert_says(reports(&recipe, "data=2"), &["step 2 has loss"]);
    assert_eq!(Checkpoints::new(folder.path()).steps().unwrap(), [1]);
}

#[test]
fn an_update_that_is_not_finite_costs_no_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let mut recipe = gpt2(|recipe| recipe.steps = 1);
    recipe.checkpoint_dir = Some(folder.path().into());
    recipe.keep_last = 1;
    train(&recipe, "data=1");
    // The loss of the last step is from before its update, and so is finite.
    recipe.resume = true;
    recipe.steps = 2;
    recipe.rate = 1e39;
    assert_says(reports(&recipe, "fsdp=2"), &["not finite", "step-00000002"]);
    assert_eq!(Checkpoints::new(folder.path()).steps().unwrap(), [1]);
}

#[test]
fn a_failed_save_is_reported_at_the_next_step_and_finishing_tries_again() {
    let folder = tempfile::tempdir().unwrap();
    let run = folder.path().join("run");
    let mut recipe = gpt2(|recipe| recipe.steps = 100);
    recipe.checkpoint_dir = Some(run.clone());
    recipe.save_every = 50;
    recipe.batch = 1;
    let mut trainer = Trainer::new(recipe, &start("data=1")).unwrap();
    for _ in 0..49 {
        trainer.step().unwrap();
    }
    // A link to nowhere takes the checkpoint's name, so that the save fails at its last rename.
    let obstacle = run.join("step-00000050");
    std::os::unix::fs::symlink("nowhere", &obstacle).unwrap();
    trainer.step().unwrap();
    let error = loop {
        // The save fails in its own time, and this loop must not outrun it.
        std::thread::sleep(std::time::Duration::from_millis(200));
        match trainer.step() {
            Ok(step) => assert!(step.unwrap().step < 99, "only the next save would tell"),
            Err(error) => break error,
        }
    };
    assert!(error.is_failure() && error.to_string().contains("step-00000050"), "{error}");

    std::fs::remove_file(obstacle).unwrap();
    let done = trainer.steps_done() as u64;
    trainer.finish().unwrap();
    assert_eq!(Checkpoints::new(run).latest().unwrap().unwrap().step(), done);
}

#[test]
fn a_resume_lists_the_changed_settings_and_refuses_what_it_cannot_follow() {
    let folder = tempfile::tempdir().unwrap();
    let mut saved = gpt2(|recipe| recipe.steps = 1);
    saved.checkpoint_dir = Some(folder.path().into());
    train(&saved, "data=1");
    saved.resume = true;
    let resume = |change: fn(&mut Recipe)| {
        let mut recipe = saved.clone();
        change(&mut recipe);
        Trainer::new(recipe, &mesh("data=1")).map(|trainer| trainer.resumed().unwrap().clone())
    };

    let same = resume(|_| ()).unwrap();
    assert_eq!(same.path, folder.path().join("step-00000001"));
    assert!(same.step == 1 && same.changes.is_empty());

    let changed = resume(|recipe| {
        recipe.data = Dataset::Synthetic;
        recipe.batch = 3;
        recipe.warmup = 2;
        recipe.weight_decay = 0.5;
        recipe.clip = 7.0;
        recipe.dropout = None;
        recipe.dtype = DType::BF16;
        recipe.held_out = 0.1;
        recipe.steps = 9;
        recipe.compiler.remat = true;
    });
    let changes = changed.unwrap().changes;
    let flags = |affects_training: bool| {
        let changes = changes.iter().filter(|change| change.affects_training == affects_training);
        changes.map(|change| change.flag).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(
        flags(true),
        "--batch --clip --data --dropout --dtype --held-out --warmup --weight-decay"
    );
    assert_eq!(flags(false), "--remat --steps");

    assert_says(resume(|recipe| recipe.seq = 8), &["`--seq` was 16, and is now 8"]);
    assert_says(resume(|recipe| recipe.seed = 1), &["`--seed` was 0, and is now 1"]);
    assert_says(resume(|recipe| recipe.optimizer = OptimizerKind::Sgd), &["`--optimizer` was"]);
}

#[test]
fn a_run_that_the_first_release_saved_goes_on_with_the_same_losses() {
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("step-00000002");
    std::fs::create_dir(&copy).unwrap();
    for name in ["manifest-0.json", "shards-0.safetensors"] {
        std::fs::copy(fixture("run-0.1.0").join(name), copy.join(name)).unwrap();
    }
    let mut recipe = Recipe::new(ModelSource::StackedLinear { width: 4 });
    recipe.optimizer = OptimizerKind::AdamW;
    recipe.steps = 4;
    let [unbroken, _] = train(&recipe, "data=1");
    recipe.checkpoint_dir = Some(folder.path().into());
    recipe.resume = true;
    assert_close(&train(&recipe, "data=2")[0], &unbroken[2..], 1e-5);
}

#[test]
fn held_out_rows_give_the_loss_that_training_on_them_would() {
    // Of 124 windows the last 8 are held out, and with a rate of 0 the model stays as it is.
    let mut recipe =
        gpt2(|recipe| (recipe.rate, recipe.batch, recipe.steps, recipe.seq) = (0.0, 4, 31, 16));
    let all = train(&recipe, "data=1");
    (recipe.held_out, recipe.steps, recipe.eval_every) = (0.06, 3, 2);
    let held_out: Vec<_> = reports(&recipe, "fsdp=2")
        .unwrap()
        .iter()
        .map(|step| step.held_out_loss.map_or(0.0, f64::from))
        .collect();
    let expected = (all[0][29] + all[0][30]) / 2.0;
    assert_close(&held_out, &[0.0, expected, expected], 1e-5);
}

#[test]
fn bad_settings_are_refused_before_anything_is_allocated() {
    let refuses = |recipe: Recipe, axes, words: &[&str]| {
        assert_says(reports(&recipe, axes), words);
        assert_eq!(count(Metric::TransferToDeviceTime), 0);
    };
    refuses(gpt2(|recipe| recipe.seq = 33), "data=1", &["33 tokens", "32 positions"]);
    refuses(
        gpt2(|recipe| recipe.batch = 1000),
        "data=1",
        &["tokens.npy has", "one batch takes 16001"],
    );
    refuses(gpt2(|_| ()), "tenser=2", &["`tenser`", "did you mean `tensor`"]);
    refuses(gpt2(|recipe| recipe.rate = f64::NAN), "data=1", &["learning rate"]);
    if cfg!(target_os = "linux") {
        refuses(
            Recipe::new(ModelSource::StackedLinear { width: 1 << 18 }),
            "tensor=2",
            &["MiB of memory", "available"],
        );
    }
}

#[test]
fn a_step_is_captured_for_devices_and_weights_that_do_not_exist() {
    let folder = tempfile::tempdir().unwrap();
    let config = r#"{"model_type": "llama", "hidden_size": 16384, "num_hidden_layers": 2, "tie_word_embeddings": true}"#;
    std::fs::write(folder.path().join("config.json"), config).unwrap();
    let mesh =
        Mesh::new((0..1024).map(|id| Device::new("tpu", id)), [("fsdp", 128), ("tensor", 8)])
            .unwrap();
    let step = capture_step(
        &Recipe::new(ModelSource::HuggingFace(folder.path().display().to_string())),
        &mesh,
    )
    .unwrap();
    let at = step
        .names
        .iter()
        .position(|name| name == "state.model.layers.1.self_attn.q_proj.weight")
        .unwrap();
    assert_eq!(step.inputs[at].closed().padded_shape(&[16384, 16384]), [2048, 128]);
    assert!(step.aliases.contains(&(at, at)));
}
