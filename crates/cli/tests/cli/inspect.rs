//! `shards`, `schedule` and `backends`, which only tell.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

#[track_caller]
fn answer(arguments: &str) -> Value {
    json(&mut meshloom(Path::new("."), &format!("{arguments} --json"))).remove(0)
}

#[track_caller]
fn printed(status: i32, arguments: &str) -> Printed {
    exits_with(status, &mut meshloom(Path::new("."), arguments))
}

#[test]
fn shards_are_listed_by_device_with_the_last_ones_short() {
    assert_eq!(
        answer("shards --mesh x=2,y=2 --shape 5,3 --spec (x,y) --device-ids 2,0,3,1"),
        json!({
            "xla": "{devices=[2,2]2,0,3,1}",
            "padded_shape": [3, 2],
            "shards": [[[0, 3], [2, 3]], [[3, 5], [2, 3]], [[0, 3], [0, 2]], [[3, 5], [0, 2]]],
        })
    );
    assert_eq!(
        answer("shards --mesh x=2,y=2 --shape 5 --spec (y)"),
        json!({
            "xla": "{devices=[2,2]0,2,1,3 last_tile_dim_replicate}",
            "padded_shape": [3],
            "shards": [[[0, 3]], [[3, 5]], [[0, 3]], [[3, 5]]],
        })
    );
    let picture = printed(0, "shards --mesh x=2 --shape 5,3 --spec (x,_)").stdout;
    for words in ["cpu 1", "[3:5, 0:3]", "Each shard is [3, 3]."] {
        assert!(picture.contains(words), "{picture}");
    }
    printed(2, "shards --mesh x=2 --shape 4 --spec (z)").says(&["`z`"]);
    printed(2, "shards --mesh x=2 --shape 4,a --spec (x,_)").says(&["`4,a`"]);
}

#[test]
fn schedules_have_their_papers_order_bubble_and_memory() {
    let order = |schedule: &Value, rank: usize| {
        let actions = schedule["actions"][rank].as_array().unwrap().iter();
        let word = |action: &Value| {
            assert_eq!(action["stage"], rank);
            format!("{}{}", action["kind"].as_str().unwrap(), action["microbatch"])
        };
        actions.map(word).collect::<Vec<_>>().join(" ")
    };
    let small = answer("schedule --schedule 1f1b --ranks 2 --microbatches 3");
    assert_eq!(order(&small, 0), "F0 F1 B0 F2 B1 B2");
    assert_eq!(order(&small, 1), "F0 B0 F1 B1 F2 B2");

    // With p ranks and m microbatches, both wait (p - 1) / (m + p - 1) of the time.
    for (name, held) in [("gpipe", [9.0; 4]), ("1f1b", [4.0, 3.0, 2.0, 1.0])] {
        let schedule = answer(&format!("schedule --schedule {name} --ranks 4 --microbatches 9"));
        assert_eq!(schedule["bubble"], 0.25);
        assert_eq!(schedule["peak_microbatches"], json!(held));
    }
    let timeline = printed(0, "schedule --ranks 2 --microbatches 3").stdout;
    assert!(timeline.contains("rank 1  ...F0 B0--- F1") && timeline.contains("25.0%"));
    printed(2, "schedule --schedule gpype").says(&["`gpipe`"]);
}

#[test]
fn backends_say_what_they_lack() {
    let listed = answer("backends --plugin missing.so");
    let mut available = Vec::new();
    for backend in listed.as_array().unwrap() {
        let is_available = backend["available"].as_bool().unwrap();
        available.push((backend["name"].as_str().unwrap(), is_available));
        match backend["reason"].as_str() {
            Some(reason) => assert!(!is_available && reason.contains("missing.so"), "{backend}"),
            None => assert!(is_available),
        }
    }
    assert_eq!(
        available,
        [("cpu", true), ("gpu", false), ("reference", true), ("tpu", false), ("xla-cpu", false)]
    );
    assert!(printed(0, "backends --plugin missing.so").stdout.contains("reference  available"));
}

#[test]
fn backends_runs_the_conformance_kit() {
    let report = answer("backends --check reference");
    for case in ["contractions of f32", "collectives of f32 among two devices", "donation"] {
        assert!(report["passed"].as_array().unwrap().contains(&case.into()), "{report}");
    }
    assert_eq!(report["skipped"], json!([]));
    printed(2, "backends --check refrence").says(&["did you mean `reference`"]);
}
