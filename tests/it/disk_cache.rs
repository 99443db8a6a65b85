//! Executables on disk.

use std::fs;
use std::path::Path;
use std::process::Command;

use meshloom::ir::{Graph, Op, UnaryOp};
use meshloom::nn::{Linear, Sgd};
use meshloom::prelude::*;
use meshloom::runtime::Settings;

use crate::support::*;

fn cached_in(folder: &Path) -> Settings {
    settings(&[("MESHLOOM_CACHE_DIR", folder.to_str().unwrap())])
}

/// Takes one training step, and says whether its executable came from the folder.
fn step_hits(folder: &Path, client: Altered, options: CaptureOptions) -> bool {
    client.start(cached_in(folder));
    step_hits_on_current_runtime(options)
}

fn step_hits_on_current_runtime(options: CaptureOptions) -> bool {
    let step = compile_mut(|layer: &mut Linear, x: &Tensor| {
        let (_, gradients) = value_and_grad(layer, |layer| layer.forward(x).sum(..));
        Sgd::new(0.5).update(layer, &gradients);
    });
    let mut layer = Linear::from_weights(Tensor::ones([1, 2]), None);
    step.with(options)
        .call(&mut layer, &iota([2, 2]).mark_sharding(&mesh("x=2"), spec!["x", _]))
        .unwrap();
    assert_values(&layer.weight, [0, -1]);
    assert_eq!(count(Metric::PersistentCacheHit) + count(Metric::PersistentCacheMiss), 1);
    count(Metric::PersistentCacheHit) == 1
}

#[test]
fn five_fresh_processes_share_one_entry_and_any_change_misses() {
    const FOLDER: &str = "MESHLOOM_TEST_FOLDER";
    if let Some(folder) = std::env::var_os(FOLDER) {
        return println!(
            "hit: {}",
            step_hits(folder.as_ref(), Altered::new(), CaptureOptions::new())
        );
    }
    let folder = tempfile::tempdir().unwrap();
    let usual = || step_hits(folder.path(), Altered::new(), CaptureOptions::new());
    let in_fresh_process = |()| {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
        String::from_utf8_lossy(&again.env(FOLDER, folder.path()).output().unwrap().stdout)
            .contains("hit: true")
    };
    assert_eq!([(); 5].map(in_fresh_process), [false, true, true, true, true]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    assert!(!step_hits(folder.path(), Altered::new(), CaptureOptions::new().auto()));
    assert!(!step_hits(folder.path(), Altered::new(), CaptureOptions::new().remat()));
    assert!(!step_hits(
        folder.path(),
        Altered { version: "2", ..Altered::new() },
        CaptureOptions::new()
    ));
    assert!(usual());
}

#[test]
fn a_hit_runs_the_stored_executable_and_compiles_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let sine_of_zero = |change| {
        Altered { change, ..Altered::new() }.start(cached_in(folder.path()));
        values(&compile(|x: &Tensor| x.sin()).call(&floats([0.0])).unwrap())
    };
    // A compiler that takes cosines for sines marks the executable as its own.
    let mistaken = |graph: &Graph| {
        let swap = |op: &Op| match op {
            Op::Unary(UnaryOp::Sin) => Op::Unary(UnaryOp::Cos),
            other => other.clone(),
        };
        graph.rewrite(|b, node, x| b.try_node(swap(&node.op), x, Vec::new())).unwrap()
    };
    assert_eq!(sine_of_zero(mistaken), [1.0]);
    assert_eq!(sine_of_zero(|_| panic!("it is compiled again")), [1.0]);
}

#[test]
#[ignore = "needs `cargo xtask plugins`"]
fn xla_restores_its_own_executable() {
    let folder = tempfile::tempdir().unwrap();
    let hits = || {
        let mut settings = cached_in(folder.path());
        settings.backend = "xla-cpu".into();
        Runtime::start(settings).unwrap().make_current();
        step_hits_on_current_runtime(CaptureOptions::new())
    };
    assert_eq!([hits(), hits()], [false, true]);
}

#[test]
fn racing_writers_leave_one_entry_and_a_damaged_one_is_rebuilt() {
    let folder = tempfile::tempdir().unwrap();
    let usual = || step_hits(folder.path(), Altered::new(), CaptureOptions::new());
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(usual))));
    let entries: Vec<_> =
        fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(entries.len() == 1 && usual());
    let whole = fs::read(&entries[0]).unwrap();
    for length in [0, 10, whole.len() - 1] {
        fs::write(&entries[0], &whole[..length]).unwrap();
        assert_eq!([usual(), usual()], [false, true]);
    }
}
