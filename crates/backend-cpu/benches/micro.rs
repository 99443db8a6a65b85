//! The machine's limits, and each kernel and collective as a program of its own.
//!
//! An argument keeps only the rows whose names contain it.

use std::time::{Duration, Instant};

use meshloom_backend::{Client, Program};
use meshloom_backend_cpu::Cpu;
use meshloom_ir::{
    Activation, BinaryOp, Builder, Collective, Composite, DType, Literal, Op, Padding, Real,
    Reducer, Type, UnaryOp, Value, WindowDim,
};
use meshloom_kernels::{Isa, peak_flops};
use meshloom_mesh::Axis;

/// What one call does, from which its rate follows.
#[derive(Clone, Copy)]
enum Work {
    Flops(usize),
    /// The `f32` elements that must be read or written.
    Elements(usize),
    Call,
}

fn main() {
    let isa = Isa::best();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    println!("| Benchmark ({cores} cores, {}) | Microseconds | Rate |\n|---|--:|--:|", isa.name());
    measure("peak of fused multiply-adds", Work::Flops(cores * peak_flops(isa, 1 << 22)), || {
        std::thread::scope(|scope| {
            (0..cores).for_each(|_| drop(scope.spawn(|| peak_flops(isa, 1 << 22))))
        });
    });
    program("memory bandwidth: scale 256 MiB in place", 1, Work::Elements(2 << 26), |b| {
        let x = floats(b, &[1 << 26]);
        vec![b.unary(UnaryOp::Neg, x)]
    });
    products();
    narrow_products();
    windows();
    loops();
    composites();
    collectives();
    for count in [1, 200] {
        program(&format!("dispatch: {count} of f32[8] on 2 devices"), 2, Work::Call, |b| {
            let inputs: Vec<_> = (0..count).map(|_| floats(b, &[4])).collect();
            inputs.into_iter().map(|x| b.with_scalar(BinaryOp::Add, x, 1)).collect()
        });
    }
}

fn products() {
    for [m, k, n] in
        [[512, 768, 3072], [512, 3072, 768], [512, 576, 192], [128, 512, 2048], [512, 768, 50257]]
    {
        let passes = [
            ("forward", [m, k], [k, n], (1, 0)),
            ("input gradient", [m, n], [k, n], (1, 1)),
            ("weight gradient", [m, k], [m, n], (0, 0)),
        ];
        for (pass, left, right, contract) in passes {
            program(&format!("dot {m}x{k}x{n}, {pass}"), 1, Work::Flops(2 * m * k * n), |b| {
                let [left, right] = [left, right].map(|shape| floats(b, &shape));
                vec![b.dot(left, right, &[], &[contract])]
            });
        }
    }
}

fn narrow_products() {
    for [m, k, n] in [[512, 768, 3072], [1, 768, 50257]] {
        program(&format!("dot {m}x{k}x{n} in bf16"), 1, Work::Flops(2 * m * k * n), |b| {
            let factors = [[m, k], [n, k]].map(|shape| b.input(Type::new(DType::BF16, shape)));
            vec![b.dot(factors[0], factors[1], &[], &[(1, 1)])]
        });
    }
}

fn windows() {
    let sliding = WindowDim { padding: Padding::edges(1, 1), ..WindowDim::new(3) };
    let [images, side, channels] = [16, 56, 64];
    let elements = images * side * side * channels;
    for (name, groups) in [("convolution", 1), ("depthwise convolution", channels)] {
        let width = channels / groups;
        program(&format!("{name}, 3x3"), 1, Work::Flops(2 * 9 * elements * width), |b| {
            let x = floats(b, &[images, side, side, groups, width]);
            let kernel = floats(b, &[3, 3, groups, width, width]);
            vec![b.op(Op::Conv { window: vec![sliding; 2], dtype: DType::F32 }, &[x, kernel])]
        });
    }
    program("max-pooling, 3x3", 1, Work::Elements(2 * elements), |b| {
        let x = floats(b, &[images, side, side, channels]);
        let window = vec![WindowDim::new(1), sliding, sliding, WindowDim::new(1)];
        vec![b.op(Op::ReduceWindow { window, reducer: Reducer::Max }, &[x])]
    });
}

