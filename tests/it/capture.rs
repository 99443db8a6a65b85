//! What a compiled function's cache keeps apart, and what it does not.

use meshloom::ir::{Graph, Op, UnaryOp};
use meshloom::nn::Sgd;
use meshloom::prelude::*;

use crate::support::*;

#[test]
fn equal_shard_shapes_do_not_share_a_program() {
    let plain = start("a=2,b=2");
    let reversed =
        Mesh::with_shape(plain.devices().iter().rev().copied(), plain.shape().clone()).unwrap();
    for recheck in [Recheck::Always, Recheck::Threshold(0)] {
        let add = compile(|x: &Tensor| x + Tensor::iota(DType::F32, [4, 4], 1))
            .with(CaptureOptions::new().recheck(recheck));
        for (mesh, spec) in
            [(&plain, spec!["a", "b"]), (&plain, spec!["b", "a"]), (&reversed, spec!["a", "b"])]
        {
            assert_values(
                &add.call(&iota([4, 4]).mark_sharding(mesh, spec)).unwrap(),
                (0..16).map(|n| n + n % 4),
            );
        }
        assert_eq!(add.traces(), if recheck == Recheck::Always { 3 } else { 1 });
    }
}

#[test]
fn equivalent_layouts_are_one_variant() {
    let mesh = start("x=2,one=1");
    use_spmd(SpmdOptions::new().mesh(&mesh)).unwrap();
    let negate = compile(|x: &Tensor| -x).with(CaptureOptions::new().recheck(Recheck::Always));
    let mut last = iota([4]);
    for call in 0..20 {
        let marked = |spec| iota([4]).mark_sharding(&mesh, spec);
        let inputs = [iota([4]), marked(spec![_]), last, marked(spec!["one"])];
        last = negate.call(&inputs[call % 4]).unwrap();
        assert_values(&last, (0..4).map(|n| if call % 4 == 2 { n } else { -n }));
    }
    assert_eq!(
        (negate.traces(), count(Metric::UncachedCompile), count(Metric::CachedCompile)),
        (1, 1, 19)
    );
    assert_eq!(count(Metric::ExecuteReplicatedTime), 20);
    let report = Runtime::current().unwrap().metrics().to_string();
    assert!(
        ["CompileTime", "TransferToDeviceTime", "TransferFromDeviceTime"]
            .iter()
            .all(|name| report.contains(name))
    );
}

#[test]
fn a_rate_that_equals_the_momentum_is_still_its_own() {
    start("x=1");
    let weight = Tensor::scalar(0f32);
    let mut state = (Sgd::with_momentum(&weight, 1.0, 0.5), weight);
    let step = compile_mut(|(sgd, weight): &mut (Sgd<Tensor>, Tensor), (): &()| {
        sgd.update(weight, &Tensor::ones([]))
    });
    let mut velocity = 0.0;
    let mut expected = 0.0;
    for rate in [1.0, 0.75, 0.5, 0.25, 0.0] {
        state.0.rate = Tensor::scalar(rate as f32);
        step.call(&mut state, &()).unwrap();
        velocity = 0.5 * velocity + 1.0;
        expected -= rate * velocity;
        assert_values(&state.1, [expected]);
    }
    assert_eq!(count(Metric::UncachedCompile), 1);
}

#[test]
fn donation_never_changes_another_tensor() {
    start("x=1");
    let add_to = compile_mut(|a: &mut Tensor, b: &Tensor| *a = &*a + b);
    let add = compile(|(a, b): &(Tensor, Tensor)| a + b);
    let mut a = Tensor::scalar(10f32);
    let b = Tensor::scalar(1f32);
    add_to.call(&mut a, &b).unwrap();
    let c = add.call(&(a.clone(), b.clone())).unwrap();
    assert_eq!([values(&a), values(&c)], [[11.0], [12.0]]);

    let seven = compile(|(): &()| Tensor::full(DType::F32, [], 7));
    add_to.call(&mut seven.call(&()).unwrap(), &b).unwrap();
    assert_values(&seven.call(&()).unwrap(), [7]);
    let twice = a.clone();
    add_to.call(&mut a, &twice).unwrap();
    assert_eq!([values(&a), values(&twice)], [[22.0], [11.0]]);
}

