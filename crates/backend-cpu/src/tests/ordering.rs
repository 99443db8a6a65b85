use meshloom_ir::Direction::{self, *};
use meshloom_ir::{BinaryOp, Builder, DType, Graph, Literal, Op, UnaryOp, Value};

use super::{awkward, check, compare, graph, interpreted, long_iota, plan, region, whole};
use crate::plan::Kernel;

/// Sorts the tensors and their indices. `goes_before` gets the pairs of elements.
fn sort(
    b: &mut Builder,
    tensors: &[Value],
    dim: usize,
    goes_before: impl FnOnce(&mut Builder, &[Value]) -> Value,
) -> Vec<Value> {
    let operands = [tensors, &[long_iota(b, tensors[0], dim)]].concat();
    let dtypes: Vec<_> = operands.iter().flat_map(|&x| [b.ty(x).dtype; 2]).collect();
    let comparator = region(&dtypes, |b, x| vec![goes_before(b, x)]);
    b.node(Op::Sort(dim), &operands, vec![comparator]).to_vec()
}

/// Signed integers in the total order of floats.
fn total_order(b: &mut Builder, x: Value) -> Value {
    let signed = [DType::I16, DType::I32, DType::I64][b.ty(x).dtype.bytes() / 4];
    let bits = b.bitcast(x, signed);
    let sign = b.with_scalar(BinaryOp::ShiftRightArithmetic, bits, 63);
    let flips = b.with_scalar(BinaryOp::ShiftRightLogical, sign, 1);
    b.binary(BinaryOp::Xor, bits, flips)
}

/// The order of `Tensor::sort`, if `direction` is `Lt`.
fn nan_last(b: &mut Builder, x: &[Value], direction: Direction) -> Value {
    let is_before = b.compare(direction, x[0], x[1]);
    let first_is_number = b.compare(Eq, x[0], x[0]);
    let second_is_nan = b.compare(Ne, x[1], x[1]);
    let is_before_nan = b.and(first_is_number, second_is_nan);
    b.or(is_before, is_before_nan)
}

/// Whether the one sort in `graph` can do without the merge sort, whatever the elements.
fn is_ranked(graph: &Graph) -> bool {
    plan(graph).tasks.iter().any(|task| {
        matches!(&task.kernel, Kernel::Sort(order) if order.ranking.as_ref().is_some_and(|x| x.holds_for_nan))
    })
}

#[test]
fn a_plain_comparison_sorts_every_type_as_the_interpreter_does_even_with_nan() {
    for (seed, dtype) in (0..).zip(DType::ALL) {
        for direction in [Lt, Gt, Le, Ge, Ne] {
            let dim = seed as usize % 3;
            check(&[awkward(dtype, &[7, 6, 9], seed)], |b, x| {
                sort(b, x, dim, |b, x| b.compare(direction, x[0], x[1]))
            });
        }
    }
}

#[test]
fn orders_that_place_nan_are_ranked() {
    for dtype in [DType::BF16, DType::F16, DType::F32, DType::F64] {
        for direction in [Lt, Gt] {
            let inputs = [awkward(dtype, &[2, 90], 1)];
            let by_logic = graph(&inputs, |b, x| sort(b, x, 1, |b, x| nan_last(b, x, direction)));
            let by_bits = graph(&inputs, |b, x| {
                sort(b, x, 1, |b, x| {
                    let [first, second] = [x[0], x[1]].map(|x| total_order(b, x));
                    b.compare(direction, second, first)
                })
            });
            for graph in [by_logic, by_bits] {
                assert!(is_ranked(&graph), "{graph}");
                compare(&graph, &inputs, 0.0);
            }
        }
    }
}

#[test]
fn later_keys_break_ties() {
    let shape = [200];
    let inputs = [
        awkward(DType::I64, &shape, 0),
        whole(DType::I8, &shape, 5, 1),
        whole(DType::Bool, &shape, 2, 2),
    ];
    let graph = graph(&inputs, |b, x| {
        sort(b, x, 0, |b, x| {
            // By the size of the second tensor, then by the third descending, then by the first.
            let [first, second] = [x[2], x[3]].map(|x| b.unary(UnaryOp::Abs, x));
            let by_last = b.compare(Lt, x[0], x[1]);
            let by_middle = b.compare(Gt, x[4], x[5]);
            let middle_ties = b.compare(Eq, x[5], x[4]);
            let later = b.select(middle_ties, by_last, by_middle);
            let by_size = b.compare(Lt, first, second);
            let size_ties = b.compare(Eq, first, second);
            let by_later = b.and(size_ties, later);
            b.or(by_size, by_later)
        })
    });
    assert!(is_ranked(&graph));
    compare(&graph, &inputs, 0.0);
}

#[test]
fn a_comparator_without_keys_is_still_right() {
    let inputs = [whole(DType::I32, &[30], 9, 0)];
    for truth in [false, true] {
        check(&inputs, |b, x| sort(b, x, 0, |b, _| b.scalar(DType::Bool, truth)));
    }
    let graph = graph(&inputs, |b, x| {
        sort(b, x, 0, |b, x| {
            let doubled = b.add(x[1], x[1]);
            b.compare(Lt, x[0], doubled)
        })
    });
    assert_eq!(interpreted(&graph), ["interpreted sort i32[30]"]);
    compare(&graph, &inputs, 0.0);
}

#[test]
fn a_sort_and_a_slice_keep_only_the_front() {
    for input in [awkward(DType::F64, &[300, 2], 0), whole(DType::F32, &[300, 2], 1000, 0)] {
        let inputs = [input];
        let graph = graph(&inputs, |b, x| {
            let sorted = sort(b, x, 0, |b, x| nan_last(b, x, Gt));
            let indices = b.narrow(sorted[1], 0, 2, 5);
            vec![b.narrow(sorted[0], 0, 0, 4), b.convert(indices, DType::I32)]
        });
        assert!(
            plan(&graph)
                .tasks
                .iter()
                .any(|task| task.name().ends_with("[2,7]") && task.name().starts_with("sort"))
        );
        compare(&graph, &inputs, 0.0);
    }
}

#[test]
fn top_k_of_every_type() {
    let top_k = |input: Literal, k: usize| {
        check(&[input], |b, x| b.node(Op::TopK(k), x, Vec::new()).to_vec());
    };
    for dtype in DType::ALL {
        for k in [0, 1, 20, 150] {
            top_k(awkward(dtype, &[3, 150], k as u64), k);
        }
    }
    // Enough for several threads.
    top_k(whole(DType::F32, &[7, 1000], 1 << 20, 0), 5);
}

#[test]
fn empty_and_single_lines_are_sorted() {
    for shape in [[0, 3], [3, 0], [3, 1]] {
        check(&[awkward(DType::F32, &shape, 0)], |b, x| sort(b, x, 1, |b, x| nan_last(b, x, Lt)));
    }
}
