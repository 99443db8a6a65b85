//! Reducers on Rust's own number types, for the kernels that are written once for all of them.

use bytemuck::Pod;
use meshloom_ir::{Reducer, Scalar};

/// A type in which elements are stored. A bool is a `u8`, whose sum must be asked for as a maximum.
pub(super) trait Number: Pod + Send + Sync {
    /// The type of a long total: `f64` for floats, and for integers their own.
    type Total: Number;

    fn from_scalar(scalar: Scalar) -> Self;
    fn from_total(total: Self::Total) -> Self;
    fn to_total(self) -> Self::Total;

    /// One step of a reduction. No kernel is given a region.
    fn combine(self, reducer: Reducer, other: Self) -> Self;
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Number for $type {
            type Total = Self;

            fn from_scalar(scalar: Scalar) -> Self {
                scalar.int() as Self
            }

            fn from_total(total: Self) -> Self {
                total
            }

            fn to_total(self) -> Self {
                self
            }

            #[inline(always)]
            fn combine(self, reducer: Reducer, other: Self) -> Self {
                match reducer {
                    Reducer::Sum | Reducer::Region => self.wrapping_add(other),
                    Reducer::Product => self.wrapping_mul(other),
                    Reducer::Max => self.max(other),
                    Reducer::Min => self.min(other),
                }
            }
        }
    )+};
}
integers!(i8, i16, i32, i64, u8, u16, u32, u64);

macro_rules! floats {
    ($($type:ty),+) => {$(
        impl Number for $type {
            type Total = f64;

            fn from_scalar(scalar: Scalar) -> Self {
                scalar.float() as Self
            }

            fn from_total(total: f64) -> Self {
                total as Self
            }

            fn to_total(self) -> f64 {
                self.into()
            }

            #[inline(always)]
            fn combine(self, reducer: Reducer, other: Self) -> Self {
                match reducer {
                    Reducer::Sum | Reducer::Region => self + other,
                    Reducer::Product => self * other,
                    // Equal floats differ at most in the sign of zero, and -0 is the lesser.
                    Reducer::Max if self == other => Self::from_bits(self.to_bits() & other.to_bits()),
                    Reducer::Min if self == other => Self::from_bits(self.to_bits() | other.to_bits()),
                    Reducer::Max if self > other || self.is_nan() => self,
                    Reducer::Min if self < other || self.is_nan() => self,
                    Reducer::Max | Reducer::Min => other,
                }
            }
        }
    )+};
}
floats!(f32, f64);

/// Evaluates `$body` with `$name` as the [`Number`] that stores `$dtype`. The 16-bit floats have
/// none: lowering widens them, and the verifier checks that it has.
macro_rules! with_number {
    ($dtype:expr, $name:ident => $body:expr) => {
        with_number!(
            $dtype, $name => $body;
            Bool u8, U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64, F32 f32, F64 f64
        )
    };
    ($dtype:expr, $name:ident => $body:expr; $($variant:ident $type:ty),+) => {
        match $dtype {
            $(meshloom_ir::DType::$variant => {
                type $name = $type;
                $body
            })+
            other => unreachable!("no Rust type stores {other}"),
        }
    };
}
pub(super) use with_number;

/// Evaluates `$body` with `$name` as a constant that equals `$reducer`. A loop in it is thereby
/// compiled for each reducer, and has no branch that would keep it from being vectorised.
macro_rules! with_reducer {
    ($reducer:expr, $name:ident => $body:expr) => {
        with_reducer!($reducer, $name => $body; Sum Product Max Min)
    };
    ($reducer:expr, $name:ident => $body:expr; $($variant:ident)+) => {
        match $reducer {
            $(meshloom_ir::Reducer::$variant => {
                const $name: meshloom_ir::Reducer = meshloom_ir::Reducer::$variant;
                $body
            })+
            meshloom_ir::Reducer::Region => unreachable!("no kernel is given a region"),
        }
    };
}
pub(super) use with_reducer;