#[derive(Clone, Tree)]
struct Scaled {
    x: Tensor,
    factor: f64,
}

#[test]
fn misses_are_explained_and_limited_and_old_variants_are_dropped() {
    start("x=1");
    let scale = compile(|input: &Scaled| &input.x * input.factor)
        .with(CaptureOptions::new().capacity(2).recompile_limit(5));
    let call = |size, factor| scale.call(&Scaled { x: Tensor::ones([size]), factor });
    for (size, factor, traces) in
        [(1, 2.0, 1), (2, 2.0, 2), (1, 2.0, 2), (1, 3.0, 3), (1, 2.0, 3), (2, 2.0, 4), (2, 4.0, 5)]
    {
        assert_values(&call(size, factor).unwrap(), vec![factor; size]);
        assert_eq!(scale.traces(), traces);
    }
    assert_eq!(scale.misses()[0], "`input.x` changed from f32[1] to f32[2]");
    assert_says(call(2, 5.0), &["5 times", "`input.factor` keeps changing"]);
    assert_values(&call(2, 4.0).unwrap(), [4, 4]);
}

#[test]
fn changes_to_plain_state_are_replayed() {
    start("x=1");
    let flip = compile_mut(|(x, up): &mut (Tensor, bool), (): &()| {
        (*x, *up) = (if *up { &*x * 10 } else { &*x + 1 }, !*up)
    });
    let mut state = (Tensor::scalar(0f32), false);
    (0..5).for_each(|_| flip.call(&mut state, &()).unwrap());
    assert_eq!((values(&state.0), state.1, flip.traces()), (vec![111.0], true, 2));
}

#[test]
fn threads_share_one_capture() {
    let mesh = start("x=2");
    let runtime = Runtime::current().unwrap();
    let total = compile(|x: &Tensor| x.sum(..));
    let work = |thread: i32| {
        let _current = runtime.enter();
        (0..50).for_each(|n| {
            assert_values(
                &total.call(&floats([thread, n, 1]).mark_sharding(&mesh, spec!["x"])).unwrap(),
                [thread + n + 1],
            )
        });
    };
    std::thread::scope(|scope| (0..4).for_each(|thread| drop(scope.spawn(move || work(thread)))));
    assert_eq!((total.traces(), count(Metric::UncachedCompile)), (1, 1));
}

#[test]
fn a_read_makes_the_function_lazy_or_is_an_error_at_its_line() {
    start("x=1");
    let line = line!() + 2;
    let branchy =
        |x: &Tensor| if x.sum(..).item::<f32>().unwrap_or(0.0) > 0.0 { x * 2 } else { -x };
    let function = compile(branchy);
    for round in 0..4 {
        assert_values(&function.call(&floats([1, round])).unwrap(), [2, 2 * round]);
        assert_values(&function.call(&floats([-1, -round])).unwrap(), [1, round]);
    }
    // The capture, the segment up to the read, and one for each branch.
    assert_eq!(
        (function.traces(), count(Metric::GraphBreaks), count(Metric::UncachedCompile)),
        (1, 1, 4)
    );
    let strict = compile(branchy).with(CaptureOptions::new().full_graph());
    assert_says(strict.call(&floats([1, 2])), &[&format!("capture.rs:{line}"), "full_graph"]);
}

