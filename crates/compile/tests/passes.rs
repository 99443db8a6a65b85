//! The passes after differentiation, from IR text to IR text, and what their programs cost.

use expect_test::{Expect, expect};
use meshloom_compile::{Compilation, Computation, Error, lower};
use meshloom_mesh::{Device, Mesh, Target};

/// The graph on an axis `x` of `devices`, with a spec for each input.
fn computation(text: &str, devices: usize, specs: &[&str]) -> Computation {
    let mesh = Mesh::new((0..devices).map(|id| Device::new("cpu", id)), [("x", devices)]).unwrap();
    let mut computation = Computation::new(text.parse().unwrap(), mesh.clone());
    for (input, spec) in computation.inputs.iter_mut().zip(specs) {
        let spec: meshloom_sharding::Spec = spec.parse().unwrap();
        *input = spec.resolve(&mesh, input.dims.len()).unwrap();
    }
    computation
}

fn compiled(computation: &Computation) -> Compilation {
    lower(computation, &Target::cpu()).unwrap()
}

fn check(computation: &Computation, expected: Expect) {
    expected.assert_eq(&compiled(computation).lowered.tasks[0].graph.to_string());
}

#[test]
fn each_layer_is_recomputed_behind_its_own_barrier() {
    let step = r#"(%w0: f32[], %w1: f32[], %x: f32[]) {
        %loss, %dw0, %dw1 = Gradient(wrt:2) %w0, %w1, %x
            (%w0: f32[], %w1: f32[], %x: f32[]) {
                %z0 = Binary(Mul) %x, %w0   @ path="layers.0"
                %h0 = Unary(Exp) %z0        @ path="layers.0"
                %z1 = Binary(Mul) %h0, %w1  @ path="layers.1"
                %h1 = Unary(Exp) %z1        @ path="layers.1"
                return %h1
            }
        return %loss, %dw0, %dw1
    }"#;
    let mut computation = computation(step, 1, &[]);
    computation.options.remat = true;
    check(
        &computation,
        expect![[r#"
        (%0: f32[], %1: f32[], %2: f32[]) {
          %3 = Binary(Mul) %2, %0 : f32[] @ path="layers.0"
          %4 = Unary(Exp) %3 : f32[] @ path="layers.0"
          %5 = Binary(Mul) %4, %1 : f32[] @ path="layers.1"
          %6 = Unary(Exp) %5 : f32[] @ path="layers.1"
          %7 = Constant("f32[] 1.0") : f32[] @ path="layers.1"
          %8, %9, %10 = Barrier %4, %1, %7 : f32[], f32[], f32[] @ phase=backward starts_layer path="layers.1"
          %11 = Binary(Mul) %8, %9 : f32[] @ phase=recompute path="layers.1"
          %12 = Unary(Exp) %11 : f32[] @ phase=recompute path="layers.1"
          %13 = Binary(Mul) %10, %12 : f32[] @ phase=backward path="layers.1"
          %14 = Binary(Mul) %13, %9 : f32[] @ phase=backward path="layers.1"
          %15 = Binary(Mul) %13, %8 : f32[] @ phase=backward path="layers.1"
          %16, %17, %18 = Barrier %2, %0, %14 : f32[], f32[], f32[] @ phase=backward starts_layer path="layers.0"
          %19 = Binary(Mul) %16, %17 : f32[] @ phase=recompute path="layers.0"
          %20 = Unary(Exp) %19 : f32[] @ phase=recompute path="layers.0"
          %21 = Binary(Mul) %18, %20 : f32[] @ phase=backward path="layers.0"
          %22 = Binary(Mul) %21, %16 : f32[] @ phase=backward path="layers.0"
          return %6, %22, %15
        }
    "#]],
    );
}

/// Two products that each need all of a weight that is split, as under FSDP.
fn two_uses_of_a_weight(second: &str) -> Computation {
    let step = format!(
        "(%w: f32[4,4], %x: f32[64,4]) {{
            %y = Dot(dims:(batch:[],contract:[(1,0)]),dtype:F32) %x, %w
            %z = Dot(dims:(batch:[],contract:[(1,1)]),dtype:F32) %y, %w  @ {second}
            return %z
        }}"
    );
    computation(&step, 2, &["(x,None)", "(x,None)"])
}

