//! The CPU backend against the interpreter.

mod limits;
mod random;
mod windows;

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
fn collectives_of_small_and_large_pieces_in_small_and_large_groups() {
    let cpu = Cpu::with_cores(2);
    for (devices, width) in [(48, 3), (3, 1), (3, 700)] {
        let mut b = Builder::new();
        let x = b.input(Type::new(DType::F32, [2, devices, width]));
        let kinds = [
            Collective::AllReduce(Reducer::Sum),
            Collective::AllReduce(Reducer::Max),
            Collective::ReduceScatter(1),
            Collective::AllToAll { split: 1, concat: 2 },
        ];
        let collective = |kind| Op::Collective { axes: Axis::new(1, devices).into(), kind };
        let mut outputs: Vec<_> = kinds.map(|kind| b.op(collective(kind), &[x])).into();
        for dim in 0..3 {
            outputs.push(b.op(collective(Collective::AllGather(dim)), &[outputs[2]]));
        }
        // As in an uneven split, one shard is half padding, and the last is nothing else.
        let rows = 2 * devices - 3;
        let uneven = b.input(Type::new(DType::F32, [2, rows, width]));
        let padded = b.pad_dim(uneven, 1, meshloom_ir::Padding::edges(0, 3), 0);
        let shard = b.op(collective(Collective::ReduceScatter(1)), &[padded]);
        let gathered = b.op(collective(Collective::AllGather(1)), &[shard]);
        outputs.extend([shard, b.narrow(gathered, 1, 0, rows)]);
        let program = Program::new(b.finish(outputs).unwrap(), cpu.devices(devices).unwrap());
        conformance::compare(&cpu, &program, 1).unwrap();
    }
}

#[test]
fn threads_share_the_terms_of_a_deep_product() {
    let mut b = Builder::new();
    // Whole numbers, whose sums are exact in any order.
    let [x, y, bias] = [[5000, 20], [5000, 50], [20, 50]].map(|shape| {
        let input = b.input(Type::new(DType::F32, shape));
        b.unary(meshloom_ir::UnaryOp::Floor, input)
    });
    let product = b.dot(x, y, &[], &[(0, 0)]);
    let sum = b.add(product, bias);
    let positive = b.with_scalar(BinaryOp::Max, sum, 0);
    let totals = b.sum(positive, &[0]);
    let cpu = Cpu::with_cores(3);
    let program = Program::new(b.finish([positive, totals]).unwrap(), cpu.devices(1).unwrap());
    conformance::compare(&cpu, &program, 1).unwrap();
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
fn a_device_that_expects_a_follower_to_lead_is_an_error_and_not_a_hang() {
    let [across, down] = [Axis::new(1, 2), Axis::new(2, 2)];
    let sum = |axis: Axis| Op::Collective {
        axes: axis.into(),
        kind: Collective::AllReduce(Reducer::Sum),
    };
    let ty = Type::new(DType::F32, [4]);
    let branch = |op: Op| {
        let graph = meshloom_ir::Graph::build(std::slice::from_ref(&ty), |b, x| vec![b.op(op, x)]);
        Arc::new(graph.unwrap())
    };
    let mut b = Builder::new();
    let index = b.op(Op::AxisIndex(across.into()), &[]);
    let x = b.full(ty.clone(), 1);
    let y = b.node(Op::Case, &[index, x], vec![branch(sum(down)), branch(Op::Barrier)]);
    let z = b.op(sum(across), &y);
    let cpu = Cpu::new();
    let program = Program::new(b.finish([z]).unwrap(), cpu.devices(4).unwrap());
    let error = cpu.compile(&program).unwrap().run(vec![vec![]; 4]).unwrap_err().to_string();
    assert!(error.contains("a collective"), "{error}");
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

#[test]
fn arithmetic_on_the_words_of_i64_is_exact() {
    use meshloom_ir::{Direction, Graph, Padding, UnaryOp};

    let word = 1i64 << 32;
    let edges = [0, 1, -1, 7, -100, word / 2, word - 1, word, -word, 0x1234_5678_9abc_def1];
    let edges = [&edges[..], &[-word / 2, -0x0fed_cba9_8765_4321, i64::MAX, i64::MIN]].concat();
    let count = edges.len();
    let input = Literal::new([count], &edges).unwrap();
    let graph = Graph::build(std::slice::from_ref(input.ty()), |b, x| {
        use BinaryOp::*;
        use Direction::*;
        let [rows, columns] = [0, 1].map(|dim| b.broadcast(x[0], &[count, count], &[dim]));
        let mut results = Vec::new();
        for op in [Add, Sub, Mul, Max, Min, And, Or, Xor, Div] {
            results.push(b.binary(op, rows, columns));
        }
        for direction in [Eq, Ne, Lt, Le, Gt, Ge] {
            results.push(b.compare(direction, rows, columns));
        }
        for dtype in [DType::Bool, DType::I32, DType::U32, DType::F32, DType::I8] {
            let narrow = b.convert(results[1], dtype);
            results.extend([narrow, b.convert(narrow, DType::I64)]);
        }
        results.extend([UnaryOp::Neg, UnaryOp::Not].map(|op| b.unary(op, rows)));
        let index = b.op(Op::Iota { ty: input.ty().clone(), dim: 0 }, &[]);
        let shifted = b.pad_dim(x[0], 0, Padding::edges(-2, 2), -word - 5);
        let mixed = b.sub(shifted, index);
        let reversed = b.op(Op::Reverse(vec![0]), &[mixed]);
        let joined = b.concat(&[reversed, x[0]], 0);
        results.push(b.clamp(joined, -3, word + 3));
        results
    })
    .unwrap();
    let expected = meshloom_eval::run(&graph, std::slice::from_ref(&input)).unwrap();

    let cpu = Cpu::new();
    let devices = cpu.devices(1).unwrap();
    let argument = cpu.put(devices[0], &input).unwrap();
    let outputs = cpu.compile(&Program::new(graph, devices)).unwrap().run(vec![vec![argument]]);
    let found: Vec<_> = outputs.unwrap()[0].iter().map(|buffer| cpu.get(buffer).unwrap()).collect();
    assert_eq!(found, expected);
}
