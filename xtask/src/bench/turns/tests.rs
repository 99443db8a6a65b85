//! Small shell scripts stand in for the programs. They wait for each other's states, and never for
//! the clock.

use std::fs;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use super::*;

/// What every script may call.
const LIBRARY: &str = r#"
    state() { cut -d ' ' -f 3 "/proc/$1/stat"; }
    # Prints a step's line, and does not go on before it has been stopped and continued.
    end_step() {
        continued=
        trap 'continued=yes' CONT
        echo "{\"step\": $1, \"loss\": $1.5}"
        until [ "$continued" ]; do sleep 0.01; done
    }
    # Starts a child that would outlive the test, and adds it and the script to the file `pids`.
    start_child() { sleep 1000 & echo $$ $! >> pids; }
"#;

fn script(name: &str, folder: &Path, body: &str) -> Program {
    let mut command = Command::new("sh");
    command.current_dir(folder).arg("-c").arg(format!("{LIBRARY}\n{body}"));
    Program { name: name.into(), command }
}

/// Waits until every process in the file `pids` is dead, and fails if one lives on.
fn check_all_killed(folder: &Path) {
    let pids = fs::read_to_string(folder.join("pids")).unwrap();
    assert!(!pids.is_empty());
    for pid in pids.split_whitespace() {
        let is_dead = || match fs::read_to_string(format!("/proc/{pid}/stat")) {
            Ok(stat) => stat.contains(") Z "),
            Err(_) => true,
        };
        for _ in 0..6000 {
            if !is_dead() {
                thread::sleep(Duration::from_millis(10));
            }
        }
        assert!(is_dead(), "process {pid} is left over");
    }
}

#[test]
fn programs_alternate_while_the_other_and_its_children_are_stopped() {
    let folder = tempfile::tempdir().unwrap();
    let program = |name: &str, other: &str| {
        let body = format!(
            r#"
            start_child; echo $! > {name}-child
            echo 'a line from a library'
            for step in 1 2 3 4; do
                if [ -e {other}-child ]; then
                    tries=0
                    until [ "$(state "$(cat {other}-child)")" = T ]; do
                        [ $((tries += 1)) -lt 3000 ] || exit 1
                        sleep 0.01
                    done
                fi
                printf {name}$step, >> order
                end_step $step
            done
            echo '{{"peak_rss_mb": 7, "compile_seconds": 0.25}}'
            "#
        );
        script(name, folder.path(), &body)
    };
    let (mut a, mut b) = (program("a", "b"), program("b", "a"));
    let runs = take_turns(&mut [&mut a, &mut b], 4, &AtomicBool::new(false)).unwrap();

    let order = fs::read_to_string(folder.path().join("order")).unwrap();
    assert_eq!(order, "a1,b1,a2,b2,a3,b3,a4,b4,");
    assert_eq!(runs.len(), 2);
    for run in runs {
        assert_eq!(run.seconds.len(), 2, "the warm-up is not timed");
        assert_eq!(run.losses, [1.5, 2.5, 3.5, 4.5]);
        assert_eq!(run.summary.peak_rss_mb, Some(7.0));
        assert_eq!(run.summary.compile_seconds, Some(0.25));
    }
    check_all_killed(folder.path());
}

#[test]
fn steps_that_end_in_one_turn_shorten_every_run_alike() {
    let folder = tempfile::tempdir().unwrap();
    let steady = "for step in 1 2 3 4; do end_step $step; done; echo '{\"step\": 5}'";
    // One write has the lines of two steps.
    let hasty = r#"
        end_step 1; end_step 2
        continued=
        printf '{"step": 3, "loss": 3.5}\n{"step": 4, "loss": NaN}\n' > lines; cat lines
        until [ "$continued" ]; do sleep 0.01; done
        end_step 5
    "#;
    let mut steady = script("steady", folder.path(), steady);
    let mut hasty = script("hasty", folder.path(), hasty);
    let runs = take_turns(&mut [&mut steady, &mut hasty], 5, &AtomicBool::new(false)).unwrap();
    assert_eq!(runs[0].seconds.len(), 2);
    assert_eq!(runs[1].seconds.len(), 2);
    assert_eq!(runs[1].losses.len(), 5);
    assert!(runs[1].losses[3].is_nan());
}

#[test]
fn a_failure_is_reported_and_kills_every_process() {
    let folder = tempfile::tempdir().unwrap();
    let mut good = script("good", folder.path(), "start_child; end_step 1; end_step 2; end_step 3");
    // Its child keeps the output open.
    let failing = "start_child; end_step 1; echo 'out of memory' >&2; exit 3";
    let mut bad = script("bad", folder.path(), failing);
    let error = take_turns(&mut [&mut good, &mut bad], 3, &AtomicBool::new(false)).unwrap_err();
    assert_eq!(format!("{error:#}"), "bad: it failed: out of memory");
    check_all_killed(folder.path());
}

#[test]
fn a_program_with_too_few_steps_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let mut short = script("short", folder.path(), "end_step 1");
    let error = take_turns(&mut [&mut short], 3, &AtomicBool::new(false)).unwrap_err();
    assert_eq!(format!("{error:#}"), "short: it ended after 1 steps");
}

#[test]
fn an_interrupt_kills_the_stopped_and_the_running() {
    let folder = tempfile::tempdir().unwrap();
    let mut stopped = script("stopped", folder.path(), "start_child; end_step 1");
    let mut running = script("running", folder.path(), "start_child; touch started; wait");
    let interrupted = AtomicBool::new(false);
    let error = thread::scope(|scope| {
        let turns = scope.spawn(|| take_turns(&mut [&mut stopped, &mut running], 3, &interrupted));
        while !folder.path().join("started").exists() && !turns.is_finished() {
            thread::sleep(Duration::from_millis(10));
        }
        interrupted.store(true, Ordering::SeqCst);
        turns.join().unwrap().unwrap_err()
    });
    assert_eq!(format!("{error:#}"), "running: interrupted");
    check_all_killed(folder.path());
}
