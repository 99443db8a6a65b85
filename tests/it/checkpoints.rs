//! Saving and loading.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, mpsc};
use std::{fs, io};

use meshloom::checkpoint::{Checkpoint, Checkpoints, Notes, TensorFile};
use meshloom::nn::{AdamW, Embedding};
use meshloom::prelude::*;

use crate::support::*;

fn saved(folder: &Path, step: u64, tree: &impl Tree) -> Checkpoint {
    let mut checkpoints = Checkpoints::new(folder);
    checkpoints.save(step, tree, Notes::new()).and_then(|()| checkpoints.wait()).unwrap();
    checkpoints.latest().unwrap().unwrap()
}

#[test]
fn optimizer_state_is_saved_without_a_step() {
    start("x=1");
    let folder = tempfile::tempdir().unwrap();
    let mut weight = Tensor::scalar(1f32);
    let mut adam = AdamW::new(&weight, 0.1);
    adam.weight_decay = 0.0;
    let mut adam = saved(folder.path(), 0, &adam).load(&adam).unwrap();
    adam.update(&mut weight, &Tensor::scalar(1f32));
    assert_values(&weight, [0.9]);
}

#[test]
fn any_mesh_loads_what_any_other_saved_and_replicas_are_written_once() {
    let folder = tempfile::tempdir().unwrap();
    let mesh = start("d=2,t=2");
    let fused =
        Tensor::iota(DType::F32, [8, 2], 0).mark_sharding(&line(&[2, 0, 3, 1]), spec!["x", _]);
    let checkpoint =
        saved(folder.path(), 1, &[fused, iota([3, 5]).mark_sharding(&mesh, spec![_, "t"])]);
    let file = TensorFile::open(&checkpoint.path().join("shards-0.safetensors")).unwrap();
    assert_eq!(file.names().map(|name| file.ty(name).unwrap().elements()).sum::<usize>(), 16 + 15);
    let lines =
        [&[0][..], &[0, 1], &[0, 1, 2], &[0, 1, 2, 3]].map(|ids| (line(ids), spec!["x", _]));
    for (mesh, spec) in lines.into_iter().chain([(mesh, spec!["t", "d"])]) {
        let template =
            [[8, 2], [3, 5]].map(|shape| Tensor::zeros(shape).mark_sharding(&mesh, spec.clone()));
        let [fused, other] = checkpoint.load(&template).unwrap();
        assert_eq!(fused.placement(), template[0].placement());
        assert_values(&(fused.slice(0, 0..4) * fused.slice(0, 4..8)).mean(1), [0, 5, 12, 21]);
        assert_values(&other, 0..15);
    }
    assert_says(
        checkpoint.load(&vec![iota([8, 3])]),
        &["`0` was f32[8,2], and is now f32[8,3]", "`1` is only in"],
    );
}

#[test]
fn a_tied_table_stays_one_through_moving_training_and_loading() {
    assert_as_on_one_device("t=2", |mesh| {
        let table = Embedding::new(&mut Rng::new(0), 16, 4, 1.0)
            .map(|weight| weight.to_device(mesh.devices()[0]));
        let table = table.shard(mesh, &Layout::new().rule("weight", spec!["t", _])).unwrap();
        let ids = ints([3, 9]);
        let mut state = (AdamW::new(&table, 0.1), table);
        let loss = |input: &Embedding, output: &Embedding| {
            output.attend(&input.forward(&ids)).cross_entropy(&(&ids + 1)).sum(..)
        };
        for _ in 0..3 {
            let (_, tied) = value_and_grad(&state.1, |table| loss(table, table));
            let (_, [input, output]) =
                value_and_grad(&[state.1.clone(), state.1.clone()], |[a, b]| loss(a, b));
            assert_close(&values(&tied.weight), &values(&(input.weight + output.weight)), 1e-5);
            state.0.update(&mut state.1, &tied);
        }
        let folder = tempfile::tempdir().unwrap();
        let loaded = saved(folder.path(), 3, &state).load(&state).unwrap();
        assert_eq!(
            loaded.tensors().iter().filter(|tensor| tensor.ty().elements() == 64).count(),
            3
        );
        assert_eq!(values(&loaded.1.weight), values(&state.1.weight));
        loaded.1
    });
}

