//! Each test starts copies of itself on loopback, and runs its body in them.

use std::process::{Command, Output};
use std::time::Duration;

/// This test, to be run alone in a new process.
fn this_test() -> [String; 4] {
    let program = std::env::current_exe().unwrap().display().to_string();
    [program, std::thread::current().name().unwrap().into(), "--exact".into(), "--nocapture".into()]
}

fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into()
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_refuses_to_be_one_of_several() {
    if meshloom_mpi::launched_processes() > 1 {
        return eprintln!("{}", meshloom_mpi::start(Duration::ZERO).unwrap_err());
    }
    let [program, arguments @ ..] = this_test();
    let output =
        Command::new(program).args(arguments).env("OMPI_COMM_WORLD_SIZE", "4").output().unwrap();
    assert!(text(&output).contains("one of 4 processes, but it was built without MPI"));
}

#[cfg(feature = "mpi")]
mod launched {
    use std::sync::Arc;

    use meshloom_backend::{Client, Communicator, Program, conformance};
    use meshloom_backend_cpu::Cpu;
    use meshloom_ir::{Builder, Collective, DType, Op, Reducer, Type};
    use meshloom_mesh::Axis;

    use super::*;

    /// Runs `body` in `count` processes. The test that launched them gets their outcome.
    fn launch(
        count: usize,
        seconds: u64,
        body: impl FnOnce(Arc<dyn Communicator>),
    ) -> Option<(bool, String)> {
        let job = meshloom_mpi::start(Duration::from_secs(seconds)).unwrap();
        if let Some(communicator) = job.communicator() {
            body(communicator);
            job.finish().unwrap();
            return None;
        }
        let loopback = "--allow-run-as-root --oversubscribe --bind-to none --mca btl self,tcp \
                        --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo -np";
        let mut mpirun = Command::new("mpirun");
        let output = mpirun
            .args(loopback.split_whitespace())
            .arg(count.to_string())
            .args(this_test())
            .output()
            .unwrap();
        Some((output.status.success(), text(&output)))
    }

    /// A sum of `size` ones over two devices, in one process each.
    fn all_reduce(cpu: &Cpu, size: usize) -> Program {
        let mut b = Builder::new();
        let x = b.full(Type::new(DType::F32, [size]), 1);
        let sum = b.op(
            Op::Collective {
                axes: Axis::new(1, 2).into(),
                kind: Collective::AllReduce(Reducer::Sum),
            },
            &[x],
        );
        Program::new(b.finish([sum]).unwrap(), cpu.devices(2).unwrap())
    }

    fn collectives_conform(count: usize) {
        let outcome = launch(count, 60, |communicator| {
            let report = conformance::collectives(&Cpu::new().joined(communicator));
            assert!(report.failed.is_empty() && report.passed.len() > 10, "{report}");
        });
        outcome.inspect(|(success, text)| assert!(success, "{text}"));
    }

    #[test]
    fn two_processes_conform() {
        collectives_conform(2);
    }

    #[test]
    fn three_processes_conform() {
        collectives_conform(3);
    }

    #[test]
    fn messages_keep_their_order_and_keys_reach_everyone() {
        let outcome = launch(3, 60, |all| {
            let own = all.process();
            let next = (all.process() + 1) % 3;
            let previous = (all.process() + 2) % 3;
            for (tag, size) in [(7, 3_000_000), (8, 0), (7, 5)] {
                all.send(next, tag, vec![own as u8; size]).unwrap();
            }
            for (tag, size) in [(8, 0), (7, 3_000_000), (7, 5)] {
                assert!(all.receive(previous, tag).unwrap() == vec![previous as u8; size]);
            }
            all.publish(&[own as u8, 0], &[9, own as u8]).unwrap();
            for other in [0, 1, 2, 1] {
                assert_eq!(all.lookup(&[other, 0], Duration::MAX), Some(vec![9, other]));
            }
            assert_eq!(all.lookup(b"absent", Duration::ZERO), None);
        });
        outcome.inspect(|(success, text)| assert!(success, "{text}"));
    }

    #[test]
    fn processes_with_different_programs_find_out_while_compiling() {
        let outcome = launch(2, 60, |communicator| {
            let cpu = Cpu::new().joined(communicator);
            let error = cpu.compile(&all_reduce(&cpu, 4 + cpu.process())).unwrap_err();
            assert_eq!(error.to_string(), "processes 0 and 1 disagree on the program");
        });
        outcome.inspect(|(success, text)| assert!(success, "{text}"));
    }

    #[test]
    fn a_stall_names_the_collective_and_ends_the_job() {
        let outcome = launch(2, 3, |communicator| {
            let cpu = Cpu::new().joined(communicator);
            let executable = cpu.compile(&all_reduce(&cpu, 4)).unwrap();
            while cpu.process() == 1 {
                std::thread::park();
            }
            executable.run(vec![Vec::new()]).unwrap();
        });
        let named = "waited 3s for an all-reduce among the processes [0, 1]";
        outcome.inspect(|(success, text)| assert!(!success && text.contains(named), "{text}"));
    }

    #[test]
    fn a_death_ends_the_job_without_a_timeout() {
        let outcome = launch(2, 600, |all| match all.process() {
            0 => drop(all.receive(1, 0).unwrap()),
            _ => std::process::exit(3),
        });
        outcome.inspect(|(success, text)| assert!(!success && !text.contains("gave up"), "{text}"));
    }
}