#[test]
fn a_bad_op_is_reported_even_if_dropped_and_spares_the_state() {
    start("x=1");
    let line = line!() + 2;
    let step = compile_mut(|state: &mut Tensor, x: &Tensor| {
        assert_eq!((&*state + x).dims(), [1, 1]);
        *state = &*state * 2;
    });
    let mut state = iota([2, 3]);
    assert_says(
        step.call(&mut state, &iota([4])),
        &[&format!("capture.rs:{line}"), "add of (f32[2,3], f32[4])"],
    );
    assert_values(&state, 0..6);

    let mut leaked = None;
    let (_, gradient) = value_and_grad(&state, |x| leaked.insert(x * 2).sum(..));
    assert_values(&gradient, [2; 6]);
    assert_says(leaked.unwrap().to_literal(), &["kept from inside"]);
    assert_says(value_and_grad(&state, |_| state.sum(..)).0.check(), &["ignores its argument"]);
}

fn debugging(switches: &str) {
    Runtime::current().unwrap().with_debugging(switches.parse().unwrap()).make_current();
}

#[test]
#[should_panic(expected = "reshape of (f32[3])")]
fn the_strict_switch_panics_at_the_op() {
    start("x=1");
    debugging("strict");
    let _ = iota([3]).reshape([2]);
}

#[test]
fn the_same_code_runs_compiled_lazily_eagerly_and_checked() {
    let x = floats([1, 2, 3]).mark_sharding(&start("x=2"), spec!["x"]);
    let model = |x: &Tensor| value_and_grad(&(x + 1), |x| x.square().sum(..)).1;
    let launches = |result: &dyn Fn() -> Tensor| {
        let before = count(Metric::ExecuteReplicatedTime);
        assert_values(&result(), [4, 6, 8]);
        count(Metric::ExecuteReplicatedTime) - before
    };
    let compiled = || compile(model).call(&x).unwrap();
    assert_eq!([launches(&compiled), launches(&|| model(&x))], [1, 1]);
    debugging("check");
    assert_eq!(launches(&compiled), 1);
    debugging("eager");
    assert_eq!(launches(&compiled), 2);
}

#[test]
fn checking_finds_the_first_wrong_op() {
    let change = |graph: &Graph| {
        let wrong = |op: &Op| {
            if *op == Op::Unary(UnaryOp::Sin) { Op::Unary(UnaryOp::Cos) } else { op.clone() }
        };
        graph.rewrite(|b, node, x| b.try_node(wrong(&node.op), x, Vec::new())).unwrap()
    };
    Altered { change, ..Altered::new() }.start(settings(&[("MESHLOOM_DEBUG", "check")]));
    let line = line!() + 3;
    let function = compile(|x: &Tensor| {
        let fine = x.exp();
        let wrong = fine.sin();
        wrong.sum(..)
    });
    let x = iota([3]).mark_sharding(&mesh("x=2"), spec!["x"]);
    assert_says(function.call(&x), &[&format!("capture.rs:{line}: sin differs")]);
}

#[test]
fn a_lazy_loop_compiles_a_fixed_number_of_programs_and_a_long_chain_drops() {
    start("x=1");
    let mut weight = floats([4, 8]);
    let mut sgd = Sgd::new(0.25);
    for step in 0..10 {
        let (loss, gradient) = value_and_grad(&weight, |weight| weight.square().sum(..));
        assert_values(&loss, [80.0 * 0.25f64.powi(step)]);
        sgd.update(&mut weight, &gradient);
    }
    assert_eq!(count(Metric::UncachedCompile), 2);
    drop((0..50_000).fold(weight, |x, _| -x));
}

#[test]
fn functions_that_differ_only_in_their_scopes_do_not_share_an_executable() {
    start("x=2");
    let executable = |path: &'static str| {
        let function = compile(move |x: &Tensor| scope(path, || x.exp()));
        function.prepare(&iota([4])).unwrap().unwrap()
    };
    let first = executable("layers.0");
    assert!(std::sync::Arc::ptr_eq(&first, &executable("layers.0")));
    assert!(!std::sync::Arc::ptr_eq(&first, &executable("layers.1")));
}
