//! Programs that are small to write and would be huge to run carelessly.

use meshloom_backend::{Client, Program, Result, connect};
use meshloom_backend_cpu::Cpu;
use meshloom_ir::{
    Builder, Collective, DType, Graph, Literal, Op, Padding, Reducer, Type, UnaryOp, Value,
    WindowDim,
};
use meshloom_mesh::Axis;

const HUGE: usize = Type::MAX_DIM;

fn run(client: &dyn Client, graph: &Graph) -> Result<Vec<f64>> {
    let executable = client.compile(&Program::new(graph.clone(), client.devices(1)?))?;
    Ok(client.get(&executable.run(vec![vec![]])?[0][0])?.to_f64s())
}

/// The graph that applies `op` to 1, 2, 3... in `shape`.
fn graph(shape: &[usize], op: impl FnOnce(&mut Builder, Value) -> Value) -> Graph {
    let mut b = Builder::new();
    let x = b.constant(Literal::from_fn(Type::new(DType::F32, shape), |at| at + 1));
    let y = op(&mut b, x);
    b.finish([y]).unwrap()
}

fn pooled(shape: &[usize], window: WindowDim, reducer: Reducer) -> Graph {
    let window = vec![window; shape.len()];
    graph(shape, |b, x| b.op(Op::ReduceWindow { window, reducer }, &[x]))
}

#[track_caller]
fn check(graph: &Graph, expected: &[f64]) {
    let reference = connect("reference", &Default::default()).unwrap();
    assert_eq!(run(&Cpu::new(), graph).unwrap(), expected);
    assert_eq!(run(&*reference, graph).unwrap(), expected);
}

/// Two windows of one element: the first element, and the last place of a huge padding.
fn far_apart(stride: usize) -> WindowDim {
    WindowDim { stride, padding: Padding::edges(0, stride as i64 - 1), ..WindowDim::new(1) }
}

#[test]
fn windows_far_apart_need_no_room_between_them() {
    let none = f64::NEG_INFINITY;
    // Padded, these have 2^64 bytes, 2^64 elements and 1.6 GB.
    check(&pooled(&[2, 2], far_apart(HUGE), Reducer::Max), &[1.0, none, none, none]);
    let mut corner = [0.0; 16];
    corner[0] = 1.0;
    check(&pooled(&[2; 4], far_apart(65_535), Reducer::Sum), &corner);
    check(&pooled(&[2, 2], far_apart(20_000), Reducer::Max), &[1.0, none, none, none]);

    let padding = Padding { interior: HUGE - 1, ..Padding::default() };
    let dilated = WindowDim { stride: HUGE, padding, ..WindowDim::new(1) };
    check(&pooled(&[2, 2], dilated, Reducer::Max), &[1.0, 2.0, 3.0, 4.0]);
}

#[test]
fn a_window_that_is_nearly_all_padding_costs_only_its_elements() {
    // The first window ends on the first element, and the second holds both.
    let window = WindowDim { padding: Padding::edges(HUGE as i64 - 1, 0), ..WindowDim::new(HUGE) };
    check(&pooled(&[2, 2], window, Reducer::Sum), &[1.0, 3.0, 4.0, 10.0]);
}

#[test]
fn a_convolution_keeps_each_weight_with_its_place() {
    // The first window has the second weight on the first element, and the second window the
    // first weight on the second element.
    let gap = 1 << 30;
    let window = WindowDim {
        size: 2,
        stride: gap + 1,
        dilation: gap,
        padding: Padding::edges(gap as i64, gap as i64),
    };
    let convolved = graph(&[1, 2, 2, 1, 1], |b, x| {
        let weights = Literal::new([2, 2, 1, 1, 1], &[1000f32, 100.0, 10.0, 1.0]).unwrap();
        let kernel = b.constant(weights);
        b.op(Op::Conv { window: vec![window; 2], dtype: DType::F32 }, &[x, kernel])
    });
    check(&convolved, &[1.0, 20.0, 300.0, 4000.0]);
}

#[test]
fn work_past_the_limit_is_refused_by_name() {
    let window = WindowDim::new(1 << 15);
    let graph = graph(&[], |b, x| {
        let x = b.broadcast(x, &[1 << 16; 2], &[]);
        b.op(Op::ReduceWindow { window: vec![window; 2], reducer: Reducer::Sum }, &[x])
    });
    let error = run(&Cpu::new(), &graph).unwrap_err().to_string();
    assert!(error.contains("`reduce_window`") && error.contains("limit of 2^48"), "{error}");
}

#[test]
fn running_out_of_memory_is_an_error() {
    // 2^49 bytes are more than an address space holds, however the system overcommits.
    let graph = graph(&[], |b, x| {
        let x = b.broadcast(x, &[1 << 24, 1 << 23], &[]);
        let x = b.convert(x, DType::F64);
        b.unary(UnaryOp::Cbrt, x)
    });
    let reference = connect("reference", &Default::default()).unwrap();
    for client in [&Cpu::new(), &*reference] {
        let error = run(client, &graph).unwrap_err().to_string();
        assert!(error.starts_with("out of memory while allocating"), "{error}");
    }
}

#[test]
fn a_collective_over_overlapping_axes_is_refused() {
    let axes = [Axis::new(1, 2), Axis::new(1, 3)].into_iter().collect();
    let kind = Collective::AllReduce(Reducer::Sum);
    let graph = graph(&[4], |b, x| b.op(Op::Collective { axes, kind }, &[x]));
    let cpu = Cpu::new();
    let error = cpu.compile(&Program::new(graph, cpu.devices(6).unwrap())).unwrap_err();
    assert!(error.to_string().contains("axes overlap"), "{error}");
}

#[test]
fn a_cast_that_keeps_the_bits_works_in_place() {
    let mut b = Builder::new();
    let x = b.input(Type::new(DType::I32, [3]));
    let y = b.convert(x, DType::U32);
    let y = b.bitcast(y, DType::I32);
    let cpu = Cpu::new();
    let devices = cpu.devices(1).unwrap();
    let input = cpu.put(devices[0], &Literal::new([3], &[7, -1, 0]).unwrap()).unwrap();
    let mut program = Program::new(b.finish([y]).unwrap(), devices);
    program.aliases.push((0, 0));
    let outputs = cpu.compile(&program).unwrap().run(vec![vec![input]]).unwrap();
    assert_eq!(cpu.get(&outputs[0][0]).unwrap().to_f64s(), [7.0, -1.0, 0.0]);
}
