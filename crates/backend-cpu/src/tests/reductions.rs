use meshloom_ir::Direction::{self, *};
use meshloom_ir::{
    BinaryOp, Builder, DType, DotDims, IndexDims, Literal, Op, Padding, Reducer, Type, Value,
    WindowDim,
};

use super::{awkward, check, compare, graph, interpreted, long_iota, plan, region, whole};
use crate::plan::Kernel;

const REDUCERS: [Reducer; 4] = [Reducer::Sum, Reducer::Product, Reducer::Max, Reducer::Min];

/// Elements that `reducer` gives the same result for in any order.
fn exact(dtype: DType, reducer: Reducer, shape: &[usize]) -> Literal {
    match reducer {
        Reducer::Sum | Reducer::Product if dtype.is_float() => whole(dtype, shape, 3, 0),
        _ if dtype == DType::Bool => whole(dtype, shape, 2, 0),
        _ => awkward(dtype, shape, 0),
    }
}

/// JAX's argmax or argmin along `dim`, through a `Reduce` or a `ReduceWindow`. The first NaN wins.
fn with_indices(b: &mut Builder, op: Op, x: Value, dim: usize, better: Direction) -> Vec<Value> {
    let dtype = b.ty(x).dtype;
    let function = region(&[dtype, DType::I64, dtype, DType::I64], |b, x| {
        let is_better = b.compare(better, x[0], x[2]);
        let is_nan = b.compare(Ne, x[0], x[0]);
        let keeps_value = b.or(is_better, is_nan);
        let is_equal = b.compare(Eq, x[0], x[2]);
        let is_earlier = b.compare(Lt, x[1], x[3]);
        let wins_tie = b.and(is_equal, is_earlier);
        let keeps_index = b.or(keeps_value, wins_tie);
        vec![b.select(keeps_value, x[0], x[2]), b.select(keeps_index, x[1], x[3])]
    });
    let worst = if better == Gt { Reducer::Max } else { Reducer::Min }.identity(dtype);
    let operands = [x, long_iota(b, x, dim), b.scalar(dtype, worst), b.scalar(DType::I64, 0)];
    b.node(op, &operands, vec![function]).to_vec()
}

/// Inclusive and exclusive running totals along `dim` in both directions, and only the later ones.
fn cumulative_windows(shape: &[usize], dim: usize) -> Vec<Vec<WindowDim>> {
    let size = shape[dim] as i64;
    let mut windows = Vec::new();
    for [low, high] in [[size - 1, 0], [0, size - 1], [size, -1], [-1, size], [2, 0]] {
        let mut window = vec![WindowDim::new(1); shape.len()];
        window[dim] =
            WindowDim { padding: Padding::edges(low, high), ..WindowDim::new(shape[dim]) };
        windows.push(window);
    }
    windows
}

#[test]
fn every_reducer_on_every_type() {
    let pooling = WindowDim { stride: 2, padding: Padding::edges(1, 0), ..WindowDim::new(2) };
    for dtype in DType::ALL {
        for reducer in REDUCERS {
            check(&[exact(dtype, reducer, &[3, 7, 18])], |b, x| {
                let transposed = b.transpose(x[0], &[2, 1, 0]);
                let mut results = vec![b.reduce(reducer, transposed, &[1])];
                for dims in [&[0][..], &[2], &[0, 2], &[0, 1, 2]] {
                    results.push(b.reduce(reducer, x[0], dims));
                }
                results.push(b.op(Op::ReduceWindow { window: vec![pooling; 3], reducer }, x));
                results
            });
        }
    }
}

#[test]
fn the_extreme_of_a_long_row_is_found_at_every_place() {
    // Of this length, halving leaves an odd element twice.
    let size = 259;
    for dtype in [DType::Bool, DType::I8, DType::I32, DType::U32, DType::F32] {
        for (reducer, other) in [(Reducer::Max, Reducer::Min), (Reducer::Min, Reducer::Max)] {
            let on_diagonal = |at: usize| if at.is_multiple_of(size + 1) { other } else { reducer };
            let ty = Type::new(dtype, [size; 2]);
            let input = Literal::from_fn(ty, |at| on_diagonal(at).identity(dtype));
            check(&[input], |b, x| vec![b.reduce(reducer, x[0], &[1])]);
        }
    }
}