#[test]
fn one_pass_gathers_a_weight_once() {
    check(
        &two_uses_of_a_weight("phase=forward"),
        expect![[r#"
        (%0: f32[2,4], %1: f32[32,4]) {
          %2 = Collective(axes:[(2,1)],kind:AllGather(0)) %0 : f32[4,4]
          %3 = Dot(dims:(batch:[],contract:[(1,0)]),dtype:F32) %1, %2 : f32[32,4]
          %4 = Dot(dims:(batch:[],contract:[(1,1)]),dtype:F32) %3, %2 : f32[32,4]
          return %4
        }
    "#]],
    );
}

#[test]
fn the_backward_pass_gathers_a_weight_again() {
    check(
        &two_uses_of_a_weight("phase=backward"),
        expect![[r#"
        (%0: f32[2,4], %1: f32[32,4]) {
          %2 = Collective(axes:[(2,1)],kind:AllGather(0)) %0 : f32[4,4]
          %3 = Dot(dims:(batch:[],contract:[(1,0)]),dtype:F32) %1, %2 : f32[32,4]
          %4 = Barrier %0 : f32[2,4] @ phase=backward
          %5 = Collective(axes:[(2,1)],kind:AllGather(0)) %4 : f32[4,4] @ phase=backward
          %6 = Dot(dims:(batch:[],contract:[(1,1)]),dtype:F32) %3, %5 : f32[32,4] @ phase=backward
          return %6
        }
    "#]],
    );
}

#[test]
fn a_sum_that_is_split_unevenly_says_where_its_padding_starts() {
    let product = "(%a: f32[2,99], %b: f32[99,2]) {
        %c = Dot(dims:(batch:[],contract:[(1,0)]),dtype:F32) %a, %b
        return %c
    }";
    check(
        &computation(product, 2, &["(None,x)", "(x,None)"]),
        expect![[r#"
        (%0: f32[2,50], %1: f32[50,2]) {
          %2 = Constant("i32[] 99") : i32[]
          %3 = AxisIndex([(2,1)]) : i32[]
          %4 = Constant("i32[] 50") : i32[]
          %5 = Binary(Mul) %3, %4 : i32[]
          %6 = Binary(Sub) %2, %5 : i32[]
          %7 = Composite(PaddedDot(dims:(batch:[],contract:[(1,0)]),dtype:F32)) %0, %1, %6 : f32[2,2]
          %8 = Collective(axes:[(2,1)],kind:AllReduce(Sum)) %7 : f32[2,2]
          return %8
        }
    "#]],
    );
}

/// A loop up to `end` whose body is a product of 2 * 8 * 8 * 4096 FLOPs, with a split sum.
fn looped_product(end: &str) -> Computation {
    let state = "(%i: i32[], %n: i32[], %a: f32[8,4096], %c: f32[8,8]) {";
    let text = format!(
        r#"(%a: f32[8,4096], %c: f32[8,8], %n: i32[]) {{
            %zero = Constant("i32[] 0")
            %i1, %n1, %a1, %c1 = While %zero, %n, %a, %c
                {state}
                    %hundred = Constant("i32[] 100")
                    %more = Compare(Lt) %i, {end}
                    return %more
                }}
                {state}
                    %one = Constant("i32[] 1")
                    %next = Binary(Add) %i, %one
                    %gram = Dot(dims:(batch:[],contract:[(1,1)]),dtype:F32) %a, %a
                    %most = Binary(Max) %gram, %c
                    return %next, %n, %a, %most
                }}
            return %c1
        }}"#
    );
    let mut computation = computation(&text, 2, &["(None,x)", "(None,None)"]);
    computation.outputs[0] = computation.inputs[1].clone();
    computation
}

#[test]
fn a_loop_counts_its_trips_or_else_eight() {
    let mut seconds_of_a_trip = Vec::new();
    for (end, trips) in [("%hundred", 100.0), ("%n", 8.0)] {
        let estimate = compiled(&looped_product(end)).estimate;
        assert_eq!(estimate.flops, trips * 2.0 * 8.0 * 8.0 * 2048.0);
        // Each trip reduce-scatters the product, and the result is gathered once after the loop.
        // Between two devices, either sends half of the tensor.
        assert_eq!(estimate.bytes_sent, (trips + 1.0) * 8.0 * 8.0 * 4.0 / 2.0);
        seconds_of_a_trip.push(estimate.seconds / trips);
    }
    assert!((seconds_of_a_trip[0] / seconds_of_a_trip[1] - 1.0).abs() < 0.1);

    let mut computation = looped_product("%hundred");
    computation.options.traffic_budget = Some(12_927);
    let error = lower(&computation, &Target::cpu()).unwrap_err();
    assert!(matches!(error, Error::OverTrafficBudget { sent: 12_928, .. }), "{error}");
}
