//! StableHLO reductions by a custom function, whose initial value need not be its identity.

use meshloom::ir::Literal;
use meshloom::prelude::*;
use meshloom::runtime::{Array, Computation};

use crate::support::*;

const XOR: &str = "%c = stablehlo.xor %a, %b : tensor<i32>";
/// `a + b + ab`, whose identity is 0.
const PRODUCT_OF_SUCCESSORS: &str = "%sum = stablehlo.add %a, %b : tensor<i32>
    %product = stablehlo.multiply %a, %b : tensor<i32>
    %c = stablehlo.add %sum, %product : tensor<i32>";
/// `b`, which has no identity.
const LAST: &str = "%c = stablehlo.or %b, %b : tensor<i32>";

/// Reduces `[[1, 2, 4, 8], [3, 0, 1, 2]]` by `op`, from `initial` as a constant and as an argument.
#[track_caller]
fn check(op: &str, function: &str, initial: i32, result: &str, expected: &[f64]) {
    start("x=1");
    let runtime = Runtime::current().unwrap();
    let inputs = [
        Literal::new([2, 4], &[1, 2, 4, 8, 3, 0, 1, 2]).unwrap(),
        Literal::scalar(DType::I32, initial),
    ];
    for from in ["%constant", "%argument"] {
        let text = format!(
            "func.func @main(%x: tensor<2x4xi32>, %argument: tensor<i32>) -> tensor<{result}> {{
                %constant = stablehlo.constant dense<{initial}> : tensor<i32>
                %r = {op} ({{
                ^bb0(%a: tensor<i32>, %b: tensor<i32>):
                    {function}
                    stablehlo.return %c : tensor<i32>
                }}) : (tensor<2x4xi32>, tensor<i32>) -> tensor<{result}>
                return %r : tensor<{result}>
            }}"
        );
        let graph =
            meshloom::stablehlo::read(&text.replace("FROM", from), "test.mlir").unwrap().graph;
        for axes in ["x=1,y=1", "x=1,y=2", "x=1,y=3", "x=2,y=2", "x=3,y=1", "x=1,y=5"] {
            let mesh = mesh(axes);
            let split = spec!["x", "y"].resolve(&mesh, 2).unwrap();
            let mut computation = Computation::new(graph.clone(), mesh);
            computation.inputs[0] = split;
            let executable = runtime.compile(computation).unwrap();
            let mut arrays = Vec::new();
            for (data, placement) in inputs.iter().zip(executable.input_placements()) {
                arrays.push(Array::from_literal(&runtime, data, placement).unwrap());
            }
            let found = runtime.run(&executable, arrays).unwrap().remove(0);
            assert_eq!(values(&found.into()), expected, "from {from} on {axes}");
        }
    }
}

#[test]
fn a_reduction_applies_its_initial_value_once_on_every_layout() {
    let over =
        |dims| format!("\"stablehlo.reduce\"(%x, FROM) <{{dimensions = array<i64: {dims}>}}>");
    check(&over("1"), XOR, 5, "2xi32", &[10., 5.]);
    check(&over("1"), XOR, 0, "2xi32", &[15., 0.]);
    check(&over("0, 1"), XOR, 5, "i32", &[10.]);
    check(&over("0"), PRODUCT_OF_SUCCESSORS, 1, "4xi32", &[15., 5., 19., 53.]);
    check(&over("1"), LAST, 7, "2xi32", &[8., 2.]);
}

#[test]
fn a_padded_window_applies_its_initial_value_once_on_every_layout() {
    let op = "\"stablehlo.reduce_window\"(%x, FROM) <{window_dimensions = array<i64: 1, 3>,
        padding = dense<[[0, 0], [1, 1]]> : tensor<2x2xi64>}>";
    check(op, XOR, 16, "2x4xi32", &[19., 23., 30., 28., 19., 18., 19., 19.]);
    check(op, LAST, 7, "2x4xi32", &[2., 4., 8., 8., 0., 1., 2., 2.]);
}
