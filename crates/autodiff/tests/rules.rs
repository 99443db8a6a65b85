//! Every rule against finite differences.

use std::sync::Arc;

use meshloom_autodiff::{Error, expand, gradient, remat_layers};
use meshloom_eval::run as evaluate;
use meshloom_ir::*;

/// Differentiates a weighted sum of `f`'s result by all its inputs, whose elements lie in 0.1..0.9.
#[track_caller]
fn check(shapes: &[&[usize]], f: impl FnOnce(&mut Builder, &[Value]) -> Value) {
    let graph = weighted_sum(shapes, f);
    let both = gradient(&graph, &Vec::from_iter(0..shapes.len())).unwrap();
    let inputs: Vec<_> = (0..shapes.len()).map(|i| data(shapes[i], i)).collect();
    let found = evaluate(&simplify(&both).unwrap(), &inputs).unwrap();
    let plain = expand(&graph).unwrap();
    for (i, input) in inputs.iter().enumerate() {
        for (at, derivative) in found[1 + i].to_f64s().into_iter().enumerate() {
            let loss = |step: f64| {
                let mut moved = inputs.clone();
                let element = |k| input.get(k).float() + if k == at { step } else { 0.0 };
                moved[i] = Literal::from_fn(input.ty().clone(), element);
                evaluate(&plain, &moved).unwrap()[0].get(0).float()
            };
            let expected = (loss(1e-6) - loss(-1e-6)) / 2e-6;
            let close = (derivative - expected).abs() < 1e-6 * (1.0 + expected.abs());
            assert!(close, "input {i}, element {at}: {derivative}, not {expected}, in {graph}");
        }
    }
}

fn weighted_sum(shapes: &[&[usize]], f: impl FnOnce(&mut Builder, &[Value]) -> Value) -> Graph {
    let mut b = Builder::new();
    let x = b.inputs(shapes.iter().map(|&shape| Type::new(DType::F64, shape)));
    let y = f(&mut b, &x);
    let weights = b.constant(data(b.shape(y), 17));
    let product = b.mul(y, weights);
    let loss = b.sum(product, &Vec::from_iter(0..b.ty(y).rank()));
    b.finish([loss]).unwrap()
}

fn data(shape: &[usize], seed: usize) -> Literal {
    let element =
        |k: usize| 0.1 + 0.8 * ((k + 1) as f64 * 0.618_034 + seed as f64 * 0.271_83).fract();
    Literal::from_fn(Type::new(DType::F64, shape), element)
}

fn ints(b: &mut Builder, shape: &[usize], values: &[i32]) -> Value {
    b.constant(Literal::new(shape, values).unwrap())
}

fn region(types: Vec<Type>, f: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>) -> Arc<Graph> {
    let mut b = Builder::new();
    let x = b.inputs(types);
    let outputs = f(&mut b, &x);
    Arc::new(b.finish(outputs).unwrap())
}

fn window(
    size: usize,
    stride: usize,
    dilation: usize,
    (low, high, interior): (i64, i64, usize),
) -> WindowDim {
    WindowDim { size, stride, dilation, padding: Padding { low, high, interior } }
}

#[test]
fn elementwise() {
    use {BinaryOp::*, UnaryOp::*};
    let smooth = [Neg, Abs, Sqrt, Rsqrt, Cbrt, Exp, Expm1, Log, Log1p, Logistic, Erf, Erfc, ErfInv];
    let angles = [Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Tanh, Asinh, Atanh];
    for op in [&smooth[..], &angles, &[Sign, Floor, Ceil, Round, RoundEven]].concat() {
        check(&[&[4]], |b, x| b.unary(op, x[0]));
    }
    for op in [Acosh, Abs] {
        check(&[&[4]], |b, x| {
            let moved = b.with_scalar(Add, x[0], if op == Abs { -0.5 } else { 1.0 });
            b.unary(op, moved)
        });
    }
    for op in [Add, Sub, Mul, Div, Rem, Pow, Max, Min, Atan2] {
        check(&[&[5], &[5]], |b, x| b.binary(op, x[0], x[1]));
    }
    check(&[&[3]], |b, x| b.binary(Max, x[0], x[0]));
    check(&[&[5], &[5]], |b, x| {
        let less = b.compare(Direction::Lt, x[0], x[1]);
        b.select(less, x[0], x[1])
    });
}

#[test]
fn movement() {
    check(&[&[3, 1, 2]], |b, x| b.broadcast(x[0], &[2, 4, 3, 2], &[2, 1, 0]));
    check(&[&[2, 3]], |b, x| b.reshape(x[0], &[3, 2]));
    check(&[&[2, 3, 4]], |b, x| b.transpose(x[0], &[1, 2, 0]));
    check(&[&[2, 3]], |b, x| b.op(Op::Reverse(vec![1]), x));
    check(&[&[7]], |b, x| b.op(Op::Slice { start: vec![1], shape: vec![2], strides: vec![3] }, x));
    check(&[&[4], &[]], |b, x| b.op(Op::Pad(vec![Padding { low: -1, high: 2, interior: 1 }]), x));
    check(&[&[2, 1], &[2, 3]], |b, x| b.concat(&[x[0], x[1], x[0]], 1));
    check(&[&[2], &[2]], |b, x| b.node(Op::Barrier, x, Vec::new())[1]);
}

