//! Several processes on loopback. Each test starts copies of itself, and runs its body in them.

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use meshloom::checkpoint::{Checkpoints, Notes};
use meshloom::compiler::{CompileOptions, Plan};
use meshloom::ir::{Literal, Type};
use meshloom::prelude::*;
use meshloom::runtime::Region;
use meshloom::train::Trainer;

use crate::support::*;
use crate::training::runs;

const FOLDER: &str = "MESHLOOM_TEST_FOLDER";

/// Runs `body` in `count` processes, with its index and a folder that they share. The test that
/// launched them gets whether all succeeded, and what they printed.
fn launch(count: usize, seconds: u64, body: impl FnOnce(usize, &Path)) -> Option<(bool, String)> {
    let job = meshloom::mpi::start(Duration::from_secs(seconds)).unwrap();
    if let Some(communicator) = job.communicator() {
        let mut settings = settings(&[]);
        let process = communicator.process();
        settings.client.communicator = Some(communicator);
        let current = Runtime::start(settings).unwrap().enter();
        body(process, std::env::var(FOLDER).unwrap().as_ref());
        drop(current);
        job.finish().unwrap();
        return None;
    }
    let loopback = "--allow-run-as-root --oversubscribe --bind-to none --mca btl self,tcp \
                    --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo -np";
    let folder = tempfile::tempdir().unwrap();
    let mut mpirun = Command::new("mpirun");
    mpirun.env(FOLDER, folder.path()).args(loopback.split_whitespace()).arg(count.to_string());
    mpirun.arg(std::env::current_exe().unwrap()).args([
        std::thread::current().name().unwrap(),
        "--exact",
        "--nocapture",
    ]);
    let output = mpirun.output().unwrap();
    Some((
        output.status.success(),
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
    ))
}

fn assert_succeeds(outcome: Option<(bool, String)>) {
    outcome.inspect(|(succeeded, text)| assert!(succeeded, "{text}"));
}

/// Trains on each mesh in turn, each resuming the last one's checkpoint, and exports at the end.
fn relay(model: &str, meshes: &[&str], folder: &Path) {
    let ((mut recipe, [losses, _]), mut found) = (runs(model).remove(0), Vec::new());
    (recipe.checkpoint_dir, recipe.resume, recipe.export) =
        (Some(folder.join("run")), true, Some(folder.join("export")));
    for (leg, axes) in meshes.iter().enumerate() {
        (recipe.steps, recipe.compiler.pipeline.microbatches) =
            (leg + 1, if axes.contains("stage") { 3 } else { 1 });
        let mut trainer = Trainer::new(recipe.clone(), &mesh(axes)).unwrap();
        found.push(f64::from(trainer.step().unwrap().unwrap().loss));
        trainer.finish().unwrap();
    }
    recipe.model =
        meshloom::train::ModelSource::HuggingFace(folder.join("export").display().to_string());
    (recipe.checkpoint_dir, recipe.resume, recipe.export, recipe.rate, recipe.steps) =
        (None, false, None, 0.0, meshes.len() + 1);
    let mut trainer = Trainer::new(recipe, &mesh(meshes[0])).unwrap();
    found.extend(
        std::iter::from_fn(|| trainer.step().unwrap()).last().map(|step| f64::from(step.loss)),
    );
    assert_close(&found, &losses[..=meshes.len()], 3e-6);
}

#[test]
fn two_processes_train_resume_and_export_on_every_axis() {
    let meshes = ["data=2", "fsdp=2", "tensor=2", "fsdp=2,tensor=2", "stage=2"];
    assert_succeeds(launch(2, 60, |_, folder| relay("tiny-gpt2", &meshes, folder)));
}

#[test]
fn four_processes_train_resume_and_export_on_every_axis() {
    let meshes = ["data=4", "fsdp=4", "tensor=4", "stage=4", "stage=2,fsdp=2"];
    assert_succeeds(launch(4, 60, |_, folder| relay("tiny-llama", &meshes, folder)));
}

#[test]
fn each_processs_rows_make_one_batch_or_are_refused() {
    assert_succeeds(launch(2, 60, |process, _| {
        let assemble = |pieces: [&[f32]; 2]| {
            let pieces = pieces.map(|piece| Literal::new([piece.len()], piece).unwrap());
            Tensor::from_local_shards(&mesh("d=4"), spec!["d"], [6], &pieces)
        };
        let own = [[1., 2., 3.], [4., 5., 6.]][process];
        assert_says(assemble([&own[..2], &own[2..]]), &["takes the pieces"]);
        let batch = if process == 0 {
            assemble([&[1., 2.], &[3., 4.]])
        } else {
            assemble([&[5., 6.], &[]])
        }
        .unwrap();
        assert_values(&batch, 1..7);
        assert_values(&batch.mean(..), [3.5]);
        let as_if_whole = Literal::new([3], &own).unwrap();
        assert_says(
            Runtime::current().unwrap().check_same("the batch", as_if_whole.bytes()),
            &["0 and 1 differ in the batch"],
        );
    }));
}

#[test]
fn saving_alone_is_an_error_that_says_what_each_side_was_doing() {
    assert_succeeds(launch(2, 60, |process, folder| {
        let mut trainer = Trainer::new(runs("tiny-gpt2").remove(0).0, &mesh("data=2")).unwrap();
        trainer.step().unwrap();
        match process {
            0 => assert_says(
                Checkpoints::new(folder).save(1, &iota([2]), Notes::new()),
                &["0 is saving step 1, but process 1 is ending step 1"],
            ),
            _ => assert_says(
                trainer.any_process(false),
                &["1 is ending step 1, but process 0 is saving step 1"],
            ),
        }
    }));
}