fn filled(mesh: &Mesh, step: u32) -> Vec<Tensor> {
    (0..3).map(|_| Tensor::full(DType::F32, [5], step).mark_sharding(mesh, spec!["x"])).collect()
}

fn newest(folder: &Path, mesh: &Mesh) -> Option<u32> {
    let checkpoint = Checkpoints::new(folder).latest().unwrap()?;
    let step = checkpoint.step() as u32;
    checkpoint
        .load(&filled(mesh, 0))
        .unwrap()
        .iter()
        .for_each(|weight| assert_values(weight, [step; 5]));
    Some(step)
}

#[test]
fn a_slow_save_holds_one_step_and_is_unseen_until_complete() {
    let (folder, mesh, (go, gate)) =
        (tempfile::tempdir().unwrap(), start("x=2"), mpsc::channel::<()>());
    let gate = Mutex::new(gate);
    let mut checkpoints = Checkpoints::new(folder.path()).before_write(move |_| {
        _ = gate.lock().unwrap().recv();
        Ok(())
    });
    let mut weights = filled(&mesh, 5);
    let go = go;
    let step = compile_mut(|weights: &mut Vec<Tensor>, (): &()| {
        *weights = weights.map(|weight| weight + 1)
    });
    checkpoints.save(5, &weights, Notes::new()).unwrap();
    for _ in 0..6 {
        step.call(&mut weights, &()).unwrap();
        assert_eq!(newest(folder.path(), &mesh), None);
        go.send(()).unwrap();
    }
    drop(go);
    checkpoints.wait().unwrap();
    assert_eq!(newest(folder.path(), &mesh), Some(5));
    assert_values(&weights[0], [11; 5]);
}

#[test]
fn a_full_disk_at_any_write_leaves_the_previous_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let mesh = start("x=2");
    saved(folder.path(), 4, &filled(&mesh, 4));
    let saves_with_room_for = |writes: usize| {
        let done = AtomicUsize::new(0);
        let disk = move |_: &Path| {
            if done.fetch_add(1, Ordering::SeqCst) < writes {
                Ok(())
            } else {
                Err(io::ErrorKind::StorageFull.into())
            }
        };
        let mut checkpoints = Checkpoints::new(folder.path()).keep_last(1).before_write(disk);
        let result =
            checkpoints.save(5, &filled(&mesh, 5), Notes::new()).and_then(|()| checkpoints.wait());
        assert_eq!(newest(folder.path(), &mesh), Some(if result.is_ok() { 5 } else { 4 }));
        result.inspect_err(|error| assert!(error.is_failure())).is_ok()
    };
    assert_eq!((0..20).position(saves_with_room_for), Some(10));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn damage_is_named_passed_over_and_never_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    let mesh = start("x=2");
    let [first, second] = [1, 2]
        .map(|step| saved(folder.path(), step.into(), &filled(&mesh, step)).path().to_owned());
    assert_says(
        Checkpoints::new(folder.path()).save(2, &filled(&mesh, 0), Notes::new()),
        &["there already"],
    );
    for name in ["manifest-0.json", "shards-0.safetensors"] {
        let path = second.join(name);
        let whole = fs::read(second.join(name)).unwrap();
        let flipped = |at: usize| [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat();
        for damaged in [
            flipped(whole.len() / 2),
            flipped(whole.len() - 9),
            whole[..whole.len() - 9].to_vec(),
            Vec::new(),
        ] {
            fs::write(&path, damaged).unwrap();
            assert_says(Checkpoint::open(&second), &["step-00000002", name]);
            assert_eq!(newest(folder.path(), &mesh), Some(1));
        }
        fs::write(&path, whole).unwrap();
    }
    for path in [&first, &second] {
        fs::remove_file(path.join("shards-0.safetensors")).unwrap();
    }
    assert_says(
        Checkpoints::new(folder.path()).latest(),
        &["damaged", "step-00000001", "step-00000002"],
    );
    saved(folder.path(), 2, &filled(&mesh, 2));
    assert_eq!(
        (newest(folder.path(), &mesh), fs::read_dir(&folder).unwrap().count()),
        (Some(2), 3)
    );
}

