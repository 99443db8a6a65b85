//! Models from the Hugging Face Hub, as a user sees them.

mod mock;

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use self::mock::{BRANCH, COMMIT, Hub, MODEL, OLD_NAME};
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
    let companions = [
        ("tokenizer.json", " ".repeat(900_000)),
        ("chat_template.jinja", "hi".into()),
        ("additional_chat_templates/tool_use.jinja", "ho".into()),
    ];
    for (name, text) in &companions {
        scene.hub.state().files.insert((*name).into(), text.clone().into());
    }

    // The weights are shorter than this.
    scene.hub.state().cut_at = Some(800_000);
    let failed = exits_with(1, scene.train(MODEL).args(["--export", "out"]));
    assert_eq!(failed.says(&["tokenizer.json"]).stdout, "");

    scene.hub.state().cut_at = None;
    scene.assert_has_pytorchs_loss(scene.train(MODEL).args(["--export", "out"]));
    for (name, text) in companions {
        assert_eq!(fs::read_to_string(scene.home.path().join("out").join(name)).unwrap(), text);
    }
}

#[test]
fn a_busy_hub_and_a_stalled_download_are_tried_again_and_no_byte_comes_twice() {
    let scene = Scene::new();
    scene.hub.state().busy_for = 3;
    scene.hub.state().stalls_at = vec![200_000, 100_000];
    scene.assert_has_pytorchs_loss(scene.train(MODEL).env("HF_HUB_DOWNLOAD_TIMEOUT", "2"));
    let state = scene.hub.state();
    assert!(state.stalls_at.is_empty());
    assert_eq!(state.bytes_sent, state.files.values().map(Vec::len).sum::<usize>());
}

#[test]
fn the_token_follows_a_renamed_model_and_goes_to_no_other_host() {
    let scene = Scene::new();
    let contents = Hub::start(scene.hub.state().files.clone());
    scene.hub.state().token = Some("right");
    scene.hub.state().contents_at = Some(contents.endpoint.clone());
    let token = scene.home.path().join("token");
    fs::write(&token, "right\n").unwrap();
    let mut train = scene.train(OLD_NAME);
    train.env("HF_TOKEN", "").env("HF_TOKEN_PATH", token).env("HF_HUB_OFFLINE", "False");
    scene.assert_has_pytorchs_loss(&mut train);
    assert!(contents.state().bytes_sent > 0 && !contents.state().has_seen_token);
}

#[test]
fn processes_share_one_download_in_the_cache_of_huggingface_hub() {
    let scene = Scene::new();
    let start = |_| scene.train(MODEL).args(["--revision", BRANCH]).spawn().unwrap();
    for child in Vec::from_iter((0..3).map(start)) {
        assert!(child.wait_with_output().unwrap().status.success());
    }
    assert_eq!(scene.hub.state().downloads, ["config.json", "model.safetensors"]);
    let cache = scene.home.path().join(".cache/huggingface/hub/models--weavers--tiny-llama");
    assert_eq!(fs::read_to_string(cache.join("refs").join(BRANCH)).unwrap(), COMMIT);
    let link = fs::read_link(cache.join("snapshots").join(COMMIT).join("config.json")).unwrap();
    assert!(link.starts_with("../../blobs"), "{link:?}");
    exits_with(2, scene.train(MODEL).args(["--revision", "v9"])).says(&["no revision `v9`"]);
}
