//! Several processes on loopback. Each test starts copies of itself, and runs its body in them.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use meshloom::checkpoint::{Checkpoints, Notes};
use meshloom::ir::Literal;
use meshloom::prelude::*;
use meshloom::train::Trainer;

use crate::support::*;
use crate::training::runs;

const FOLDER: &str = "MESHLOOM_TEST_FOLDER";

/// Runs `body` in `count` processes, with its index and a folder that they share. The test that
/// launched them gets whether all succeeded, and what they printed.
fn launch(count: usize, seconds: u64, body: impl FnOnce(usize, &Path)) -> Option<(bool, String)> {
    let job = meshloom::mpi::start(Duration::from_secs(seconds)).unwrap();
    if let Some(communicator) = job.communicator() {
        let (mut settings, process) = (settings(&[]), communicator.process());
        settings.client.communicator = Some(communicator);
        let current = Runtime::start(settings).unwrap().enter();
        body(process, std::env::var(FOLDER).unwrap().as_ref());
        drop(current);
        job.finish().unwrap();
        return None;
    }
    let loopback = "--allow-run-as-root --oversubscribe --bind-to none --mca btl self,tcp \
                    --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo -np";
    let (folder, mut mpirun) = (tempfile::tempdir().unwrap(), Command::new("mpirun"));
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
fn every_process_finds_the_same_plan_or_the_size_needed() {
    assert_succeeds(launch(2, 60, |_, _| {
        let layer = |memory_limit| {
            let mut compiler = meshloom::runtime::CompileOptions::default();
            (compiler.auto, compiler.memory_limit) = (true, memory_limit);
            compile(|(x, w): &(Tensor, Tensor)| x.matmul(w))
                .with(CaptureOptions::new().mesh(&mesh("x=2,y=4")).compiler(compiler))
        };
        let inputs = (Tensor::ones([4096, 2]), iota([2, 2]));
        let plan = format!("{:?}", layer(None).prepare(&inputs).unwrap().unwrap());
        Runtime::current().unwrap().check_same("the plan", plan.as_bytes()).unwrap();
        assert_values(&layer(None).call(&inputs).unwrap(), [2, 4].repeat(4096));
        assert_says(
            layer(Some(10)).call(&inputs),
            &["no plan fits in 10 bytes", "smallest limit that works"],
        );
    }));
}
