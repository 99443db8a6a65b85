//! Ops against the interpreter, on awkward values. These tests also look at the plan, to show that
//! the results do not come from the interpreter itself.

mod elementwise;
mod ordering;
mod reductions;

use std::sync::Arc;

use meshloom_backend::{Client, Program};
use meshloom_ir::{Builder, DType, Graph, Literal, Op, Scalar, Type, Value, splitmix};

use crate::Cpu;
use crate::compile::compile;
use crate::plan::{Kernel, Plan};

/// Checks that no task is interpreted, and that the results are the interpreter's exactly.
#[track_caller]
fn check(inputs: &[Literal], body: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>) {
    check_within(0.0, inputs, body);
}

/// Like [`check`], with a relative error allowed in floats.
#[track_caller]
fn check_within(
    tolerance: f64,
    inputs: &[Literal],
    body: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>,
) {
    let graph = graph(inputs, body);
    assert_eq!(interpreted(&graph), [""; 0], "{graph}");
    compare(&graph, inputs, tolerance);
}

fn graph(inputs: &[Literal], body: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>) -> Graph {
    let types: Vec<_> = inputs.iter().map(|input| input.ty().clone()).collect();
    Graph::build(&types, body).unwrap()
}

fn plan(graph: &Graph) -> Plan {
    compile(graph, &[]).unwrap()
}

/// The names of the tasks that go through the interpreter.
fn interpreted(graph: &Graph) -> Vec<String> {
    let tasks = plan(graph).tasks.into_iter();
    tasks.filter(|task| matches!(task.kernel, Kernel::Interpret { .. })).map(|x| x.name()).collect()
}

#[track_caller]
fn compare(graph: &Graph, inputs: &[Literal], tolerance: f64) {
    let expected = meshloom_eval::run(graph, inputs).unwrap();
    let cpu = Cpu::with_cores(3);
    let devices = cpu.devices(1).unwrap();
    let arguments = inputs.iter().map(|input| cpu.put(devices[0], input).unwrap()).collect();
    let executable = cpu.compile(&Program::new(graph.clone(), devices)).unwrap();
    let outputs = executable.run(vec![arguments]).unwrap().remove(0);
    for (index, (buffer, expected)) in outputs.iter().zip(&expected).enumerate() {
        let found = cpu.get(buffer).unwrap();
        assert_eq!(found.ty(), expected.ty());
        for (at, (found, expected)) in found.scalars().zip(expected.scalars()).enumerate() {
            assert!(
                agree(found, expected, tolerance),
                "element {at} of output {index} is {found}, and not {expected}\n{graph}"
            );
        }
    }
}

/// The zeros differ, and all NaN are alike.
fn agree(found: Scalar, expected: Scalar, tolerance: f64) -> bool {
    let (Scalar::Float(a), Scalar::Float(b)) = (found, expected) else { return found == expected };
    a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan() || (a - b).abs() < tolerance * b.abs()
}

/// The values of a type at which ops tend to go wrong.
fn edges(dtype: DType) -> Vec<Scalar> {
    if dtype.is_float() {
        let sizes = [0.0, 1e-3, 0.5, 0.75, 1.0, 1.5, 2.5, 7.0, 200.0, 4e4, 3e9, 1e19];
        let sizes = sizes.into_iter().chain([f64::INFINITY, f64::NAN]);
        return sizes.flat_map(|size| [Scalar::Float(size), Scalar::Float(-size)]).collect();
    }
    let top = 1 << (8 * dtype.bytes() - 1);
    let small = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 63, 64, 100, -1, -2, -7];
    let large = [top - 1, top, top + 1, (1 << 32) - 1, (1 << 32) + 1, 0x1234_5678_9abc_def1];
    small.into_iter().chain(large).map(Scalar::Int).collect()
}

/// A tensor of [`edges`], so it has many ties.
fn awkward(dtype: DType, shape: &[usize], seed: u64) -> Literal {
    let edges = edges(dtype);
    let pick = |at: usize| splitmix::output(seed, at as u64) as usize % edges.len();
    Literal::from_fn(Type::new(dtype, shape), |at| edges[pick(at)])
}

/// A tensor of `count` different whole numbers around zero.
fn whole(dtype: DType, shape: &[usize], count: u64, seed: u64) -> Literal {
    let pick = |at: usize| (splitmix::output(seed, at as u64) % count) as i64 - count as i64 / 2;
    Literal::from_fn(Type::new(dtype, shape), pick)
}

fn region(dtypes: &[DType], body: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>) -> Arc<Graph> {
    let types: Vec<_> = dtypes.iter().map(|&dtype| Type::scalar(dtype)).collect();
    Graph::build(&types, body).unwrap().into()
}

/// Each element's index along `dim`, as exporters have it.
fn long_iota(b: &mut Builder, like: Value, dim: usize) -> Value {
    b.op(Op::Iota { ty: b.ty(like).with_dtype(DType::I64), dim }, &[])
}
