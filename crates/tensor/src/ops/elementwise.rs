//! Functions of single elements. Operands broadcast by NumPy's rules, and have one element type.

use std::ops;

use meshloom_ir::{BinaryOp, DType, Direction, Op, Scalar, UnaryOp};

use super::{broadcast_together, stretch};
use crate::{OpName, Tensor};

/// A tensor, or a number that takes the other operand's element type.
///
/// A number becomes part of the program. Use a [`Tensor::scalar`] for one that changes.
pub trait Operand {
    /// The operand as a tensor that goes with one of `dtype`.
    #[track_caller]
    fn into_tensor(self, dtype: DType) -> Tensor;
}

impl Operand for Tensor {
    fn into_tensor(self, _dtype: DType) -> Tensor {
        self
    }
}

impl Operand for &Tensor {
    fn into_tensor(self, _dtype: DType) -> Tensor {
        self.clone()
    }
}

macro_rules! numbers {
    ($($ty:ty),*) => {$(
        impl Operand for $ty {
            fn into_tensor(self, dtype: DType) -> Tensor {
                Tensor::apply("a number", &[], |b, _| {
                    let number = Scalar::from(self);
                    if !dtype.is_float() && number.convert(dtype).float() != number.float() {
                        return Err(format!("{dtype} cannot hold {number}"));
                    }
                    Ok(b.scalar(dtype, number))
                })
            }
        }
    )*};
}

numbers!(f64, f32, i32, u32, usize);

macro_rules! unary {
    ($($name:ident $op:ident $doc:literal,)*) => {$(
        #[doc = $doc]
        #[must_use]
        #[track_caller]
        pub fn $name(&self) -> Self {
            self.map_elements(stringify!($name), UnaryOp::$op)
        }
    )*};
}

macro_rules! binary {
    ($($name:ident $op:expr, $doc:literal,)*) => {$(
        #[doc = $doc]
        #[must_use]
        #[track_caller]
        pub fn $name(&self, other: impl Operand) -> Self {
            self.pairwise(stringify!($name), $op, other)
        }
    )*};
}

/// Elementwise ops. The arithmetic and bitwise operators work too.
impl Tensor {
    unary! {
        abs Abs "The absolute value.",
        sign Sign "-1, 0 or 1.",
        floor Floor "The next integer down.",
        ceil Ceil "The next integer up.",
        round RoundEven "The nearest integer; ties go to the even one.",
        sqrt Sqrt "The square root.",
        rsqrt Rsqrt "One over the square root.",
        exp Exp "The exponential.",
        expm1 Expm1 "`exp(x) - 1`, accurate near zero.",
        log Log "The natural logarithm.",
        log1p Log1p "`log(1 + x)`, accurate near zero.",
        sigmoid Logistic "The logistic function.",
        sin Sin "The sine.",
        cos Cos "The cosine.",
        tanh Tanh "The hyperbolic tangent.",
        erf Erf "The error function.",
    }

    binary! {
        pow Op::Binary(BinaryOp::Pow), "Each element to a power.",
        maximum Op::Binary(BinaryOp::Max), "The larger of each pair.",
        minimum Op::Binary(BinaryOp::Min), "The smaller of each pair.",
        atan2 Op::Binary(BinaryOp::Atan2), "The angle of the point `(other, self)`.",
        eq Op::Compare(Direction::Eq), "Bools for `self == other`.",
        ne Op::Compare(Direction::Ne), "Bools for `self != other`.",
        lt Op::Compare(Direction::Lt), "Bools for `self < other`.",
        le Op::Compare(Direction::Le), "Bools for `self <= other`.",
        gt Op::Compare(Direction::Gt), "Bools for `self > other`.",
        ge Op::Compare(Direction::Ge), "Bools for `self >= other`.",
    }

    /// Any function of one element that the IR has, also those without a method of their own.
    #[must_use]
    #[track_caller]
    pub fn unary(&self, op: UnaryOp) -> Self {
        self.map_elements("unary", op)
    }

    /// Each element times itself.
    #[must_use]
    #[track_caller]
    pub fn square(&self) -> Self {
        let _name = OpName::enter("square", &[self]);
        self * self
    }

    /// The positive part. Its gradient at zero is zero.
    #[must_use]
    #[track_caller]
    pub fn relu(&self) -> Self {
        let _name = OpName::enter("relu", &[self]);
        self.le(0).select(0.into_tensor(self.dtype()), self)
    }

    /// Each element held between `low` and `high`.
    #[must_use]
    #[track_caller]
    pub fn clamp(&self, low: impl Operand, high: impl Operand) -> Self {
        let low = self.operand("clamp", low);
        let high = self.operand("clamp", high);
        let _name = OpName::enter("clamp", &[self, &low, &high]);
        self.maximum(low).minimum(high)
    }

