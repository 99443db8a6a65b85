//! Llama's relatives, adapters and chat data, against transformers and peft on one device.

use std::path::Path;

use meshloom::models::{LanguageModel, LoraOptions, Repo};
use meshloom::prelude::*;
use meshloom::train::{Dataset, ModelSource, Recipe, Trainer};

use crate::support::*;
use crate::training::{reports, runs, train};

/// Checks a run on a mesh, and in a pipeline.
#[track_caller]
fn assert_trains_as_expected(mut recipe: Recipe, expected: &[Vec<f64>; 2]) {
    assert_close(&train(&recipe, "fsdp=2,sequence=2,tensor=2").concat(), &expected.concat(), 5e-5);
    recipe.compiler.pipeline.microbatches = 3;
    assert_close(&train(&recipe, "stage=2").concat(), &expected.concat(), 5e-5);
}

fn folder_as_model(folder: &Path) -> ModelSource {
    ModelSource::HuggingFace(folder.display().to_string())
}

#[test]
fn each_architecture_gives_the_numbers_of_transformers() {
    for name in ["qwen2", "qwen3", "mistral", "gemma2", "gemma3"] {
        let (recipe, expected) = runs(&format!("tiny-{name}")).remove(0);
        assert_trains_as_expected(recipe, &expected);
    }
}

#[test]
fn adapters_and_frozen_weights_give_the_numbers_of_peft() {
    let [(mut adapted, of_adapters), (mut frozen, of_frozen)] =
        runs("tiny-adapted").try_into().unwrap();
    adapted.adapter = Some(fixture("tiny-adapted").join("adapter").display().to_string());
    assert_trains_as_expected(adapted, &of_adapters);
    frozen.freeze = ["embed_tokens.weight", "layers.0.**"].map(String::from).into();
    frozen.no_decay = vec!["**norm.weight".into()];
    assert_trains_as_expected(frozen, &of_frozen);
}

#[test]
fn conversations_and_pairs_count_the_same_tokens_packed_or_not() {
    for (index, (mut recipe, expected)) in runs("tiny-chat").into_iter().enumerate() {
        recipe.pack = index % 2 == 1;
        assert_trains_as_expected(recipe, &expected);
    }
}

#[test]
fn other_spellings_of_conversations_are_the_same_data() {
    let folder = tempfile::tempdir().unwrap();
    let (mut recipe, [losses, _]) = runs("tiny-chat").remove(1);
    recipe.pack = true;
    recipe.epochs = Some(1);
    let mut first_loss = |path: &Path| {
        recipe.data = Dataset::File(path.into());
        train(&recipe, "data=1")[0][0]
    };
    let file = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name)
    };
    let lines = std::fs::read_to_string(fixture("tiny-chat").join("messages.jsonl")).unwrap();
    let renames = [
        ("messages", "conversations"),
        ("role", "from"),
        ("content", "value"),
        ("user", "human"),
        ("assistant", "gpt"),
    ];
    let renamed = renames.iter().fold(lines, |text, (from, to)| text.replace(from, to));
    assert_close(&[first_loss(&file("renamed.jsonl", &renamed))], &losses[..1], 5e-5);
    assert_close(&[first_loss(&fixture("tiny-chat").join("messages.parquet"))], &losses[..1], 5e-5);

    let messages = r#"{"messages": [{"role": "user", "content": "Add.\n\n1 2"}, {"role": "assistant", "content": "3"}]}"#;
    let table = file("tasks.csv", "instruction,input,output\nAdd.,1 2,3");
    assert_eq!(first_loss(&table), first_loss(&file("tasks.jsonl", messages)));
}