#[test]
fn the_greater_zero_is_the_positive_one() {
    let zeros = Literal::new([2, 2], &[0f32, -0.0, -0.0, 0.0]).unwrap();
    for reducer in [Reducer::Max, Reducer::Min] {
        check(std::slice::from_ref(&zeros), |b, x| {
            [0, 1].map(|dim| b.reduce(reducer, x[0], &[dim])).into()
        });
    }
}

#[test]
fn threads_share_integer_reductions_and_scans() {
    check(&[awkward(DType::I32, &[6, 9000], 0)], |b, x| {
        let window = cumulative_windows(&[6, 9000], 0).remove(0);
        let running = b.op(Op::ReduceWindow { window, reducer: Reducer::Sum }, x);
        vec![b.sum(x[0], &[0]), b.sum(x[0], &[0, 1]), running]
    });
}

#[test]
fn argmax_and_argmin_keep_the_first_tie_and_the_first_nan() {
    for dtype in [DType::F32, DType::BF16, DType::F64, DType::I64, DType::U8] {
        for dims in [vec![0], vec![1], vec![2], vec![0, 2]] {
            for better in [Gt, Lt] {
                check(&[awkward(dtype, &[5, 2, 39], 3)], |b, x| {
                    let op = Op::Reduce { dims: dims.clone(), reducer: Reducer::Region };
                    with_indices(b, op, x[0], dims[0], better)
                });
            }
        }
    }
}

#[test]
fn a_region_that_is_not_commutative_keeps_its_order() {
    // Composes the functions `scale * x + shift`.
    let compose = region(&[DType::U32; 4], |b, x| {
        let scaled = b.mul(x[1], x[2]);
        vec![b.mul(x[0], x[2]), b.add(scaled, x[3])]
    });
    for size in [1, 2, 3, 4, 5, 16, 27, 70] {
        let shape = [size, 3];
        let mut ops = vec![Op::Reduce { dims: vec![0, 1], reducer: Reducer::Region }];
        for window in cumulative_windows(&shape, 0) {
            ops.push(Op::ReduceWindow { window, reducer: Reducer::Region });
        }
        for op in ops {
            check(&[0, 1].map(|seed| whole(DType::U32, &shape, 1000, seed)), |b, x| {
                let odd = b.with_scalar(BinaryOp::Or, x[0], 1);
                let operands = [odd, x[1], b.scalar(DType::U32, 1), b.scalar(DType::U32, 0)];
                b.node(op, &operands, vec![compose.clone()]).to_vec()
            });
        }
    }
}

#[test]
fn a_region_that_is_not_associative_is_left_to_the_interpreter() {
    let inputs = [whole(DType::F32, &[20], 9, 0)];
    let graph = graph(&inputs, |b, x| {
        let add_square = region(&[DType::F32; 2], |b, x| {
            let square = b.mul(x[1], x[1]);
            vec![b.add(x[0], square)]
        });
        let op = Op::Reduce { dims: vec![0], reducer: Reducer::Region };
        let zero = b.scalar(DType::F32, 0);
        b.node(op, &[x[0], zero], vec![add_square]).to_vec()
    });
    assert_eq!(interpreted(&graph), ["interpreted reduce f32[]"]);
    compare(&graph, &inputs, 0.0);
}

#[test]
fn running_totals_of_every_type_take_one_pass() {
    let shape = [2, 5, 9];
    for dtype in DType::ALL {
        for reducer in REDUCERS {
            let inputs = [exact(dtype, reducer, &shape)];
            let windows = [1, 2].map(|dim| cumulative_windows(&shape, dim)).concat();
            let graph = graph(&inputs, |b, x| {
                let ops = windows.into_iter().map(|window| Op::ReduceWindow { window, reducer });
                ops.map(|op| b.op(op, x)).collect()
            });
            let tasks = plan(&graph).tasks;
            let scans = tasks.iter().filter(|task| matches!(task.kernel, Kernel::Scan { .. }));
            assert_eq!(scans.count(), graph.outputs().len());
            compare(&graph, &inputs, 0.0);
        }
    }
}

#[test]
fn pooling_and_running_maxima_give_their_indices() {
    let shape = [4, 21];
    let padding = Padding { low: 2, high: -1, interior: 1 };
    let odd = WindowDim { size: 3, stride: 2, dilation: 3, padding };
    let mut windows = cumulative_windows(&shape, 1);
    windows.extend([vec![WindowDim::new(2); 2], vec![WindowDim::new(2), odd]]);
    for window in windows {
        check(&[awkward(DType::F32, &shape, 5)], |b, x| {
            with_indices(b, Op::ReduceWindow { window, reducer: Reducer::Region }, x[0], 1, Gt)
        });
    }
}