#[test]
fn contractions() {
    check(&[&[2, 3], &[3, 4]], |b, x| b.dot(x[0], x[1], &[], &[(1, 0)]));
    check(&[&[2, 2, 3], &[4, 3]], |b, x| b.dot(x[0], x[1], &[], &[(2, 1)]));
    check(&[&[3, 2, 4, 2], &[4, 5, 2, 3]], |b, x| b.dot(x[0], x[1], &[(1, 2)], &[(0, 3), (2, 0)]));
    for first in
        [window(3, 2, 1, (1, 1, 0)), window(3, 1, 2, (-1, 2, 1)), window(3, 3, 1, (0, 0, 2))]
    {
        let window = vec![first, window(2, 2, 1, (0, 0, 0))];
        let shapes: [&[usize]; 2] = [&[2, 6, 3, 2, 1], &[3, 2, 2, 1, 3]];
        check(&shapes, |b, x| b.op(Op::Conv { window, dtype: DType::F64 }, x));
    }
}

#[test]
fn reductions() {
    for reducer in [Reducer::Sum, Reducer::Product, Reducer::Max, Reducer::Min] {
        check(&[&[2, 3, 2]], |b, x| b.reduce(reducer, x[0], &[2, 0]));
    }
    check(&[&[3]], |b, x| {
        let first_is_zero = b.with_scalar(BinaryOp::Sub, x[0], data(&[1], 0).get(0));
        b.reduce(Reducer::Product, first_is_zero, &[0])
    });
    for reducer in [Reducer::Sum, Reducer::Max, Reducer::Min] {
        let window = vec![window(3, 2, 1, (1, 1, 0)), window(2, 1, 2, (0, 1, 0))];
        check(&[&[6, 4]], |b, x| b.op(Op::ReduceWindow { window, reducer }, x));
    }
}

#[test]
fn indexing() {
    check(&[&[5], &[2]], |b, x| {
        let inside = ints(b, &[], &[2]);
        let outside = ints(b, &[], &[9]);
        let block = b.dynamic_slice(x[0], &[outside], &[2]);
        let other = b.dynamic_slice(x[0], &[inside], &[2]);
        let block = b.mul(block, x[1]);
        let factor = b.mul(other, x[1]);
        let sum = b.add(block, factor);
        b.dynamic_update(x[0], sum, &[inside])
    });
    let dims = IndexDims { indexed: vec![1], batch: vec![(0, 0)] };
    let indices = |b: &mut Builder| ints(b, &[2, 3], &[1, 1, 7, -1, 0, 2]);
    check(&[&[2, 3, 2]], |b, x| {
        let indices = indices(b);
        b.op(Op::Gather(dims.clone()), &[x[0], indices])
    });
    for combine in [None, Some(Reducer::Sum), Some(Reducer::Max), Some(Reducer::Min)] {
        check(&[&[2, 3, 2], &[2, 3, 2]], |b, x| {
            let indices = indices(b);
            b.op(Op::Scatter { dims: dims.clone(), combine }, &[x[0], x[1], indices])
        });
    }
    check(&[&[2, 5]], |b, x| b.op(Op::TopK(2), x));
    check(&[&[4, 2], &[4, 2]], |b, x| {
        let scalars = vec![Type::scalar(DType::F64); 4];
        let less = region(scalars, |b, x| vec![b.compare(Direction::Lt, x[0], x[1])]);
        let sorted = b.node(Op::Sort(0), x, vec![less]);
        b.mul(sorted[0], sorted[1])
    });
}

#[test]
fn composites() {
    let composite = |b: &mut Builder, op, x: &[Value]| b.node(Op::Composite(op), x, Vec::new());
    for kind in [Activation::Gelu, Activation::GeluTanh, Activation::Silu] {
        check(&[&[4]], |b, x| composite(b, Composite::Activation(kind), x)[0]);
    }
    for (centred, result) in [(true, 0), (false, 0), (true, 2)] {
        let shapes: [&[usize]; 3] = [&[2, 3], &[3], &[3]];
        let op = Composite::Norm { epsilon: Real(1e-3), centred };
        check(&shapes[..2 + usize::from(centred)], |b, x| composite(b, op, x)[result]);
    }
    for valid in [4, 3] {
        check(&[&[2, 4]], |b, x| {
            let operands = [x[0], ints(b, &[2], &[2, 0]), ints(b, &[], &[valid])];
            let parts = composite(b, Composite::CrossEntropy, &operands);
            b.sub(parts[0], parts[1])
        });
    }
    for result in [0, 1] {
        check(&[&[1, 3, 2, 2, 2], &[1, 3, 2, 2], &[1, 3, 2, 2]], |b, x| {
            let operands = [x[0], x[1], x[2], ints(b, &[3], &[1, 2, 3])];
            composite(b, Composite::Attention { scale: Real(0.7) }, &operands)[result]
        });
    }
}

