//! Fine-tuning on conversations, and chatting with the result.

use std::fs::{self, File};

use serde_json::Value;

use crate::support::*;

const TRAIN: &str = "train --model . --data messages.jsonl --order sequential --batch 4";

fn chat_model() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    copy_fixture("tiny-chat", folder.path());
    folder
}

#[test]
fn a_run_says_what_it_read_and_ends_with_a_plot() {
    let folder = chat_model();
    let flags = format!("{TRAIN} --seq 48 --epochs 2 --eval-data pairs.jsonl --lora 2");
    let run = exits_with(0, &mut meshloom(folder.path(), &flags));
    run.says(&["of 11 examples are cut to 49 tokens"]);
    let expected = [
        "Read messages.jsonl: 11 records",
        "2.00 epochs",
        r"<|turn|>assistant\n⟦and conditions for<|end|>\n⟧",
        "Training 2,880 of 46,536 parameters",
        "step     0  held-out loss",
        "loss  steps 1 to ",
    ];
    for words in expected {
        assert!(run.stdout.contains(words), "no `{words}` in: {}", run.stdout);
    }
    exits_with(0, &mut meshloom(folder.path(), "train --model . --steps 1"))
        .says(&["built-in text"]);
}

#[test]
fn json_has_the_rate_the_epoch_and_the_first_evaluation() {
    let folder = chat_model();
    let schedule = "--lr 0.01 --lr-schedule cosine --min-lr 0.002 --epochs 2";
    let flags = format!("{TRAIN} {schedule} --eval-data pairs.jsonl --json");
    let lines = json(&mut meshloom(folder.path(), &flags));
    let number = |line: usize, key: &str| lines[line][key].as_f64().unwrap();
    assert!((number(0, "initial_held_out_loss") - 6.276145).abs() < 3e-5);
    assert!((number(3, "lr") - 0.006).abs() < 1e-12);
    assert_eq!([number(2, "epoch"), number(5, "epoch")], [1.0, 2.0]);
    assert_eq!((0..3).map(|line| number(line, "counted_tokens")).sum::<f64>(), 119.0);
}

#[test]
fn a_tuned_model_answers_as_it_was_taught_and_stops() {
    let folder = chat_model();
    let taught = r#"{"messages": [{"role": "user", "content": "the"}, {"role": "assistant", "content": "work"},
        {"role": "user", "content": "the"}, {"role": "assistant", "content": "form"}]}"#;
    fs::write(folder.path().join("taught.json"), taught).unwrap();
    let train = "train --model . --data taught.json --batch 1 --seq 64 --epochs 60 --lr 0.01 --export tuned";
    exits_with(0, &mut meshloom(folder.path(), train));

    fs::write(folder.path().join("typed"), "the\n\nthe\n").unwrap();
    let chat = |flags: &str| {
        let mut chat = meshloom(folder.path(), &format!("generate --model tuned --chat {flags}"));
        exits_with(0, chat.stdin(File::open(folder.path().join("typed")).unwrap()))
    };
    assert_eq!(chat("").stdout, "work\nform\n");
    assert_eq!(chat("--prompt the --json").json()[0]["text"], "work");
}

#[test]
fn generation_stops_at_any_end_token_of_its_configuration() {
    let folder = chat_model();
    let ids = || {
        let generate = "generate --model . --prompt the --tokens 6 --json";
        json(&mut meshloom(folder.path(), generate))[0]["token_ids"].as_array().unwrap().clone()
    };
    let all: Vec<Value> = ids();
    assert_eq!(all.len(), 6);
    let config = format!(r#"{{"eos_token_id": [1, {}]}}"#, all[0]);
    fs::write(folder.path().join("generation_config.json"), config).unwrap();
    assert_eq!(ids(), all[..1]);
}

#[test]
fn a_plan_goes_on_past_the_models_positions_and_training_does_not() {
    let folder = chat_model();
    exits_with(0, &mut meshloom(folder.path(), "plan --model . --seq 300 --pack --lora 2"))
        .says(&["past the model's 256 positions"]);
    exits_with(2, &mut meshloom(folder.path(), "train --model . --seq 300"))
        .says(&["256 positions"]);
}

#[test]
fn a_run_of_epochs_resumes_exactly_and_only_with_its_batch() {
    let folder = chat_model();
    let train = |flags: &str| {
        let run =
            "train --model . --data messages.jsonl --lora 2 --lora-dropout 0.2 --lr 0.01 --json";
        meshloom(folder.path(), &format!("{run} {flags}"))
    };
    let whole = json(&mut train("--epochs 2"));
    json(&mut train("--epochs 1 --checkpoint-dir run --export-adapter out"));
    let resume = |flags: &str| train(&format!("--checkpoint-dir run --resume {flags}"));
    exits_with(2, &mut resume("--steps 9")).says(&["had `--epochs` with `--batch 4`"]);
    exits_with(2, &mut resume("--epochs 2 --batch 2")).says(&["`--batch 2`"]);
    exits_with(2, &mut resume("--epochs 2 --export out")).says(&["adapter_config.json"]);
    assert_eq!(json(&mut resume("--epochs 2"))[2]["loss"], whole[5]["loss"]);
}