#[test]
fn values_that_are_not_finite_are_saved_only_if_allowed() {
    let folder = tempfile::tempdir().unwrap();
    let mesh = start("x=2");
    let mut checkpoints = Checkpoints::new(folder.path()).keep_last(1).only_finite();
    checkpoints.save(1, &filled(&mesh, 1), Notes::new()).unwrap();
    for dtype in [DType::F32, DType::BF16, DType::F16, DType::F64] {
        for bad in [f32::NAN, f32::NEG_INFINITY] {
            let last_is_bad = floats([1.0, 2.0, bad]).cast(dtype).mark_sharding(&mesh, spec!["x"]);
            checkpoints.save(2, &(iota([2]), last_is_bad), Notes::new()).unwrap();
            assert_says(checkpoints.wait(), &["`1` holds", "not finite", "step-00000002"]);
            assert_eq!(newest(folder.path(), &mesh), Some(1));
        }
    }
    let mask = floats([0.0, f32::NEG_INFINITY]);
    assert_values(&saved(folder.path(), 2, &mask).load(&mask).unwrap(), [0.0, f32::NEG_INFINITY]);
}

#[test]
fn one_process_may_open_a_folder_twice_and_spares_its_own_saves() {
    let folder = tempfile::tempdir().unwrap();
    let mesh = start("x=2");
    let (has_started, started) = mpsc::channel();
    let (go, gate) = mpsc::channel::<()>();
    let gate = Mutex::new(gate);
    let mut slow = Checkpoints::new(folder.path()).before_write(move |path| {
        if path.ends_with("manifest-0.json") {
            has_started.send(()).unwrap();
            _ = gate.lock().unwrap().recv();
        }
        Ok(())
    });
    slow.save(2, &filled(&mesh, 2), Notes::new()).unwrap();
    started.recv().unwrap();
    let quick = saved(folder.path(), 1, &filled(&mesh, 1)).step();
    let polled = slow.poll();
    drop(go);
    assert!(quick == 1 && polled.is_ok());
    slow.wait().unwrap();
    assert_eq!(newest(folder.path(), &mesh), Some(2));
}

#[test]
fn a_folder_that_another_process_writes_to_can_only_be_read() {
    let folder = tempfile::tempdir().unwrap();
    let mesh = start("x=2");
    saved(folder.path(), 1, &filled(&mesh, 1));
    // The system treats each opening of a file as another holder.
    let other = fs::File::create(folder.path().join(".meshloom.lock")).unwrap();
    other.lock().unwrap();
    let mut checkpoints = Checkpoints::new(folder.path());
    assert_says(checkpoints.lock(), &["another run"]);
    assert_says(checkpoints.save(2, &filled(&mesh, 2), Notes::new()), &["another run"]);
    assert_eq!(newest(folder.path(), &mesh), Some(1));
    other.unlock().unwrap();
    checkpoints.lock().unwrap();
}

#[test]
fn format_1_opens() {
    start("x=1");
    let checkpoint = Checkpoint::open(&fixture("checkpoint-format-1")).unwrap();
    assert_eq!((checkpoint.step(), &*checkpoint.notes()["rows read"]), (12, "96"));
    let (weight, key) = checkpoint.load(&(Tensor::zeros([3, 5]), Tensor::scalar(0u32))).unwrap();
    assert_values(&weight, 0..15);
    assert_values(&key, [7]);
}
