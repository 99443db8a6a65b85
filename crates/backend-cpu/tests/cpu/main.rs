//! The CPU backend against the interpreter.

mod limits;
mod random;

use std::sync::Arc;

use meshloom_backend::{Client, Program, conformance};
use meshloom_backend_cpu::Cpu;
use meshloom_ir::{BinaryOp, Builder, Collective, DType, Literal, Op, Reducer, Type};
use meshloom_mesh::Axis;

#[test]
fn conforms() {
    let report = conformance::run(&Cpu::with_cores(3));
    assert!(report.failed.is_empty() && report.skipped.is_empty(), "{report}");
}

#[test]
fn random_graphs_survive_fusion_and_memory_planning() {
    let cpu = Cpu::with_cores(3);
    for seed in 0..400 {
        // One graph in sixteen is large enough to be shared among threads.
        let sizes = if seed % 16 == 0 { [5, 130, 77] } else { [2, 6, 17] };
        let (graph, aliases) = random::graph(seed, sizes);
        let mut program = Program::new(graph, cpu.devices(1).unwrap());
        program.aliases = aliases;
        if let Err(error) = conformance::compare(&cpu, &program, seed) {
            panic!("seed {seed}: {error}\n{}aliases: {:?}", program.graph, program.aliases);
        }
    }
}

#[test]
fn a_device_that_skips_a_collective_is_an_error_and_not_a_hang() {
    let axes = Axis::new(1, 2).into();
    let ty = Type::new(DType::F32, [4]);
    let branch = |op: Op| {
        let mut b = Builder::new();
        let x = b.input(ty.clone());
        let y = b.op(op, &[x]);
        Arc::new(b.finish([y]).unwrap())
    };
    let mut b = Builder::new();
    let index = b.op(Op::AxisIndex(Axis::new(1, 2).into()), &[]);
    let x = b.full(ty.clone(), 1);
    let branches = vec![
        branch(Op::Collective { axes, kind: Collective::AllReduce(Reducer::Sum) }),
        branch(Op::Barrier),
    ];
    let y = b.node(Op::Case, &[index, x], branches);
    let cpu = Cpu::new();
    let executable =
        cpu.compile(&Program::new(b.finish(y).unwrap(), cpu.devices(2).unwrap())).unwrap();
    let error = executable.run(vec![vec![], vec![]]).unwrap_err();
    assert_eq!(error.to_string(), "a collective waits for device 1, which never reaches it");
}

#[test]
fn a_transferred_buffer_is_not_overwritten_under_its_other_holder() {
    let mut b = Builder::new();
    let x = b.input(Type::scalar(DType::F32));
    let next = b.with_scalar(BinaryOp::Add, x, 1);
    let cpu = Cpu::new();
    let devices = cpu.devices(2).unwrap();
    let mut program = Program::new(b.finish([next]).unwrap(), vec![devices[1]]);
    program.aliases.push((0, 0));
    let original = cpu.put(devices[0], &Literal::scalar(DType::F32, 5)).unwrap();
    let moved = cpu.transfer(original.clone(), devices[1]).unwrap();
    let outputs = cpu.compile(&program).unwrap().run(vec![vec![moved]]).unwrap();
    assert_eq!(
        [&original, &outputs[0][0]].map(|buffer| cpu.get(buffer).unwrap().to_f64s()),
        [[5.0], [6.0]]
    );
}