/// Updates the first three inputs, and gives the gradient's sum of squares.
fn adamw(b: &mut Builder, [weight, mean, variance]: [Value; 3], gradient: Value) -> Vec<Value> {
    let square = b.mul(gradient, gradient);
    let norm = b.sum(square, &[0, 1]);
    let mut blend = |old, new, keep: f64| {
        let [old, new] = [(old, keep), (new, 1.0 - keep)]
            .map(|(x, share)| b.with_scalar(BinaryOp::Mul, x, share));
        b.add(old, new)
    };
    let mean = blend(mean, gradient, 0.9);
    let variance = blend(variance, square, 0.999);
    let deviation = b.unary(UnaryOp::Sqrt, variance);
    let [weight, step, deviation] = [(weight, 0.999_999), (mean, 1e-4), (deviation, 1.1)]
        .map(|(x, factor)| b.with_scalar(BinaryOp::Mul, x, factor));
    let deviation = b.with_scalar(BinaryOp::Add, deviation, 1e-8);
    let step = b.binary(BinaryOp::Div, step, deviation);
    vec![b.sub(weight, step), mean, variance, norm]
}

fn loops() {
    let [m, k, n] = [512, 3072, 3072];
    program("AdamW on 36 MiB", 1, Work::Elements(7 * k * n), |b| {
        let state = [(); 3].map(|()| floats(b, &[k, n]));
        let gradient = floats(b, &[k, n]);
        adamw(b, state, gradient)
    });
    program("AdamW on 36 MiB, with its gradient's dot", 1, Work::Flops(2 * m * k * n), |b| {
        let state = [(); 3].map(|()| floats(b, &[k, n]));
        let x = floats(b, &[m, k]);
        let dy = floats(b, &[m, n]);
        let gradient = b.dot(x, dy, &[], &[(0, 0)]);
        adamw(b, state, gradient)
    });
    let shape = [512, 3072];
    let one_pass = |name, passes: usize, build: fn(&mut Builder, Value) -> Value| {
        program(&format!("{name} 512x3072"), 1, Work::Elements(passes * 512 * 3072), |b| {
            let x = floats(b, &shape);
            vec![x, build(b, x)]
        });
    };
    one_pass("GELU", 2, |b, x| {
        b.op(Op::Composite(Composite::Activation(Activation::GeluTanh)), &[x])
    });
    one_pass("transpose", 2, |b, x| b.transpose(x, &[1, 0]));
    one_pass("sums of columns", 1, |b, x| b.sum(x, &[0]));
    one_pass("sums of rows", 1, |b, x| b.sum(x, &[1]));
}

fn composites() {
    let call =
        |b: &mut Builder, op, operands: &[Value]| b.node(Op::Composite(op), operands, Vec::new());
    for [batch, seq] in [[4, 128], [1, 1024]] {
        // Seven products, over the visible half of the scores.
        program(
            &format!("causal attention {batch}x{seq}x12x64, both passes"),
            1,
            Work::Flops(7 * batch * seq * seq * 768),
            |b| {
                let q = floats(b, &[batch, seq, 12, 1, 64]);
                let scale = Real(0.125);
                let [k, v] = [(); 2].map(|()| floats(b, &[batch, seq, 12, 64]));
                let positions = b.iota(&[seq], 0);
                let limits = b.with_scalar(BinaryOp::Add, positions, 1);
                let out = call(b, Composite::Attention { scale }, &[q, k, v, limits]);
                [
                    &[q, k, v][..],
                    &call(
                        b,
                        Composite::AttentionBackward { scale },
                        &[q, k, v, limits, out[0], out[1], q],
                    ),
                ]
                .concat()
            },
        );
    }
    program("layer norm 512x768, both passes", 1, Work::Elements(5 * 512 * 768), |b| {
        let x = floats(b, &[512, 768]);
        let scale = floats(b, &[768]);
        let y = call(b, Composite::Norm { epsilon: Real(1e-5), centred: true }, &[x, scale, scale]);
        [
            &[x, scale][..],
            &call(b, Composite::NormBackward { centred: true }, &[x, scale, y[1], y[2], y[0]]),
        ]
        .concat()
    });
    program("cross-entropy 512x50257, both passes", 1, Work::Elements(3 * 512 * 50257), |b| {
        let logits = floats(b, &[512, 50257]);
        let targets = b.iota(&[512], 0);
        let valid = b.scalar(DType::I32, 50257);
        let loss = call(b, Composite::CrossEntropy, &[logits, targets, valid]);
        let ones = b.full_like(loss[0], 1);
        call(b, Composite::CrossEntropyBackward, &[logits, targets, loss[0], ones, ones]).into_vec()
    });
}

