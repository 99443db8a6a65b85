use meshloom_ir::{BinaryOp, DType, Direction, Literal, Op, Type, UnaryOp};

use super::{check, check_within, edges, whole};

fn all_edges(dtype: DType) -> Literal {
    let edges = edges(dtype);
    Literal::from_fn(Type::new(dtype, [edges.len()]), |at| edges[at])
}

/// A unit or two in the last place.
fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 1e-2,
        DType::F16 => 2e-3,
        _ => 1e-6,
    }
}

#[test]
fn every_binary_op_and_comparison_on_every_type() {
    use BinaryOp::*;
    use Direction::*;
    let shifts = [ShiftLeft, ShiftRightLogical, ShiftRightArithmetic];
    let ops = [Add, Sub, Mul, Div, Rem, Pow, Max, Min, Atan2, And, Or, Xor];
    for dtype in DType::ALL {
        check_within(tolerance(dtype), &[all_edges(dtype)], |b, x| {
            let shape = [b.shape(x[0])[0]; 2];
            let [rows, columns] = [0, 1].map(|dim| b.broadcast(x[0], &shape, &[dim]));
            let mut results = Vec::new();
            for op in ops.into_iter().chain(shifts).filter(|op| op.accepts(dtype)) {
                let result = b.binary(op, rows, columns);
                results.extend([result, b.with_scalar(op, rows, 3)]);
                // A narrow integer must wrap inside a loop too, and not only when it is stored.
                if dtype.is_integer() {
                    results.push(b.convert(result, DType::I32));
                }
            }
            for direction in [Eq, Ne, Lt, Le, Gt, Ge] {
                let holds = b.compare(direction, rows, columns);
                results.extend([holds, b.select(holds, rows, columns)]);
            }
            results
        });
    }
}

#[test]
fn every_unary_op_on_every_type() {
    use UnaryOp::*;
    let exact = [Neg, Abs, Sign, Not, Popcount, LeadingZeros, Floor, Ceil, Round, RoundEven];
    let common = [Sqrt, Rsqrt, Exp, Expm1, Log, Log1p, Logistic, Sin, Cos, Tanh];
    let rare = [Cbrt, Tan, Asin, Acos, Atan, Sinh, Cosh, Asinh, Acosh, Atanh, Erf, Erfc, ErfInv];
    for dtype in DType::ALL {
        let rare = if dtype == DType::F64 { &[][..] } else { &rare };
        for &op in exact.iter().chain(&common).chain(rare).filter(|op| op.accepts(dtype)) {
            let tolerance = if exact.contains(&op) { 0.0 } else { tolerance(dtype) };
            check_within(tolerance, &[all_edges(dtype)], |b, x| vec![b.unary(op, x[0])]);
        }
    }
}

#[test]
fn every_conversion() {
    for from in DType::ALL {
        check(&[all_edges(from)], |b, x| {
            let indices = b.op(Op::Iota { ty: Type::new(from, [2, 300]), dim: 1 }, &[]);
            let mut results = Vec::new();
            for to in DType::ALL {
                let converted = b.convert(x[0], to);
                results.extend([converted, b.convert(converted, from), b.convert(indices, to)]);
            }
            results
        });
    }
}

#[test]
fn threads_share_a_division_of_long_integers() {
    check(&[whole(DType::I64, &[40_001], 1 << 40, 0)], |b, x| {
        vec![b.with_scalar(BinaryOp::Div, x[0], -1_000_003)]
    });
}
