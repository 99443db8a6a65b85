//! `--export` into a folder that has a model.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::support::*;

const ON_THE_SOURCE: &str = "train --model model --data model/tokens.npy --seq 16 --json";

/// Writes files that each hold their own name.
fn scatter(folder: &Path, files: &[&str]) {
    for name in files {
        fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
        fs::write(folder.join(name), name).unwrap();
    }
}

#[track_caller]
fn assert_intact(folder: &Path, files: &[&str]) {
    for name in files {
        assert_eq!(fs::read_to_string(folder.join(name)).unwrap(), *name);
    }
}

fn contents(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let with_bytes = |name: String| (name.clone(), fs::read(folder.join(name)).unwrap());
    names(folder).into_iter().map(with_bytes).collect()
}

#[test]
fn another_models_files_go_and_the_rest_stay() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out");
    let stale = [
        "config.json",
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "tokenizer.json",
        "tokenizer.model",
        "merges.txt",
        "chat_template.jinja",
        "additional_chat_templates/tools.jinja",
    ];
    let others = ["README.md", "logs/first.txt", "model-best.safetensors", "tokens.bin"];
    scatter(&out, &stale);
    scatter(&out, &others);
    exits_with(0, &mut tiny(folder.path(), "--steps 1 --export out"))
        .says(&["replaces the model in out", "pytorch_model.bin"]);
    assert_intact(&out, &others);

    let fresh = exits_with(0, &mut tiny(folder.path(), "--steps 1 --export fresh"));
    assert_eq!(fresh.stderr, "");
    fs::remove_dir_all(out.join("logs")).unwrap();
    let mut left = contents(&out);
    left.retain(|name, _| !others.contains(&name.as_str()));
    assert_eq!(Vec::from_iter(left.keys()), ["config.json", "model.safetensors"]);
    assert!(left == contents(&folder.path().join("fresh")));
}

#[test]
fn an_export_over_its_sharded_source_keeps_the_tokenizer() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    copy_fixture("tiny-llama", &model);
    fs::rename(model.join("model.safetensors"), model.join("part.safetensors")).unwrap();
    let index = r#"{"weight_map": {"model.norm.weight": "part.safetensors"}}"#;
    fs::write(model.join("model.safetensors.index.json"), index).unwrap();
    let companions =
        ["tokenizer.model", "chat_template.jinja", "additional_chat_templates/tools.jinja"];
    scatter(&model, &companions);
    let train = |flags: &str| {
        exits_with(0, &mut meshloom(folder.path(), &format!("{ON_THE_SOURCE} --steps 2 {flags}")))
    };

    train("--export elsewhere");
    let elsewhere = folder.path().join("elsewhere");
    assert_intact(&elsewhere, &companions);

    train("--export model").says(&["replaces the model in model"]);
    assert_intact(&model, &companions);
    let mut expected = names(&elsewhere);
    expected.extend(["expected.json".into(), "tokens.npy".into()]);
    expected.sort();
    assert_eq!(names(&model), expected);
    let weights = |folder: &Path| fs::read(folder.join("model.safetensors")).unwrap();
    assert!(weights(&model) == weights(&elsewhere));
}

#[test]
fn an_export_that_fails_leaves_the_old_model() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    copy_fixture("tiny-llama", &model);
    let before = contents(&model);
    let train = |flags: &str| {
        meshloom(folder.path(), &format!("{ON_THE_SOURCE} --steps 1 --export model {flags}"))
    };

    exits_with(1, &mut with_room_for(50_000, &train("")))
        .says(&["cannot write", "model.safetensors"]);
    assert!(contents(&model) == before);

    // The only step's loss is finite, and its update is not.
    exits_with(1, &mut train("--lr 1e39")).says(&["not finite", "model.safetensors"]);
    assert!(contents(&model) == before);
}