fn collectives() {
    let kinds = [
        Collective::AllReduce(Reducer::Sum),
        Collective::AllGather(0),
        Collective::ReduceScatter(0),
        Collective::AllToAll { split: 0, concat: 1 },
        Collective::Permute(vec![(0, 1), (1, 0)]),
    ];
    for (kind, rows) in kinds.into_iter().flat_map(|kind| [(kind.clone(), 2), (kind, 4096)]) {
        let op = Op::Collective { axes: Axis::new(1, 2).into(), kind };
        program(
            &format!("{} of {rows} KiB on 2 devices", op.name()),
            2,
            Work::Elements(2 * rows * 256),
            |b| {
                let x = floats(b, &[rows, 256]);
                vec![x, b.op(op, &[x])]
            },
        );
    }
}

fn floats(b: &mut Builder, shape: &[usize]) -> Value {
    b.input(Type::new(DType::F32, shape))
}

/// Measures a program. An output that has the type of the input at its place replaces it.
fn program(name: &str, devices: usize, work: Work, build: impl FnOnce(&mut Builder) -> Vec<Value>) {
    if !is_wanted(name) {
        return;
    }
    let cpu = Cpu::new();
    let mut b = Builder::new();
    let outputs = build(&mut b);
    let mut program = Program::new(b.finish(outputs).unwrap(), cpu.devices(devices).unwrap());
    let [inputs, outputs] =
        [program.graph.inputs(), program.graph.outputs()].map(|values| program.graph.types(values));
    let state = inputs.iter().zip(&outputs).take_while(|(input, output)| input == output).count();
    program.aliases = (0..state).map(|index| (index, index)).collect();
    let executable = cpu.compile(&program).unwrap();
    let data =
        |ty: &Type| Literal::from_fn(ty.clone(), |index| (index * 7919 % 1000 + 1) as f32 * 1e-3);
    let upload = |&device| inputs.iter().map(|ty| cpu.put(device, &data(ty)).unwrap()).collect();
    let mut arguments: Vec<Vec<_>> = program.devices.iter().map(upload).collect();
    measure(name, work, || {
        let kept: Vec<_> = arguments.iter().map(|own| own[state..].to_vec()).collect();
        arguments = executable.run(std::mem::take(&mut arguments)).unwrap();
        for (own, kept) in arguments.iter_mut().zip(kept) {
            drop(own.splice(state.., kept));
        }
    });
}

/// Prints the median time of `call`, over at least five calls and a quarter of a second.
fn measure(name: &str, work: Work, mut call: impl FnMut()) {
    if !is_wanted(name) {
        return;
    }
    let start = Instant::now();
    let mut times = Vec::new();
    while times.len() < 5 || start.elapsed() < Duration::from_millis(250) {
        let before = Instant::now();
        call();
        times.push(before.elapsed());
    }
    times.sort();
    let seconds = times[times.len() / 2].as_secs_f64();
    let rate = match work {
        Work::Flops(flops) => format!("{:.0} GFLOP/s", flops as f64 / seconds / 1e9),
        Work::Elements(elements) => format!("{:.1} GB/s", 4.0 * elements as f64 / seconds / 1e9),
        Work::Call => String::new(),
    };
    println!("| {name} | {:.1} | {rate} |", seconds * 1e6);
}

fn is_wanted(name: &str) -> bool {
    std::env::args()
        .skip(1)
        .filter(|argument| !argument.starts_with('-'))
        .all(|part| name.contains(&part))
}
