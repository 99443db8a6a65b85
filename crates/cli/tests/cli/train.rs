//! `meshloom train`: its output, its exit status and crashes.

use std::process::Stdio;
use std::time::Duration;

use serde_json::Value;

use crate::support::*;

#[test]
fn the_built_in_model_learns_is_traced_and_generates_after_export() {
    let folder = tempfile::tempdir().unwrap();
    let lines = json(&mut meshloom(
        folder.path(),
        "train --steps 12 --seq 16 --json --trace trace.json --export out",
    ));
    assert!(lines[11]["loss"].as_f64().unwrap() < 0.7 * lines[0]["loss"].as_f64().unwrap());
    assert_eq!(
        (lines.len(), &lines[11]["step"], &lines[12]["traces"]),
        (13, &12.into(), &1.into())
    );

    let events: Vec<Value> =
        serde_json::from_slice(&std::fs::read(folder.path().join("trace.json")).unwrap()).unwrap();
    assert!(
        ["device 0", "device 1"]
            .iter()
            .all(|track| events.iter().any(|event| event["args"]["name"] == *track))
    );
    assert_eq!(events.iter().filter(|event| event["name"] == "step").count(), 12);

    let made = json(&mut meshloom(
        folder.path(),
        "generate --model out --prompt At --tokens 5 --mesh tensor=2 --json",
    ));
    let bytes: Vec<u8> = serde_json::from_value(made[0]["token_ids"].clone()).unwrap();
    assert_eq!(
        (bytes.len(), made[0]["text"].as_str().unwrap()),
        (5, &*String::from_utf8_lossy(&bytes))
    );
}

#[test]
fn the_status_tells_a_wrong_call_from_a_failure() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("short.txt"), "a few words").unwrap();
    let cases = [
        ("train --backend refrence", 2, "did you mean `reference`"),
        ("train --data nowhere.txt", 2, "nowhere.txt"),
        ("train --data short.txt", 2, "short.txt has 12 tokens"),
        ("train --model ./nowhere", 2, "neither a folder"),
        ("train --shard layers.*.mpl.up_proj.weight=(_,_)", 2, "layers.*.mlp.up_proj.weight"),
        ("train --schedule 1f2b", 2, "`1f1b`"),
        ("train --resume", 2, "checkpoint folder"),
        ("train --batch 99999999999 --seq 99999999999", 2, "2^31"),
        ("train --model stacked-linear --width 8 --lr 1e30", 1, "step 2 has loss"),
    ];
    for (arguments, status, words) in cases {
        let output = meshloom(folder.path(), arguments).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(status) && message.contains(words),
            "{arguments}: {message}"
        );
    }
}

#[test]
fn a_run_killed_at_fifty_moments_always_resumes_to_the_same_losses() {
    let folder = tempfile::tempdir().unwrap();
    let (mut seen, mut reached, mut draw) = (Vec::new(), 0, 1u64);
    for _ in 0..50 {
        let flags = "--steps 1000000 --checkpoint-dir run --save-every 1 --keep-last 1 --resume";
        let mut child = tiny(folder.path(), flags).stderr(Stdio::null()).spawn().unwrap();
        let mut printed = lines(&mut child);
        let mut steps: Vec<_> = printed.by_ref().take(2).collect();
        draw = draw.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        std::thread::sleep(Duration::from_micros(draw >> 51));
        child.kill().and_then(|()| child.wait()).unwrap();
        steps.extend(printed);
        // A step is printed once the one before it is on disk, so only that last one may be lost.
        assert!(
            steps[0]["step"].as_u64().unwrap() >= reached,
            "resumed at {} after {reached}",
            steps[0]
        );
        reached = steps.last().unwrap()["step"].as_u64().unwrap();
        seen.extend(steps);
    }
    let unbroken = json(&mut tiny(folder.path(), &format!("--steps {}", reached + 1)));
    for line in seen {
        assert_eq!(
            line["loss"],
            unbroken[line["step"].as_u64().unwrap() as usize - 1]["loss"],
            "{line}"
        );
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux reports the peak")]
fn memory_stays_flat_over_two_thousand_steps() {
    let folder = tempfile::tempdir().unwrap();
    let peak = |steps| {
        json(&mut tiny(folder.path(), &format!("--steps {steps}"))).pop().unwrap()["peak_rss_mb"]
            .as_f64()
            .unwrap()
    };
    let (short, long) = (peak(100), peak(2000));
    assert!(long < short + 1.5, "{short} MiB after 100 steps, and {long} after 2000");
}