#[test]
fn scatters_combine_every_type() {
    // Some indices repeat, and some are out of range.
    let indices = whole(DType::I32, &[12], 9, 1);
    let dims = IndexDims { indexed: vec![0], batch: Vec::new() };
    for dtype in DType::ALL {
        for reducer in REDUCERS {
            let tensors = [[4, 3], [12, 3]].map(|shape| exact(dtype, reducer, &shape));
            check(&[&tensors[..], std::slice::from_ref(&indices)].concat(), |b, x| {
                vec![b.op(Op::Scatter { dims: dims.clone(), combine: Some(reducer) }, x)]
            });
        }
    }
}

#[test]
fn single_elements_are_gathered_along_an_axis() {
    for dtype in [DType::F32, DType::I64] {
        check(&[awkward(dtype, &[5, 8], 0), whole(DType::I32, &[5, 6], 20, 1)], |b, x| {
            vec![b.op(Op::Gather(IndexDims { indexed: vec![1], batch: vec![(0, 0)] }), x)]
        });
    }
}

#[test]
fn integer_products_never_store_their_terms() {
    let dims = DotDims { batch: vec![(1, 0)], contract: vec![(0, 2)] };
    for [from, dtype] in [[DType::I8, DType::I32], [DType::U8, DType::U8], [DType::I32; 2]] {
        let inputs = [awkward(from, &[20, 2, 9], 0), awkward(from, &[2, 11, 20], 1)];
        let graph = graph(&inputs, |b, x| vec![b.op(Op::Dot { dims: dims.clone(), dtype }, x)]);
        assert!(interpreted(&graph).is_empty());
        assert!(plan(&graph).arena_bytes < Type::new(dtype, [2, 9, 20, 11]).bytes());
        compare(&graph, &inputs, 0.0);
    }
}

#[test]
fn a_region_that_is_nearly_associative_keeps_the_interpreters_order() {
    type Step = fn(&mut Builder, Value, Value) -> Value;
    let steps: [Step; 3] = [
        |b, total, x| {
            let size = b.unary(meshloom_ir::UnaryOp::Abs, x);
            b.add(total, size)
        },
        |b, total, x| {
            let size = b.unary(meshloom_ir::UnaryOp::Abs, x);
            b.binary(BinaryOp::Max, total, size)
        },
        |b, total, x| {
            let discounted = b.with_scalar(BinaryOp::Mul, total, 0.999);
            b.add(discounted, x)
        },
    ];
    let inputs = [Literal::from_fn(Type::new(DType::F32, [100]), |at| at as f32 - 70.0)];
    for step in steps {
        let region = region(&[DType::F32; 2], |b, x| vec![step(b, x[0], x[1])]);
        let graph = graph(&inputs, |b, x| {
            let zero = b.scalar(DType::F32, 0);
            let op = Op::Reduce { dims: vec![0], reducer: Reducer::Region };
            b.node(op, &[x[0], zero], vec![region]).to_vec()
        });
        compare(&graph, &inputs, 0.0);
    }
}

#[test]
fn an_integer_product_of_a_repeated_factor_never_stores_its_terms() {
    let inputs = [Literal::from_fn(Type::new(DType::I32, [32, 32]), |at| at as i32 % 7)];
    let graph = graph(&inputs, |b, x| {
        let repeated = b.broadcast(x[0], &[2, 32, 32], &[1, 2]);
        vec![b.dot(repeated, x[0], &[], &[(2, 0)])]
    });
    assert!(plan(&graph).arena_bytes < 4 * 32 * 32 * 4);
    compare(&graph, &inputs, 0.0);
}

#[test]
fn an_update_of_which_nothing_is_read_still_compiles() {
    let inputs = [Literal::from_fn(Type::new(DType::F32, [4]), |at| at as f32)];
    let graph = graph(&inputs, |b, x| {
        let start = b.scalar(DType::I32, 1);
        let part = b.narrow(x[0], 0, 0, 2);
        let updated = b.dynamic_update(x[0], part, &[start]);
        let nothing = b.narrow(updated, 0, 0, 0);
        vec![b.sum(nothing, &[0])]
    });
    compare(&graph, &inputs, 0.0);
}
