//! Hugging Face's files, in and out, and generation.

use std::any::Any;
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use meshloom::checkpoint::{TensorFile, TensorWriter};
use meshloom::ir::Literal;
use meshloom::models::{Config, Generator, LanguageModel, Repo, ResNet, Result};
use meshloom::nn::Rotary;
use meshloom::prelude::*;
use meshloom::tree::Visitor;
use serde_json::{Value, json};

use crate::support::*;

use crate::training::{runs, train};

fn load(folder: &Path) -> Result<LanguageModel> {
    LanguageModel::from_pretrained(&Repo::open(folder.to_str().unwrap())?)
}

fn logits(model: &LanguageModel) -> Vec<f64> {
    values(&model.logits(&ints([5, 200, 17, 3]).unsqueeze(0)))
}

fn tensors(folder: &Path) -> Vec<(String, Literal)> {
    let file = TensorFile::open(&folder.join("model.safetensors")).unwrap();
    file.names()
        .map(|name| (name.into(), file.tensor(name, DType::F32).unwrap().to_literal().unwrap()))
        .collect()
}

fn write(path: &Path, tensors: &[(String, Literal)]) {
    let header = tensors.iter().map(|(name, data)| (name.clone(), data.ty().clone())).collect();
    let mut writer = TensorWriter::create(path, header).unwrap();
    tensors.iter().for_each(|(_, data)| writer.write(data).unwrap());
    writer.finish().unwrap();
}

/// A copy of a fixture with other settings and tensors.
fn variant(
    model: &str,
    settings: Value,
    change: impl FnOnce(&mut Vec<(String, Literal)>),
) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut all = tensors(&fixture(model));
    let mut config = Config::read(&fixture(model).join("config.json")).unwrap();
    settings.as_object().unwrap().iter().for_each(|(key, value)| config.set(key, value.clone()));
    fs::write(folder.path().join("config.json"), config.to_json()).unwrap();
    change(&mut all);
    write(&folder.path().join("model.safetensors"), &all);
    folder
}

#[test]
fn every_way_of_publishing_weights_loads() {
    start("x=1");
    let expected = logits(&load(&fixture("tiny-gpt2")).unwrap());
    let same = |folder: &Path, tolerance| {
        assert_close(&logits(&load(folder).unwrap()), &expected, tolerance)
    };
    let bare = variant("tiny-gpt2", json!({}), |all| {
        all.iter_mut().for_each(|(name, _)| *name = name.replace("transformer.", ""))
    });
    same(bare.path(), 0.0);
    let head = |all: &mut Vec<(String, Literal)>| {
        all.push(("lm_head.weight".into(), all.last().unwrap().1.clone()))
    };
    same(variant("tiny-gpt2", json!({ "tie_word_embeddings": false }), head).path(), 0.0);
    for (dtype, tolerance) in [(DType::F16, 3e-3), (DType::BF16, 3e-2)] {
        let narrow = |(_, data): &mut (String, Literal)| {
            *data = Literal::from_fn(data.ty().with_dtype(dtype), |i| data.get(i))
        };
        same(
            variant("tiny-gpt2", json!({}), |all| all.iter_mut().for_each(narrow)).path(),
            tolerance,
        );
    }

    let all = tensors(bare.path());
    let file = |part: usize| format!("model-{part}.safetensors");
    all.chunks(20).enumerate().for_each(|(part, some)| write(&bare.path().join(file(part)), some));
    let map: serde_json::Map<_, _> =
        all.iter().enumerate().map(|(i, own)| (own.0.clone(), file(i / 20).into())).collect();
    fs::write(
        bare.path().join("model.safetensors.index.json"),
        json!({ "weight_map": map }).to_string(),
    )
    .unwrap();
    fs::remove_file(bare.path().join("model.safetensors")).unwrap();
    same(bare.path(), 0.0);
    fs::remove_file(bare.path().join(file(1))).unwrap();
    assert_says(load(bare.path()), &["has no `model-1.safetensors`"]);
}

#[test]
fn files_that_do_not_fit_are_named() {
    start("x=1");
    let refuses = |settings, words: &[&str]| {
        assert_says(load(variant("tiny-llama", settings, |_| ()).path()), words)
    };
    refuses(
        json!({ "num_hidden_layers": 5 }),
        &["`model.layers.4.input_layernorm.weight` is missing"],
    );
    refuses(json!({ "num_hidden_layers": 3 }), &["9 tensors are left over"]);
    refuses(json!({ "intermediate_size": 81 }), &["gate_proj.weight` is f32[80,48]"]);
    refuses(
        json!({ "rope_scaling": { "type": "longrope" } }),
        &["rope_scaling.rope_type", "longrope"],
    );
    refuses(json!({ "hidden_act": "mish" }), &["`hidden_act`", "mish"]);
    refuses(json!({ "hidden_size": "48" }), &["config.json", "`hidden_size`"]);
    refuses(json!({ "num_hidden_layers": 1u64 << 40 }), &["`num_hidden_layers`"]);
    refuses(json!({ "model_type": "bert" }), &["`bert`"]);
    let folder = variant("tiny-llama", json!({}), |_| ());
    let path = folder.path().join("model.safetensors");
    let whole = fs::read(folder.path().join("model.safetensors")).unwrap();
    for length in [0, 5, 100, whole.len() - 1] {
        fs::write(&path, &whole[..length]).unwrap();
        assert_says(load(folder.path()), &["model.safetensors", "cut off"]);
    }
}

