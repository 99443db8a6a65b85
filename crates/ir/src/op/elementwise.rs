//! Functions of single elements.

use serde::{Deserialize, Serialize};

use crate::{DType, Scalar};

/// A function of one element, which keeps its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names are those of mathematics")]
pub enum UnaryOp {
    Neg,
    Abs,
    /// Keeps zeros and NaN.
    Sign,
    Not,
    Popcount,
    LeadingZeros,
    Floor,
    Ceil,
    /// Ties go away from zero.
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
}

impl UnaryOp {
    /// Whether it is defined on `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Neg | Self::Abs | Self::Sign => dtype != DType::Bool,
            Self::Not => !dtype.is_float(),
            Self::Popcount | Self::LeadingZeros => dtype.is_integer(),
            _ => dtype.is_float(),
        }
    }
}

/// A function of two elements of one type. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names are those of mathematics")]
pub enum BinaryOp {
    /// Or, on bools.
    Add,
    Sub,
    /// And, on bools.
    Mul,
    /// Integers round towards zero, and give all ones for a divisor of 0.
    Div,
    /// Has the dividend's sign. An integer divided by 0 remains.
    Rem,
    Pow,
    /// NaN if either is.
    Max,
    /// NaN if either is.
    Min,
    Atan2,
    And,
    Or,
    Xor,
    /// Shifts by the width or more, taken as unsigned, shift everything out.
    ShiftLeft,
    ShiftRightLogical,
    ShiftRightArithmetic,
}

impl BinaryOp {
    /// Whether it is defined on `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Add | Self::Mul | Self::Max | Self::Min => true,
            Self::Sub | Self::Div | Self::Rem | Self::Pow => dtype != DType::Bool,
            Self::Atan2 => dtype.is_float(),
            Self::And | Self::Or | Self::Xor => !dtype.is_float(),
            Self::ShiftLeft | Self::ShiftRightLogical | Self::ShiftRightArithmetic => {
                dtype.is_integer()
            }
        }
    }
}

/// What a comparison asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names are those of Rust's operators")]
pub enum Direction {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

impl Direction {
    /// Whether `a` and `b` compare so.
    pub fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        match self {
            Self::Eq => a == b,
            Self::Ne => a != b,
            Self::Lt => a < b,
            Self::Le => a <= b,
            Self::Gt => a > b,
            Self::Ge => a >= b,
        }
    }
}

/// How elements are combined. On bools, `Max` is "any" and `Min` is "all".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names are those of mathematics")]
pub enum Reducer {
    Sum,
    Product,
    Max,
    Min,
    /// By the node's region, a function of scalars.
    Region,
}

impl Reducer {
    /// The function that combines two elements, unless a region does.
    pub fn binary(self) -> Option<BinaryOp> {
        match self {
            Self::Sum => Some(BinaryOp::Add),
            Self::Product => Some(BinaryOp::Mul),
            Self::Max => Some(BinaryOp::Max),
            Self::Min => Some(BinaryOp::Min),
            Self::Region => None,
        }
    }

    /// The element of `dtype` that changes nothing. A region's is an operand, so it gets zero.
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum | Self::Region => Scalar::Int(0),
            Self::Product => Scalar::Int(1),
            Self::Max if dtype == DType::Bool => Scalar::Int(0),
            Self::Max => Scalar::Float(f64::NEG_INFINITY),
            Self::Min => Scalar::Float(f64::INFINITY),
        }
        .convert(dtype)
    }
}
