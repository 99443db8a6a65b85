//! Models from the Hugging Face Hub, as a user sees them: nothing here knows how the client asks,
//! or how its cache is laid out.

mod mock;

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use self::mock::{Hub, MODEL};
use crate::support::*;

/// A Hub with the tiny Llama, and a user whose cache is empty.
struct Scene {
    hub: Hub,
    home: TempDir,
    /// PyTorch's run of that model.
    expected: Value,
}

impl Scene {
    fn new() -> Self {
        let read = |name: &str| fs::read(fixture("tiny-llama").join(name)).unwrap();
        let files = ["config.json", "model.safetensors"].map(|name| (name.into(), read(name)));
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("tokens.npy"), read("tokens.npy")).unwrap();
        let runs: Value = serde_json::from_slice(&read("expected.json")).unwrap();
        Self { hub: Hub::start(BTreeMap::from(files)), home, expected: runs[0].clone() }
    }

    /// One step on `model`, with no token, proxy or cache of whoever runs the tests.
    fn train(&self, model: &str) -> Command {
        let rows = format!("--batch {} --seq {}", self.expected["batch"], self.expected["seq"]);
        let run = "--data tokens.npy --order sequential --steps 1 --json";
        let mut command =
            meshloom(self.home.path(), &format!("train --model {model} {rows} {run}"));
        command.env_clear().env("HOME", self.home.path()).env("HF_ENDPOINT", &self.hub.endpoint);
        command
    }

    #[track_caller]
    fn assert_has_pytorchs_loss(&self, command: &mut Command) {
        let found = json(command)[0]["loss"].as_f64().unwrap();
        let expected = self.expected["losses"][0].as_f64().unwrap();
        assert!((found - expected).abs() < 1e-4, "{found} is not {expected}");
    }
}

#[test]
fn a_model_is_downloaded_once_and_then_works_offline() {
    let scene = Scene::new();
    exits_with(2, scene.train(MODEL).env("HF_HUB_OFFLINE", "1")).says(&[MODEL]);
    assert_eq!(scene.hub.state().requests, 0);

    scene.assert_has_pytorchs_loss(&mut scene.train(MODEL));
    let downloads = std::mem::take(&mut scene.hub.state().downloads);
    assert!(downloads.contains(&"model.safetensors".into()));
    scene.assert_has_pytorchs_loss(&mut scene.train(MODEL));
    assert_eq!(scene.hub.state().downloads, [""; 0]);

    scene.hub.state().requests = 0;
    scene.assert_has_pytorchs_loss(scene.train(MODEL).env("HF_HUB_OFFLINE", "1"));
    assert_eq!(scene.hub.state().requests, 0);
}

#[test]
fn a_gated_model_asks_for_a_token_and_takes_the_right_one() {
    let scene = Scene::new();
    scene.hub.state().token = Some("right");
    exits_with(2, &mut scene.train(MODEL)).says(&[MODEL, "HF_TOKEN"]);
    exits_with(2, scene.train(MODEL).env("HF_TOKEN", "wrong")).says(&[MODEL, "HF_TOKEN"]);
    scene.assert_has_pytorchs_loss(scene.train(MODEL).env("HF_TOKEN", "right"));
}

#[test]
fn a_missing_model_or_file_is_named() {
    let scene = Scene::new();
    exits_with(2, &mut scene.train("weavers/other")).says(&["weavers/other"]);
    scene.hub.state().files.remove("model.safetensors");
    exits_with(2, &mut scene.train(MODEL)).says(&[MODEL, "model.safetensors"]);
}

#[test]
fn a_cut_download_fails_and_never_counts_as_cached() {
    let scene = Scene::new();
    scene.hub.state().cut_at = Some(100_000);
    exits_with(1, &mut scene.train(MODEL)).says(&["model.safetensors"]);
    scene.hub.state().cut_at = None;
    scene.assert_has_pytorchs_loss(&mut scene.train(MODEL));
}

#[test]
fn an_export_fetches_the_tokenizer_before_the_first_step() {
    let scene = Scene::new();
    let companions = [("tokenizer.json", " ".repeat(1000)), ("chat_template.jinja", "hi".into())];
    scene.assert_has_pytorchs_loss(&mut scene.train(MODEL));
    for (name, text) in &companions {
        scene.hub.state().files.insert((*name).into(), text.clone().into());
    }

    scene.hub.state().cut_at = Some(10);
    let failed = exits_with(1, scene.train(MODEL).args(["--export", "out"]));
    assert_eq!(failed.says(&["tokenizer.json"]).stdout, "");

    scene.hub.state().cut_at = None;
    scene.assert_has_pytorchs_loss(scene.train(MODEL).args(["--export", "out"]));
    for (name, text) in companions {
        assert_eq!(fs::read_to_string(scene.home.path().join("out").join(name)).unwrap(), text);
    }
}