#[test]
fn older_and_newer_spellings_of_rope_agree() {
    start("x=1");
    let with = |settings| logits(&load(variant("tiny-llama", settings, |_| ()).path()).unwrap());
    let mut scaling = json!({ "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32 });
    let older =
        with(json!({ "rope_parameters": null, "rope_theta": 500, "rope_scaling": scaling }));
    scaling["rope_theta"] = 500.into();
    assert_eq!(with(json!({ "rope_parameters": scaling })), older);
    assert_ne!(with(json!({ "rope_parameters": null, "rope_theta": 500 })), older);
}

/// Finds a model's rotary frequencies among its plain fields.
struct Frequencies(Vec<f64>);

impl Visitor<'_> for Frequencies {
    fn tensor(&mut self, _tensor: &Tensor) {}

    fn plain<T: Any>(&mut self, value: &T) {
        if let Some(found) = (value as &dyn Any).downcast_ref::<Arc<[f32]>>() {
            self.0.extend(found.iter().copied().map(f64::from));
        }
    }
}

/// The expected numbers were computed apart, in double precision, from the published definitions.
#[test]
fn scaled_rope_has_the_published_frequencies() {
    start("x=1");
    let frequencies = |rope: Value| {
        let folder = variant("tiny-llama", json!({ "rope_parameters": rope }), |_| ());
        let mut found = Frequencies(Vec::new());
        load(folder.path()).unwrap().visit(&mut found);
        found.0
    };
    let linear = json!({ "rope_type": "linear", "rope_theta": 500, "factor": 4 });
    assert_close(&frequencies(linear), &[0.25, 0.052868563, 0.011180340, 0.002364354], 5e-8);

    // The wavelengths are 6, 30, 140 and 664. Below 16 one is kept, and above 64 it is stretched.
    let llama3 = json!({
        "rope_type": "llama3",
        "rope_theta": 500,
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 64,
    });
    assert_close(&frequencies(llama3), &[1.0, 0.097616633, 0.005590170, 0.001182177], 5e-8);
}

#[test]
fn rotary_frequencies_come_from_no_file() {
    let x =
        floats([1, 1, 0, 0]).reshape([1, 1, 1, 4]).mark_sharding(&start("x=2"), spec![_, _, _, _]);
    assert_eq!(Rotary::frequencies(4, 10000.0), [1.0, 0.01]);
    let rotated = Rotary::at(&ints([1]), &Rotary::frequencies(4, 10000.0), DType::F32).apply(&x);
    assert_values(&rotated, [1f64.cos(), 0.01f64.cos(), 1f64.sin(), 0.01f64.sin()]);
}

#[test]
fn an_export_has_the_original_names_and_the_trained_weights() {
    for model in ["tiny-gpt2", "tiny-llama"] {
        let (folder, (mut recipe, [losses, _])) =
            (tempfile::tempdir().unwrap(), runs(model).remove(0));
        (recipe.export, recipe.steps) = (Some(folder.path().into()), 1);
        train(&recipe, "fsdp=2,tensor=2");
        let header = |folder: &Path| {
            Vec::from_iter(
                tensors(folder).into_iter().map(|(name, data)| (name, data.ty().clone())),
            )
        };
        assert_eq!(header(folder.path()), header(&fixture(model)));
        // With a rate of 0, the export's second loss is that of the run that went on.
        recipe.model =
            meshloom::train::ModelSource::HuggingFace(folder.path().display().to_string());
        (recipe.export, recipe.steps, recipe.rate) = (None, 2, 0.0);
        assert_close(&train(&recipe, "data=1")[0][1..], &losses[1..2], 2e-6);
    }
}

#[test]
fn cached_generation_equals_rereading_the_text_and_compiles_twice() {
    for name in ["tiny-gpt2", "tiny-llama", "tiny-gemma3"] {
        let mesh = start("fsdp=2,tensor=2");
        let model = load(&fixture(name)).unwrap();
        let sharded = model.shard(&mesh, &model.layout(&mesh)).unwrap();
        let generate = |temperature| {
            Generator::greedy(&sharded, &mesh, &[9, 8, 7], 12)
                .unwrap()
                .sampling(temperature, 1)
                .map(Result::unwrap)
        };
        let greedy: Vec<_> = generate(0.0).collect();
        assert_eq!(count(Metric::UncachedCompile), 2);
        let text = Tensor::new([1, 14], &[&[9, 8, 7], &greedy[..11]].concat());
        assert_values(&model.logits(&text).argmax(-1).slice(1, 2..14), greedy.clone());
        assert_ne!(Vec::from_iter(generate(2.0)), greedy);
        assert_says(Generator::greedy(&model, &mesh, &[1], 999), &["positions"]);
    }
}

#[test]
fn top_k_and_top_p_draw_from_the_likeliest_tokens_alone() {
    let mesh = start("tensor=2");
    let model = load(&fixture("tiny-llama")).unwrap();
    let chances = values(&model.logits(&ints([9, 8]).unsqueeze(0)).slice(1, 1..2).softmax(-1));
    let mut ranked: Vec<u32> = (0..chances.len() as u32).collect();
    ranked.sort_by(|&a, &b| chances[b as usize].total_cmp(&chances[a as usize]));
    let drawn = |limit: &dyn Fn(Generator) -> Generator| -> BTreeSet<u32> {
        let generator =
            |seed| Generator::greedy(&model, &mesh, &[9, 8], 1).unwrap().sampling(1.0, seed);
        (0..16).map(|seed| limit(generator(seed)).next().unwrap().unwrap()).collect()
    };
    let likeliest = |count: usize| BTreeSet::from_iter(ranked[..count].iter().copied());
    assert_eq!(drawn(&|generator| generator.top_k(2)), likeliest(2));
    let just_past_one = chances[ranked[0] as usize] * 1.01;
    assert_eq!(drawn(&|generator| generator.top_p(just_past_one)), likeliest(2));
    assert_eq!(drawn(&|generator| generator.top_p(1e-30)), likeliest(1));
}

#[test]
fn a_head_that_differs_from_its_tied_embedding_is_kept() {
    start("x=1");
    let with_head = |factor: f64, is_tied: bool| {
        variant("tiny-gpt2", json!({ "tie_word_embeddings": is_tied }), |all| {
            let (_, table) = all.last().unwrap();
            let head = Literal::from_fn(table.ty().clone(), |at| table.get(at).float() * factor);
            all.push(("lm_head.weight".into(), head));
        })
    };
    let model = |factor, is_tied| load(with_head(factor, is_tied).path()).unwrap();
    assert_eq!(logits(&model(2.0, true)), logits(&model(2.0, false)));
    assert!(model(1.0, true).matching("lm_head.weight").is_err());
}

#[test]
fn a_scaled_rope_reaches_further() {
    start("x=1");
    let positions = |rope: Value| {
        let settings = json!({ "max_position_embeddings": 64, "rope_parameters": rope });
        load(variant("tiny-llama", settings, |_| ()).path()).unwrap().positions()
    };
    assert_eq!(positions(json!({ "rope_type": "linear", "factor": 4 })), 256);
    let yarn = json!({ "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32 });
    assert_eq!(positions(yarn), 128);
}

#[test]
fn weights_that_stay_in_bf16_give_the_logits_of_widened_ones() {
    for name in ["tiny-gpt2", "tiny-llama"] {
        start("x=1");
        let folder = variant(name, json!({}), |tensors| {
            for (_, data) in tensors {
                *data = Literal::from_fn(data.ty().with_dtype(DType::BF16), |at| data.get(at));
            }
        });
        let repo = Repo::open(folder.path().to_str().unwrap()).unwrap();
        let kept = LanguageModel::for_inference(&repo).unwrap();
        assert!(kept.tensors().iter().all(|weight| weight.dtype() == DType::BF16));
        assert_close(&logits(&kept), &logits(&load(folder.path()).unwrap()), 1e-6);
    }
}

#[test]
fn resnet_trains_alike_when_split_by_batch_and_height() {
    assert_as_on_one_device("batch=2,height=2", |mesh| {
        let json =
            r#"{"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [1, 1], "num_labels": 3}"#;
        let model = ResNet::new(&Config::parse(json, "a test".as_ref()).unwrap(), &mut Rng::new(0))
            .unwrap();
        let images = Rng::new(1)
            .normal([3, 22, 16, 3], 1.0)
            .mark_sharding(mesh, spec!["batch", "height", _, _]);
        let ((_, statistics), gradients) = value_and_grad_with(&model, |model| {
            let (logits, statistics) = model.forward_training(&images);
            (logits.cross_entropy(&ints([0, 2, 1])).mean(..), statistics)
        });
        (model.with_statistics(statistics).forward(&images), gradients)
    });
}

#[test]
#[ignore = "downloads microsoft/resnet-50"]
fn resnet_50_gives_the_logits_of_transformers() {
    let mesh = start("height=2");
    let model = ResNet::from_pretrained(&Repo::open("microsoft/resnet-50").unwrap()).unwrap();
    let image =
        (iota([1, 64, 64, 3]) % 97 * 0.1).sin().mark_sharding(&mesh, spec![_, "height", _, _]);
    let logits = model.forward(&image).squeeze(0);
    assert_close(
        &values(&logits)[..5],
        &[-11.247484, -8.017582, -7.055909, -9.00485, -7.565271],
        1e-4,
    );
    assert_values(&logits.argmax(0), [807]);
}

#[test]
#[ignore = "downloads the tokenizer of HuggingFaceTB/SmolLM2-135M"]
fn the_tokenizers_class_decides_how_words_split() {
    let tokenizer = Repo::open("HuggingFaceTB/SmolLM2-135M").unwrap().tokenizer().unwrap();
    assert_eq!(tokenizer.encode("\n\n   1.").unwrap(), [39892, 216, 33, 30]);
}