    /// `yes` where these bools hold, and `no` elsewhere.
    #[must_use]
    #[track_caller]
    pub fn select(&self, yes: impl std::borrow::Borrow<Self>, no: impl Operand) -> Self {
        let no = yes.borrow().operand("select", no);
        Self::apply("select", &[self, yes.borrow(), &no], |b, x| {
            let x = broadcast_together(b, x)?;
            Ok(b.op(Op::Select, &x))
        })
    }

    /// This tensor with `value` wherever the bools `mask` hold. Both broadcast to its shape.
    #[must_use]
    #[track_caller]
    pub fn masked_fill(&self, mask: &Self, value: impl Operand) -> Self {
        let value = self.operand("masked_fill", value);
        Self::apply("masked_fill", &[self, mask, &value], |b, x| {
            if mask.dtype() != DType::Bool {
                return Err("the mask must hold bools".into());
            }
            let mask = stretch(b, x[1], self.shape())?;
            let value = stretch(b, x[2], self.shape())?;
            Ok(b.op(Op::Select, &[mask, value, x[0]]))
        })
    }

    /// The same values in another element type.
    #[must_use]
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Self {
        if self.dtype() == dtype {
            return self.clone();
        }
        Self::apply("cast", &[self], |b, x| Ok(b.convert(x[0], dtype)))
    }

    /// The same bits as another element type of the same width.
    #[must_use]
    #[track_caller]
    pub fn bitcast(&self, dtype: DType) -> Self {
        Self::apply("bitcast", &[self], |b, x| Ok(b.bitcast(x[0], dtype)))
    }

    /// The same values, which differentiation treats as constants.
    #[must_use]
    #[track_caller]
    pub fn stop_gradient(&self) -> Self {
        Self::apply("stop_gradient", &[self], |b, x| Ok(b.op(Op::StopGradient, x)))
    }

    /// The same values. In a pipeline, a stage ends here.
    #[must_use]
    #[track_caller]
    pub fn stage_boundary(&self) -> Self {
        Self::apply("stage_boundary", &[self], |b, x| Ok(b.op(Op::Boundary, x)))
    }

    #[track_caller]
    fn map_elements(&self, name: &str, op: UnaryOp) -> Self {
        Self::apply(name, &[self], |b, x| Ok(b.unary(op, x[0])))
    }

    /// `other` as a tensor that goes with this one in the op `name`.
    #[track_caller]
    fn operand(&self, name: &'static str, other: impl Operand) -> Self {
        let _name = OpName::enter(name, &[self]);
        other.into_tensor(self.dtype())
    }

    #[track_caller]
    fn pairwise(&self, name: &'static str, op: Op, other: impl Operand) -> Self {
        Self::apply(name, &[self, &self.operand(name, other)], |b, x| {
            let x = broadcast_together(b, x)?;
            Ok(b.op(op, &x))
        })
    }
}

// A number on the left is an `f64` or an `i32`. With a second type of either kind, the compiler could
// no longer tell the type of `1.0 - x` in time for a method call on it.
macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        operators!(@tensor $trait $method $op: Tensor, &Tensor);
        operators!(@number f64, $trait $method: Tensor, &Tensor);
        operators!(@number i32, $trait $method: Tensor, &Tensor);
    )*};
    (@tensor $trait:ident $method:ident $op:ident: $($tensor:ty),*) => {$(
        impl<R: Operand> ops::$trait<R> for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: R) -> Tensor {
                self.pairwise(stringify!($method), Op::Binary(BinaryOp::$op), other)
            }
        }
    )*};
    (@number $number:ty, $trait:ident $method:ident: $($tensor:ty),*) => {$(
        impl ops::$trait<$tensor> for $number {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: $tensor) -> Tensor {
                ops::$trait::$method(other.operand(stringify!($method), self), other)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem);
operators!(@tensor BitAnd bitand And: Tensor, &Tensor);
operators!(@tensor BitOr bitor Or: Tensor, &Tensor);
operators!(@tensor BitXor bitxor Xor: Tensor, &Tensor);
operators!(@tensor Shl shl ShiftLeft: Tensor, &Tensor);

macro_rules! prefix {
    ($($trait:ident $method:ident: $tensor:ty),*) => {$(
        impl ops::$trait for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn $method(self) -> Tensor {
                self.map_elements(stringify!($method), UnaryOp::$trait)
            }
        }
    )*};
}

prefix!(Neg neg: Tensor, Neg neg: &Tensor, Not not: Tensor, Not not: &Tensor);
