//! Every elementwise op on every element type.

use meshloom_ir::{Activation, BinaryOp, Composite, DType, Direction, Op, Type, UnaryOp};

use super::{Kit, floats};

const UNARY: [UnaryOp; 33] = {
    use UnaryOp::*;
    [
        Neg,
        Abs,
        Sign,
        Not,
        Popcount,
        LeadingZeros,
        Floor,
        Ceil,
        Round,
        RoundEven,
        Sqrt,
        Rsqrt,
        Cbrt,
        Exp,
        Expm1,
        Log,
        Log1p,
        Logistic,
        Sin,
        Cos,
        Tan,
        Asin,
        Acos,
        Atan,
        Sinh,
        Cosh,
        Tanh,
        Asinh,
        Acosh,
        Atanh,
        Erf,
        Erfc,
        ErfInv,
    ]
};

const BINARY: [BinaryOp; 15] = {
    use BinaryOp::*;
    [
        Add,
        Sub,
        Mul,
        Div,
        Rem,
        Pow,
        Max,
        Min,
        Atan2,
        And,
        Or,
        Xor,
        ShiftLeft,
        ShiftRightLogical,
        ShiftRightArithmetic,
    ]
};

pub(super) fn check(kit: &mut Kit<'_>) {
    for dtype in DType::ALL {
        let ty = Type::new(dtype, [3, 23]);
        kit.graph(&format!("unary ops on {dtype}"), |b| {
            let x = b.input(ty.clone());
            UNARY.into_iter().filter(|op| op.accepts(dtype)).map(|op| b.unary(op, x)).collect()
        });
        kit.graph(&format!("binary ops on {dtype}"), |b| {
            let [x, y] = [(); 2].map(|()| b.input(ty.clone()));
            // Huge integer exponents are left open by StableHLO.
            let defined =
                |op: &BinaryOp| op.accepts(dtype) && (*op != BinaryOp::Pow || dtype.is_float());
            BINARY.into_iter().filter(defined).map(|op| b.binary(op, x, y)).collect()
        });
        kit.graph(&format!("comparisons and conversions of {dtype}"), |b| {
            use Direction::*;
            let [x, y] = [(); 2].map(|()| b.input(ty.clone()));
            let mut outputs =
                Vec::from([Eq, Ne, Lt, Le, Gt, Ge].map(|direction| b.compare(direction, x, y)));
            outputs.push(b.select(outputs[2], x, y));
            outputs.extend(DType::ALL.map(|to| b.convert(x, to)));
            if dtype != DType::Bool {
                outputs.extend([
                    b.bitcast(x, dtype.unsigned()),
                    b.op(Op::Iota { ty: ty.clone(), dim: 1 }, &[]),
                ]);
            }
            outputs
        });
    }
    kit.graph("activations", |b| {
        let [x, dy] = [(); 2].map(|()| floats(b, &[70]));
        let both = |kind| {
            let forward = b.op(Op::Composite(Composite::Activation(kind)), &[x]);
            [forward, b.op(Op::Composite(Composite::ActivationBackward(kind)), &[x, dy])]
        };
        [Activation::Gelu, Activation::GeluTanh, Activation::Silu].map(both).concat()
    });
    kit.graph("random bits", |b| {
        let words = [(); 4].map(|()| b.input(Type::new(DType::U32, [70])));
        vec![b.op(Op::Composite(Composite::Threefry), &words)]
    });
}