#[test]
fn each_epoch_counts_every_example_once_and_evaluation_all_of_them() {
    let (mut recipe, [losses, _]) = runs("tiny-chat").remove(0);
    recipe.order = meshloom::train::data::Order::Shuffled;
    recipe.batch = 4;
    recipe.epochs = Some(2);
    recipe.rate = 0.0;
    recipe.eval_data = vec![fixture("tiny-chat").join("messages.jsonl")];
    let steps = reports(&recipe, "data=2").unwrap();
    // Eleven conversations, in which 119 tokens count.
    assert_eq!(steps.len(), 6);
    for (number, epoch) in (1..).zip(steps.chunks(3)) {
        let counted = |step: &meshloom::train::StepReport| step.counted_tokens.unwrap() as f64;
        assert_eq!(epoch.iter().map(counted).sum::<f64>(), 119.0);
        let total: f64 = epoch.iter().map(|step| counted(step) * f64::from(step.loss)).sum();
        assert_close(&[total / 119.0], &losses[..1], 5e-5);
        assert_eq!(epoch[2].epoch, Some(f64::from(number)));
    }
    assert_close(&[f64::from(steps[5].held_out_loss.unwrap())], &losses[..1], 5e-5);
}

#[test]
fn merged_and_separate_adapters_go_on_as_the_run_would() {
    for name in ["tiny-gpt2", "tiny-qwen3"] {
        let folder = tempfile::tempdir().unwrap();
        let [merged, adapter] = ["merged", "adapter"].map(|name| folder.path().join(name));
        let (plain, [untrained, _]) = runs(name).remove(0);
        let mut recipe = plain.clone();
        recipe.lora = Some(LoraOptions::new(3));
        recipe.optimizer = meshloom::train::OptimizerKind::AdamW;
        recipe.rate = 0.01;
        recipe.steps = 3;
        let [expected, _] = train(&recipe, "data=1");
        assert_close(&expected[..1], &untrained[..1], 2e-5);

        recipe.steps = 2;
        recipe.export = Some(merged.clone());
        recipe.export_shard_bytes = Some(30_000);
        recipe.export_adapter = Some(adapter.clone());
        train(&recipe, "fsdp=2,tensor=2");
        assert!(merged.join("model.safetensors.index.json").exists());

        // With a rate of 0, the third loss is that of the weights as they were loaded.
        let third_loss = |change: &dyn Fn(&mut Recipe)| {
            let mut recipe = plain.clone();
            recipe.rate = 0.0;
            recipe.steps = 3;
            change(&mut recipe);
            train(&recipe, "data=1")[0][2]
        };
        let of_merged = third_loss(&|recipe| recipe.model = folder_as_model(&merged));
        let of_adapter = third_loss(&|recipe| recipe.adapter = Some(adapter.display().to_string()));
        assert_close(&[of_merged, of_adapter], &[expected[2]; 2], 2e-5);
        assert!((third_loss(&|_| ()) - expected[2]).abs() > 1e-3);
    }
}

#[test]
fn a_frozen_bf16_model_stays_so_and_its_adapters_are_split_like_their_layers() {
    let folder = tempfile::tempdir().unwrap();
    let (mut recipe, _) = runs("tiny-mistral").remove(0);
    recipe.steps = 0;
    recipe.export = Some(folder.path().into());
    recipe.export_dtype = DType::BF16;
    train(&recipe, "data=1");
    let repo = Repo::open(folder.path().to_str().unwrap()).unwrap();
    assert_eq!(repo.config().unwrap().get::<String>("dtype").unwrap().unwrap(), "bfloat16");
    let stored = LanguageModel::for_inference(&repo).unwrap();
    let parameters: usize = stored.tensors().iter().map(|tensor| tensor.ty().elements()).sum();

    recipe.model = folder_as_model(folder.path());
    recipe.export = None;
    let mut lora = LoraOptions::new(2);
    lora.targets = vec!["q_proj".into(), "mlp.down_proj".into()];
    recipe.lora = Some(lora);
    let alone = Trainer::new(recipe.clone(), &start("data=1")).unwrap();
    assert_eq!(alone.memory().frozen_bytes, 2 * parameters);
    // Four layers, in which 24 inputs go to 24 outputs, and 40 to 24.
    assert_eq!(alone.trained_parameters(), 4 * 2 * (24 + 24 + 40 + 24));
    let split = Trainer::new(recipe.clone(), &start("fsdp=2,tensor=2")).unwrap();
    assert_eq!(split.memory().trained_bytes, alone.memory().trained_bytes / 2);

    recipe.lora.as_mut().unwrap().targets = vec!["q_prj".into()];
    assert_says(Trainer::new(recipe, &start("data=1")), &["`q_prj`", "`q_proj`"]);
}
