//! StableHLO's spellings, for both directions.

use meshloom_ir::{BinaryOp, DType, Direction, UnaryOp};

pub(crate) const DTYPES: [(DType, &str); 13] = {
    use DType::*;
    [
        (Bool, "i1"),
        (I8, "i8"),
        (I16, "i16"),
        (I32, "i32"),
        (I64, "i64"),
        (U8, "ui8"),
        (U16, "ui16"),
        (U32, "ui32"),
        (U64, "ui64"),
        (F16, "f16"),
        (BF16, "bf16"),
        (F32, "f32"),
        (F64, "f64"),
    ]
};

pub(crate) const DIRECTIONS: [(Direction, &str); 6] = {
    use Direction::*;
    [(Eq, "EQ"), (Ne, "NE"), (Lt, "LT"), (Le, "LE"), (Gt, "GT"), (Ge, "GE")]
};

pub(crate) const UNARY: [(UnaryOp, &str); 33] = {
    use UnaryOp::*;
    [
        (Neg, "stablehlo.negate"),
        (Abs, "stablehlo.abs"),
        (Sign, "stablehlo.sign"),
        (Not, "stablehlo.not"),
        (Popcount, "stablehlo.popcnt"),
        (LeadingZeros, "stablehlo.count_leading_zeros"),
        (Floor, "stablehlo.floor"),
        (Ceil, "stablehlo.ceil"),
        (Round, "stablehlo.round_nearest_afz"),
        (RoundEven, "stablehlo.round_nearest_even"),
        (Sqrt, "stablehlo.sqrt"),
        (Rsqrt, "stablehlo.rsqrt"),
        (Cbrt, "stablehlo.cbrt"),
        (Exp, "stablehlo.exponential"),
        (Expm1, "stablehlo.exponential_minus_one"),
        (Log, "stablehlo.log"),
        (Log1p, "stablehlo.log_plus_one"),
        (Logistic, "stablehlo.logistic"),
        (Sin, "stablehlo.sine"),
        (Cos, "stablehlo.cosine"),
        (Tan, "stablehlo.tan"),
        (Tanh, "stablehlo.tanh"),
        (Asin, "chlo.asin"),
        (Acos, "chlo.acos"),
        (Atan, "chlo.atan"),
        (Sinh, "chlo.sinh"),
        (Cosh, "chlo.cosh"),
        (Asinh, "chlo.asinh"),
        (Acosh, "chlo.acosh"),
        (Atanh, "chlo.atanh"),
        (Erf, "chlo.erf"),
        (Erfc, "chlo.erfc"),
        (ErfInv, "chlo.erf_inv"),
    ]
};

pub(crate) const BINARY: [(BinaryOp, &str); 15] = {
    use BinaryOp::*;
    [
        (Add, "stablehlo.add"),
        (Sub, "stablehlo.subtract"),
        (Mul, "stablehlo.multiply"),
        (Div, "stablehlo.divide"),
        (Rem, "stablehlo.remainder"),
        (Pow, "stablehlo.power"),
        (Max, "stablehlo.maximum"),
        (Min, "stablehlo.minimum"),
        (Atan2, "stablehlo.atan2"),
        (And, "stablehlo.and"),
        (Or, "stablehlo.or"),
        (Xor, "stablehlo.xor"),
        (ShiftLeft, "stablehlo.shift_left"),
        (ShiftRightLogical, "stablehlo.shift_right_logical"),
        (ShiftRightArithmetic, "stablehlo.shift_right_arithmetic"),
    ]
};

/// Each table has an entry for every variant.
pub(crate) fn spelling<T: PartialEq>(table: &[(T, &'static str)], item: T) -> &'static str {
    table.iter().find(|entry| entry.0 == item).map_or("unknown", |entry| entry.1)
}

/// Finds an entry by its name without the dialect.
pub(crate) fn meaning<T: Copy>(table: &[(T, &str)], name: &str) -> Option<T> {
    table.iter().find(|entry| short(entry.1) == name).map(|entry| entry.0)
}

/// A name without its dialect. `stablehlo`, `mhlo` and `chlo` agree wherever they share a name.
pub(crate) fn short(name: &str) -> &str {
    name.split_once('.').map_or(name, |(_, name)| name)
}
