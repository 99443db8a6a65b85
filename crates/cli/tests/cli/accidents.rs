//! Signals, closed pipes, bad folders and changed flags lose no work.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::support::*;

const ENDLESS: &str = "--steps 1000000 --checkpoint-dir run";

/// A run that has finished its first step. Dropping it kills it.
struct Running {
    child: Child,
    printed: Box<dyn Iterator<Item = Value>>,
}

impl Running {
    fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let mut printed = lines(&mut child).peekable();
        assert!(printed.peek().is_some(), "it printed no step");
        Self { child, printed: Box::new(printed) }
    }

    fn send(&self, signal: &str) {
        let kill = format!("kill -{signal} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// The last step of a run that ends well.
    fn last_step(mut self) -> u64 {
        let last = self.printed.by_ref().filter_map(|line| line["step"].as_u64()).last().unwrap();
        assert!(self.child.wait().unwrap().success());
        last
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// The folder `run` must hold just this step, and go on from it as an unbroken run does.
#[track_caller]
fn assert_resumes_after(step: u64, folder: &Path) {
    assert_eq!(names(&folder.join("run")), [format!("step-{step:08}")]);
    let steps = format!("--steps {}", step + 1);
    let resumed = json(&mut tiny(folder, &format!("{steps} --checkpoint-dir run --resume")));
    let unbroken = json(&mut tiny(folder, &steps));
    assert_eq!(resumed[0]["step"], step + 1);
    let [resumed, unbroken] =
        [&resumed[0], &unbroken[step as usize]].map(|line| line["loss"].as_f64().unwrap());
    assert!((resumed - unbroken).abs() < 1e-5, "{resumed} is not {unbroken}");
}

fn closed_pipe() -> Stdio {
    let (_reader, writer) = std::io::pipe().unwrap();
    writer.into()
}

/// Takes from `command` the right to write to a read-only folder, which root has.
fn without_privilege(command: Command) -> Command {
    let is_root = command.get_current_dir().unwrap().metadata().unwrap().uid() == 0;
    if is_root { under(&["setpriv", "--bounding-set=-dac_override"], &command) } else { command }
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[test]
fn a_signal_saves_the_step_at_which_it_stops() {
    // The second signal of a pair must not cut the save short.
    for signals in [&["INT"][..], &["TERM"], &["USR1"], &["USR1", "USR1"], &["USR1", "TERM"]] {
        let folder = tempfile::tempdir().unwrap();
        let run = Running::start(&mut tiny(folder.path(), ENDLESS));
        for signal in signals {
            run.send(signal);
        }
        assert_resumes_after(run.last_step(), folder.path());
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux tells which signals are ignored")]
fn a_hangup_saves_and_stops_unless_nohup_ignores_it() {
    let folder = tempfile::tempdir().unwrap();
    // The tests may themselves run under `nohup`.
    let run = tiny(folder.path(), ENDLESS);
    let run = Running::start(&mut under(&["env", "--default-signal=HUP"], &run));
    run.send("HUP");
    assert_resumes_after(run.last_step(), folder.path());

    // A pipe holds fewer lines than this, so the run cannot end before the signal.
    let run = Running::start(&mut under(&["nohup"], &tiny(folder.path(), "--steps 1200")));
    run.send("HUP");
    assert_eq!(run.last_step(), 1200);
}

#[test]
#[cfg(feature = "mpi")]
fn sigusr1_to_mpirun_saves_every_processs_part() {
    let mpirun = "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca btl self,tcp \
                  --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo -np 2";
    let mpirun: Vec<_> = mpirun.split_whitespace().collect();
    let folder = tempfile::tempdir().unwrap();
    let job = || under(&mpirun, &tiny(folder.path(), ENDLESS));
    let run = Running::start(&mut job());
    exits_with(2, &mut job()).says(&["another run is writing to run"]);
    run.send("USR1");
    assert_resumes_after(run.last_step(), folder.path());
}

#[test]
fn a_closed_standard_output_saves_and_then_stops() {
    // Ctrl-C on `2>&1 | tee log` closes both.
    for stderr in [Stdio::piped(), closed_pipe()] {
        let folder = tempfile::tempdir().unwrap();
        exits_with(1, tiny(folder.path(), ENDLESS).stdout(closed_pipe()).stderr(stderr));
        assert_resumes_after(1, folder.path());
    }
}

#[test]
fn a_closed_standard_error_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    for steps in [1, 2] {
        // The first run warns of an empty folder, and the second says from where it resumes.
        let flags = format!("--steps {steps} --checkpoint-dir run --resume");
        assert_eq!(json(tiny(folder.path(), &flags).stderr(closed_pipe()))[0]["step"], steps);
    }
    exits_with(2, tiny(folder.path(), "--lr nan").stderr(closed_pipe()));
}

#[test]
fn a_second_run_in_a_folder_is_refused_until_the_first_is_dead() {
    let folder = tempfile::tempdir().unwrap();
    let first = Running::start(&mut tiny(folder.path(), &format!("{ENDLESS} --export out")));
    let in_progress = folder.path().join("run/step-00000009.partial-0");
    fs::create_dir(&in_progress).unwrap();
    for flags in ["--checkpoint-dir run", "--checkpoint-dir ./run/ --resume", "--export out"] {
        let refused = exits_with(2, &mut tiny(folder.path(), &format!("--steps 2 {flags}")));
        assert_eq!(refused.says(&["another run is writing to"]).stdout, "");
    }
    assert!(in_progress.exists());

    drop(first);
    json(&mut tiny(folder.path(), "--steps 2 --checkpoint-dir run --resume --export out"));
    assert_eq!(names(&folder.path().join("run")), ["step-00000002"]);
}

#[test]
fn an_output_that_cannot_be_written_is_found_before_the_work() {
    let folder = tempfile::tempdir().unwrap();
    let closed = folder.path().join("closed");
    fs::create_dir(&closed).unwrap();
    // What a killed run leaves can be opened for writing, also in a folder that cannot.
    fs::write(closed.join(".meshloom.lock"), "").unwrap();
    set_mode(&closed, 0o555);
    let commands = [
        tiny(folder.path(), "--checkpoint-dir closed"),
        tiny(folder.path(), "--checkpoint-dir closed --resume"),
        tiny(folder.path(), "--checkpoint-dir closed/run"),
        tiny(folder.path(), "--export closed"),
        tiny(folder.path(), "--trace closed/trace.json"),
        // These would otherwise fail for want of the program.
        meshloom(folder.path(), "run missing.mlir --outputs closed/out.safetensors"),
        meshloom(folder.path(), "run missing.mlir --outputs closed"),
        meshloom(folder.path(), "plan missing.mlir --html closed/plan.html"),
    ];
    for command in commands {
        let refused = exits_with(2, &mut without_privilege(command));
        assert_eq!(refused.says(&["cannot write", "closed"]).stdout, "");
    }
    set_mode(&closed, 0o755);
}

#[test]
fn a_full_disk_stops_the_run_and_spares_an_export_that_fits() {
    let folder = tempfile::tempdir().unwrap();
    // The weights take 12 KB, and with Adam's moments three times that.
    let train = |flags: &str| with_room_for(30_000, &tiny(folder.path(), flags));
    let stopped = exits_with(1, &mut train(&format!("{ENDLESS} --save-every 1")));
    assert_eq!(stopped.says(&["cannot write run/step-00000"]).json().len(), 1);

    exits_with(1, &mut train("--steps 1 --checkpoint-dir run --export out"));
    json(&mut tiny(folder.path(), "--steps 1 --export expected"));
    let weights = |name| fs::read(folder.path().join(name).join("model.safetensors")).unwrap();
    assert!(weights("out") == weights("expected"));
    assert_eq!(names(&folder.path().join("run")), [""; 0]);
}

#[test]
fn a_complete_run_is_exported_from_a_read_only_folder() {
    let folder = tempfile::tempdir().unwrap();
    json(&mut tiny(folder.path(), "--steps 2 --checkpoint-dir run --export direct"));
    set_mode(&folder.path().join("run"), 0o555);
    let resume = |flags: &str| {
        without_privilege(tiny(folder.path(), &format!("--checkpoint-dir run --resume {flags}")))
    };
    exits_with(2, &mut resume("--steps 3")).says(&["cannot write to the folder run"]);
    exits_with(0, &mut resume("--steps 2 --export later"));
    let weights = |name| fs::read(folder.path().join(name).join("model.safetensors")).unwrap();
    assert!(weights("later") == weights("direct"));
    set_mode(&folder.path().join("run"), 0o755);
}

#[test]
fn a_resume_says_from_where_and_names_each_flag_that_differs() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    copy_fixture("tiny-llama", &model);
    let train = |flags: &str| {
        let run = "train --model model --seq 16 --checkpoint-dir run --resume --json";
        exits_with(0, &mut meshloom(folder.path(), &format!("{run} {flags}"))).stderr
    };
    train("--steps 1 --data model/tokens.npy");

    // The same ids under another name are the same data.
    let moved = folder.path().join("moved.npy");
    fs::copy(model.join("tokens.npy"), &moved).unwrap();
    let said = train("--steps 2 --data moved.npy");
    let resuming =
        "Resuming after step 1 from run/step-00000001\n  `--steps` was 1, and is now 2\n";
    assert!(said.starts_with("Read moved.npy") && said.ends_with(resuming), "{said}");

    // One other id under the same name is other data.
    let mut ids = fs::read(&moved).unwrap();
    ids[4000] ^= 1;
    fs::write(&moved, ids).unwrap();
    let said = train("--steps 3 --data moved.npy --lr 0.002 --lr-schedule cosine --mesh fsdp=2");
    let warnings = said.lines().filter(|line| line.contains("WARN"));
    let flags: Vec<_> = warnings.map(|line| line.split('`').nth(1).unwrap()).collect();
    assert_eq!(flags, ["--data", "--lr", "--lr-schedule", "--steps"], "{said}");
    assert!(said.contains("`--lr` was 0.0001, and is now 0.002"), "{said}");
    assert!(said.contains("`--mesh` was data=1, and is now fsdp=2"), "{said}");
}