/// Applies `state = sin(state * xs[i])` while `i` compares with 3 as `test` says.
fn sines(b: &mut Builder, x: &[Value], test: Direction) -> Value {
    let state = [ints(b, &[], &[0]), x[0], x[1]];
    let goes_on = region(b.types(&state), |b, s| vec![b.compare_scalar(test, s[0], 3)]);
    let body = region(b.types(&state), |b, s| {
        let element = b.dynamic_slice(s[2], &s[..1], &[1]);
        let product = b.mul(s[1], element);
        vec![b.with_scalar(BinaryOp::Add, s[0], 1), b.unary(UnaryOp::Sin, product), s[2]]
    });
    b.node(Op::While, &state, vec![goes_on, body])[1]
}

#[test]
fn control_flow_and_second_derivatives() {
    check(&[&[1], &[3]], |b, x| sines(b, x, Direction::Lt));
    for index in [0, 1] {
        check(&[&[2], &[2]], |b, x| {
            let product = region(b.types(x), |b, x| vec![b.mul(x[0], x[1])]);
            let first = region(b.types(x), |_, x| vec![x[0]]);
            let operands = [ints(b, &[], &[index]), x[0], x[1]];
            b.node(Op::Case, &operands, vec![product, first])[0]
        });
    }
    check(&[&[1], &[3]], |b, x| {
        let inner = weighted_sum(&[&[1], &[3]], |b, x| {
            let body = region(b.types(x), |b, x| vec![sines(b, x, Direction::Lt)]);
            let y = b.node(Op::Remat, x, vec![body]);
            b.op(Op::Composite(Composite::Activation(Activation::Silu)), &y)
        });
        b.node(Op::Gradient { wrt: 2 }, x, vec![Arc::new(inner)])[2]
    });
}

#[test]
fn a_missing_derivative_is_an_error_unless_the_gradient_is_stopped() {
    let open_ended = |stop: bool| {
        weighted_sum(&[&[1], &[3]], |b, x| {
            let y = sines(b, x, Direction::Ne);
            if stop { b.op(Op::StopGradient, &[y]) } else { y }
        })
    };
    assert!(matches!(gradient(&open_ended(false), &[0]), Err(Error::NoDerivative { .. })));
    let stopped =
        evaluate(&gradient(&open_ended(true), &[0]).unwrap(), &[data(&[1], 0), data(&[3], 1)]);
    assert_eq!(stopped.unwrap()[1].to_f64s(), [0.0]);
}

#[test]
fn recomputed_layers_survive_simplification_and_keep_their_paths() {
    let graph = weighted_sum(&[&[2], &[2]], |b, x| {
        (0..3).fold(x[0], |y, layer| {
            b.origin.path = Some(format!("layers.{layer}.weight").into());
            let product = b.mul(y, x[1]);
            let y = b.unary(UnaryOp::Tanh, product);
            b.origin.path = None;
            y
        })
    });
    let [kept, again] =
        [&graph, &remat_layers(&graph)].map(|g| simplify(&gradient(g, &[0, 1]).unwrap()).unwrap());
    let inputs = [data(&[2], 0), data(&[2], 1)];
    assert_eq!(evaluate(&again, &inputs).unwrap(), evaluate(&kept, &inputs).unwrap());
    let repeats = again.nodes().iter().filter(|node| node.origin.phase == Phase::Recompute);
    let layers: Vec<_> =
        repeats.filter(|n| n.op == Op::Unary(UnaryOp::Tanh)).map(|n| n.origin.layer()).collect();
    assert_eq!(layers, [Some("layers.2"), Some("layers.1"), Some("layers.0")]);
}

#[test]
fn a_batch_divides_by_its_weight_and_a_cast_weight_gets_an_unrounded_gradient() {
    let types =
        vec![Type::new(DType::F32, [1]), Type::new(DType::BF16, [2, 1]), Type::scalar(DType::F32)];
    let body = region(types.clone(), |b, x| {
        let weight = b.convert(x[0], DType::BF16);
        let y = b.dot(x[1], weight, &[], &[(1, 0)]);
        let y = b.convert(y, DType::F32);
        vec![b.sum(y, &[0]), x[2]]
    });
    let graph = region(types.clone(), |b, x| {
        b.node(Op::Batched { wrt: 1, batch: 1 }, x, vec![body]).to_vec()
    });
    for (weight, expected) in [(2, 128.5), (0, 257.0)] {
        let rows = Literal::from_fn(types[1].clone(), |row| [256, 1][row]);
        let inputs =
            [Literal::from_fn(types[0].clone(), |_| 1), rows, Literal::scalar(DType::F32, weight)];
        let results = evaluate(&expand(&graph).unwrap(), &inputs).unwrap();
        assert_eq!([results[0].to_f64s(), results[1].to_f64s()], [[expected]; 2]);
    }
}