#[test]
fn saving_alone_beside_a_step_ends_both_in_time() {
    let outcome = launch(2, 5, |process, folder| {
        let (x, total) =
            (iota([2]).mark_sharding(&mesh("x=2"), spec!["x"]), compile(|x: &Tensor| x.sum(..)));
        assert_values(&total.call(&x).unwrap(), [1]);
        let error = match process {
            0 => Checkpoints::new(folder).save(1, &x, Notes::new()).unwrap_err().to_string(),
            _ => total.call(&x).and_then(|sum| sum.wait()).unwrap_err().to_string(),
        };
        eprintln!("{error}");
        // The launcher ends the other process as soon as this one fails.
        std::fs::write(folder.join(process.to_string()), "").unwrap();
        while !folder.join((1 - process).to_string()).exists() {
            std::thread::sleep(Duration::from_millis(10));
        }
        std::process::exit(1);
    });
    outcome.inspect(|(succeeded, text)| {
        assert!(
            !succeeded && text.contains("process 0 is saving step 1") && text.contains("reduce"),
            "{text}"
        )
    });
}

#[test]
fn what_fails_in_one_process_fails_in_all_and_publishes_nothing() {
    assert_succeeds(launch(2, 60, |process, folder| {
        let mut recipe = runs("tiny-gpt2").remove(0).0;
        let other_job = File::create(folder.join(".meshloom.lock")).unwrap();
        if process == 1 {
            other_job.lock().unwrap();
        }
        Runtime::current().unwrap().exchange("waiting for the lock", 0).unwrap();
        recipe.export = Some(folder.into());
        assert_says(Trainer::new(recipe.clone(), &mesh("data=2")), &["another run"]);
        recipe.checkpoint_dir = recipe.export.take();
        let refusal = Trainer::new(recipe, &mesh("data=2")).err().unwrap();
        assert!(!refusal.is_failure() && refusal.to_string().contains("another run"));

        // Only the second process holds the NaN.
        let mut checkpoints = Checkpoints::new(folder.join("run")).only_finite();
        let split = |last| floats([1.0, last]).mark_sharding(&mesh("x=2"), spec!["x"]);
        checkpoints.save(1, &split(f32::NAN), Notes::new()).unwrap();
        let failure = checkpoints.save(2, &split(2.0), Notes::new()).unwrap_err();
        assert!(failure.is_failure(), "{failure}");
        assert_eq!(checkpoints.steps().unwrap(), [0; 0]);
        assert!(process == 0 || failure.to_string().contains("not finite"), "{failure}");
    }));
}

#[test]
fn a_tensor_is_gathered_in_as_many_calls_as_it_needs() {
    assert_succeeds(launch(3, 120, |_, _| {
        // These 72 MB take two calls, and the first ends within the last process's part.
        let rows = 4501;
        let ty = Type::new(DType::U32, [rows, 4000]);
        let numbered = Tensor::deferred(ty, |region: &Region, out: &mut [u8]| {
            for (row, bytes) in region[0].clone().zip(out.chunks_exact_mut(16_000)) {
                bytes.copy_from_slice(&(row as u32).to_le_bytes().repeat(4000));
            }
            Ok(())
        });
        let expected = numbered.to_literal().unwrap();
        let gathered = numbered.mark_sharding(&mesh("x=3"), spec!["x", _]).gather().unwrap();
        assert!(gathered.bytes() == expected.bytes());
    }));
}

#[test]
fn every_process_finds_the_same_plan_or_the_size_needed() {
    assert_succeeds(launch(2, 60, |process, _| {
        let runtime = Runtime::current().unwrap();
        let layer = |memory_limit| {
            let mut compiler = CompileOptions::default();
            compiler.auto = true;
            compiler.memory_limit = memory_limit;
            compile(|(x, w): &(Tensor, Tensor)| x.matmul(w).sum(0))
                .with(CaptureOptions::new().mesh(&mesh("x=2,y=4")).compiler(compiler))
        };
        let inputs = (Tensor::ones([4096, 2]), iota([2, 2]));
        let plan = |memory_limit| {
            let computation = layer(memory_limit).computation(&inputs).unwrap();
            Plan::new(&computation, &runtime.client().target()).unwrap()
        };
        let compare = |plan: &Plan| {
            let mut text = plan.lowered.mesh.to_string();
            for tensor in &plan.tensors {
                text += &tensor.placement.to_xla();
            }
            for task in &plan.lowered.tasks {
                text += &task.graph.to_string();
            }
            runtime.check_same("the plan", text.as_bytes())
        };

        // This leaves room only for an eighth of the 32 KiB of `x`, which several layouts give.
        let limit = Some(16 << 10);
        let tight = plan(limit);
        compare(&tight).unwrap();
        assert_eq!(tight.tensors[0].shard_bytes, 4096);
        assert!(!tight.collectives.is_empty());
        let executable = layer(limit).prepare(&inputs).unwrap().unwrap();
        assert_eq!(executable.input_placements()[0], tight.tensors[0].placement);
        assert_values(&layer(limit).call(&inputs).unwrap(), [2 * 4096, 4 * 4096]);

        // The comparison can fail: it sees one op of a per-device program change.
        let mut odd = tight.clone();
        if process == 1 {
            let program = odd.lowered.tasks[0].graph.to_string().replacen("Sum", "Max", 1);
            odd.lowered.tasks[0].graph = Arc::new(program.parse().unwrap());
        }
        assert_says(compare(&odd), &["differ in the plan"]);

        let refusal = layer(Some(10)).call(&inputs).unwrap_err().to_string();
        runtime.check_same("the size needed", refusal.as_bytes()).unwrap();
        assert!(refusal.contains("no plan fits in 10 bytes") && refusal.contains("smallest limit"));
    }));
}
