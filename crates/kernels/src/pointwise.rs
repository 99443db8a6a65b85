//! Elementwise routines on 32-bit words, from which fused loops are assembled.

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};

use crate::isa::{Isa, vectorized};
use crate::math;

/// An operand of a [`Routine`]. A word holds an `f32`, an `i32`, a `u32`, or a truth as 0 or 1.
#[derive(Clone, Copy, Debug)]
pub enum Words<'a> {
    /// One word for each result.
    Each(&'a [u32]),
    /// The same word for all results.
    All(u32),
}

macro_rules! routines {
    ($($(#[$doc:meta])+ $name:ident = $map:ident(|$($operand:ident: $type:ty),+| $body:expr),)+) => {
        /// An elementwise function. Integers wrap, and floats follow IEEE 754.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Routine {
            $($(#[$doc])+ $name,)+
        }

        impl Routine {
            /// Fills `out`. Panics if the operands are too few, too many or too short.
            pub fn apply(self, isa: Isa, operands: &[Words<'_>], out: &mut [u32]) {
                match self {
                    $(Self::$name => {
                        $map(isa, operands, out, #[inline(always)] |$($operand: $type),+| $body)
                    })+
                }
            }
        }
    };
}

routines! {
    /// The operand itself.
    Copy = map1(|x: u32| x),
    /// `a + b`.
    Add = map2(|a: f32, b: f32| a + b),
    /// `a - b`.
    Subtract = map2(|a: f32, b: f32| a - b),
    /// `a * b`.
    Multiply = map2(|a: f32, b: f32| a * b),
    /// `a / b`.
    Divide = map2(|a: f32, b: f32| a / b),
    /// The greater float, or NaN if either is.
    Maximum = map2(|a: f32, b: f32| math::maximum(a, b)),
    /// The lesser float, or NaN if either is.
    Minimum = map2(|a: f32, b: f32| math::minimum(a, b)),
    /// `a` to the power of `b`.
    Power = map2(|a: f32, b: f32| a.powf(b)),
    /// `-x`.
    Negate = map1(|x: f32| -x),
    /// `|x|`.
    Abs = map1(|x: f32| x.abs()),
    /// The greatest integer not above `x`.
    Floor = map1(|x: f32| x.floor()),
    /// The square root.
    Sqrt = map1(|x: f32| x.sqrt()),
    /// One over the square root.
    Rsqrt = map1(|x: f32| 1.0 / x.sqrt()),
    /// `e^x`, within 2 ULPs.
    Exp = map1(|x: f32| math::exp(x)),
    /// `ln x`, within 2 ULPs.
    Log = map1(|x: f32| math::log(x)),
    /// `ln(1 + x)`.
    Log1p = map1(|x: f32| x.ln_1p()),
    /// The sine.
    Sin = map1(|x: f32| x.sin()),
    /// The cosine.
    Cos = map1(|x: f32| x.cos()),
    /// The hyperbolic tangent, within 4 ULPs.
    Tanh = map1(|x: f32| math::tanh(x)),
    /// `1 / (1 + e^-x)`, within 4 ULPs.
    Sigmoid = map1(|x: f32| math::sigmoid(x)),
    /// The error function, within 4 ULPs.
    Erf = map1(|x: f32| math::erf(x)),
    /// GELU.
    Gelu = map1(|x: f32| math::gelu(x)),
    /// `dy` times the slope of GELU at `x`.
    GeluBackward = map2(|x: f32, dy: f32| dy * math::gelu_slope(x)),
    /// GELU's approximation by `tanh`.
    GeluTanh = map1(|x: f32| math::gelu_tanh(x)),
    /// `dy` times the slope of that approximation at `x`.
    GeluTanhBackward = map2(|x: f32, dy: f32| dy * math::gelu_tanh_slope(x)),
    /// SiLU.
    Silu = map1(|x: f32| math::silu(x)),
    /// `dy` times the slope of SiLU at `x`.
    SiluBackward = map2(|x: f32, dy: f32| dy * math::silu_slope(x)),
    /// Whether two floats are equal.
    Equal = map2(|a: f32, b: f32| u32::from(a == b)),
    /// Whether two floats are unequal.
    NotEqual = map2(|a: f32, b: f32| u32::from(a != b)),
    /// `a < b` on floats.
    Less = map2(|a: f32, b: f32| u32::from(a < b)),
    /// `a <= b` on floats.
    LessOrEqual = map2(|a: f32, b: f32| u32::from(a <= b)),
    /// The nearest bfloat16, as an `f32`.
    RoundToBf16 = map1(|x: f32| math::round_to_bf16(x)),
    /// The nearest half-precision float, as an `f32`.
    RoundToF16 = map1(|x: f32| half::f16::from_f32(x).to_f32()),
    /// A float truncated to an `i32`, saturating.
    FloatToSigned = map1(|x: f32| x as i32),
    /// An `i32` as the nearest float.
    SignedToFloat = map1(|x: i32| x as f32),
    /// A `u32` as the nearest float.
    UnsignedToFloat = map1(|x: u32| x as f32),
    /// `a + b` on integers.
    IntegerAdd = map2(|a: u32, b: u32| a.wrapping_add(b)),
    /// `a - b` on integers.
    IntegerSubtract = map2(|a: u32, b: u32| a.wrapping_sub(b)),
    /// `a * b` on integers.
    IntegerMultiply = map2(|a: u32, b: u32| a.wrapping_mul(b)),
    /// Whether two integers are equal.
    IntegerEqual = map2(|a: u32, b: u32| u32::from(a == b)),
    /// Whether two integers are unequal.
    IntegerNotEqual = map2(|a: u32, b: u32| u32::from(a != b)),
    /// The greater `i32`.
    SignedMaximum = map2(|a: i32, b: i32| a.max(b)),
    /// The lesser `i32`.
    SignedMinimum = map2(|a: i32, b: i32| a.min(b)),
    /// `a < b` on `i32`.
    SignedLess = map2(|a: i32, b: i32| u32::from(a < b)),
    /// `a <= b` on `i32`.
    SignedLessOrEqual = map2(|a: i32, b: i32| u32::from(a <= b)),
    /// `a < b` on `u32`.
    UnsignedLess = map2(|a: u32, b: u32| u32::from(a < b)),
    /// `a <= b` on `u32`.
    UnsignedLessOrEqual = map2(|a: u32, b: u32| u32::from(a <= b)),
    /// Bitwise and.
    And = map2(|a: u32, b: u32| a & b),
    /// Bitwise or.
    Or = map2(|a: u32, b: u32| a | b),
    /// Bitwise exclusive or.
    Xor = map2(|a: u32, b: u32| a ^ b),
    /// `a << b`, which is zero from 32 on.
    ShiftLeft = map2(|a: u32, b: u32| a.unbounded_shl(b)),
    /// `a >> b` without the sign, which is zero from 32 on.
    ShiftRight = map2(|a: u32, b: u32| a.unbounded_shr(b)),
    /// `a` where `which` is true, and `b` elsewhere.
    Select = map3(|which: u32, a: u32, b: u32| if which != 0 { a } else { b }),
    /// `a * b + c`. This and the next three round every operation, as the separate routines do.
    ProductPlus = map3(|a: f32, b: f32, c: f32| a * b + c),
    /// `c - a * b`.
    MinusProduct = map3(|a: f32, b: f32, c: f32| c - a * b),
    /// `a * b + c * d`.
    SumOfProducts = map4(|a: f32, b: f32, c: f32, d: f32| a * b + c * d),
    /// `a * b - c * d`.
    DifferenceOfProducts = map4(|a: f32, b: f32, c: f32, d: f32| a * b - c * d),
    /// The exclusive or of the two words of Threefry-2x32-20, from a key and a counter.
    Threefry = map4(|k0: u32, k1: u32, c0: u32, c1: u32| math::threefry([k0, k1], [c0, c1])),
    /// -1 or 1 by the sign of a float. Zeros and NaN stay as they are.
    Sign = map1(|x: f32| if x.abs() > 0.0 { 1f32.copysign(x) } else { x }),
    /// The least integer not below `x`.
    Ceil = map1(|x: f32| x.ceil()),
    /// The nearest integer, with ties away from zero.
    Round = map1(|x: f32| x.round()),
    /// The nearest integer, with ties to the even one.
    RoundEven = map1(|x: f32| x.round_ties_even()),
    /// The remainder of `a / b` on floats, with the sign of `a`.
    Remainder = map2(|a: f32, b: f32| a % b),
    /// `e^x - 1`, within 4 ULPs.
    Expm1 = map1(|x: f32| math::expm1(x)),
    /// `1 - erf x`, within 8 ULPs.
    Erfc = map1(|x: f32| math::erfc(x)),
    /// The inverse of the error function, within 8 ULPs.
    ErfInv = map1(|x: f32| math::erf_inv(x)),
    /// The cube root.
    Cbrt = map1(|x: f32| x.cbrt()),
    /// The tangent.
    Tan = map1(|x: f32| x.tan()),
    /// The inverse sine.
    Asin = map1(|x: f32| x.asin()),
    /// The inverse cosine.
    Acos = map1(|x: f32| x.acos()),
    /// The inverse tangent.
    Atan = map1(|x: f32| x.atan()),
    /// The angle of the point `(x, y)`.
    Atan2 = map2(|y: f32, x: f32| y.atan2(x)),
    /// The hyperbolic sine.
    Sinh = map1(|x: f32| x.sinh()),
    /// The hyperbolic cosine.
    Cosh = map1(|x: f32| x.cosh()),
    /// The inverse hyperbolic sine. This and the next two work in `f64`, where no step overflows.
    Asinh = map1(|x: f32| f64::from(x).asinh() as f32),
    /// The inverse hyperbolic cosine.
    Acosh = map1(|x: f32| f64::from(x).acosh() as f32),
    /// The inverse hyperbolic tangent.
    Atanh = map1(|x: f32| f64::from(x).atanh() as f32),
    /// A float truncated to a `u32`, saturating.
    FloatToUnsigned = map1(|x: f32| x as u32),
    /// The greater `u32`.
    UnsignedMaximum = map2(|a: u32, b: u32| a.max(b)),
    /// The lesser `u32`.
    UnsignedMinimum = map2(|a: u32, b: u32| a.min(b)),
    /// `a / b` on `i32`, towards zero. A divisor of 0 gives -1.
    SignedDivide = map2(|a: i32, b: i32| if b == 0 { -1 } else { a.wrapping_div(b) }),
    /// `a / b` on `u32`. A divisor of 0 gives all ones.
    UnsignedDivide = map2(|a: u32, b: u32| a.checked_div(b).unwrap_or(u32::MAX)),
    /// `a % b` on `i32`, with the sign of `a`. A divisor of 0 gives `a`.
    SignedRemainder = map2(|a: i32, b: i32| if b == 0 { a } else { a.wrapping_rem(b) }),
    /// `a % b` on `u32`. A divisor of 0 gives `a`.
    UnsignedRemainder = map2(|a: u32, b: u32| a.checked_rem(b).unwrap_or(a)),
    /// `a` to the power of `b` on `i32`. A negative power is 0, unless `a` is 1 or -1.
    SignedPower = map2(|a: i32, b: i32| {
        if b < 0 && a.unsigned_abs() != 1 { 0 } else { a.wrapping_pow(b as u32) }
    }),
    /// `a` to the power of `b` on `u32`.
    UnsignedPower = map2(|a: u32, b: u32| a.wrapping_pow(b)),
    /// `a >> b` with the sign, which is all that is left from 31 on.
    SignedShiftRight = map2(|a: u32, b: u32| a as i32 >> b.min(31)),
    /// The number of bits that are set.
    Popcount = map1(|x: u32| x.count_ones()),
    /// The number of zeros above the highest bit that is set.
    LeadingZeros = map1(|x: u32| x.leading_zeros()),
}

/// Widens narrow elements to words, or narrows words, with `convert`.
///
/// Panics if the lengths differ.
#[inline]
fn convert<A: Copy, B>(isa: Isa, from: &[A], to: &mut [B], convert: impl Fn(A) -> B) {
    assert_eq!(from.len(), to.len());
    vectorized!(isa, {
        for (to, from) in to.iter_mut().zip(from) {
            *to = convert(*from);
        }
    });
}

/// How elements that are narrower than a word are stored. In a word, a 16-bit float is an `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Narrow {
    /// A byte that is 0 or 1.
    Bool,
    /// A bfloat16.
    Bf16,
    /// A half-precision float.
    F16,
}

impl Narrow {
    /// Reads stored elements into words. Panics if the counts differ or `from` is misaligned.
    pub fn widen(self, isa: Isa, from: &[u8], to: &mut [u32]) {
        use half::slice::HalfFloatSliceExt;
        match self {
            Self::Bool => convert(isa, from, to, u32::from),
            Self::Bf16 => convert(isa, cast_slice(from), to, |bits: u16| u32::from(bits) << 16),
            Self::F16 => cast_slice::<_, half::f16>(from).convert_to_f32_slice(cast_slice_mut(to)),
        }
    }

    /// Stores words, rounding to nearest. Panics if the counts differ or `to` is misaligned.
    pub fn narrow(self, isa: Isa, from: &[u32], to: &mut [u8]) {
        use half::slice::HalfFloatSliceExt;
        match self {
            Self::Bool => convert(isa, from, to, |word| word as u8),
            Self::Bf16 => convert(isa, cast_slice(from), cast_slice_mut(to), |x| {
                (math::round_to_bf16(x).to_bits() >> 16) as u16
            }),
            Self::F16 => {
                cast_slice_mut::<_, half::f16>(to).convert_from_f32_slice(cast_slice(from))
            }
        }
    }
}

/// Runs a loop once for each way in which the named operands can be slices or constants. In it,
/// each name is a function from an index to the operand.
macro_rules! specialize {
    ($len:expr; ; $body:expr) => { $body };
    ($len:expr; $first:ident $($rest:ident)*; $body:expr) => {
        match $first {
            Words::Each(words) => {
                let words = &words[..$len];
                // SAFETY: every loop below keeps its index under the length just checked.
                let $first = move |index: usize| cast(unsafe { *words.get_unchecked(index) });
                specialize!($len; $($rest)*; $body)
            }
            Words::All(word) => {
                let $first = move |_: usize| cast(word);
                specialize!($len; $($rest)*; $body)
            }
        }
    };
}

macro_rules! define_map {
    ($name:ident: $($operand:ident)+) => {
        #[inline(never)]
        fn $name<T: Pod, R: Pod>(
            isa: Isa,
            operands: &[Words<'_>],
            out: &mut [u32],
            function: impl Fn($(define_map!(@type $operand)),+) -> R,
        ) {
            let &[$($operand),+] = operands else { panic!("wrong number of operands") };
            vectorized!(isa, {
                specialize!(out.len(); $($operand)+; {
                    for (index, out) in out.iter_mut().enumerate() {
                        *out = cast(function($($operand(index)),+));
                    }
                })
            })
        }
    };
    (@type $operand:ident) => { T };
}

define_map!(map1: a);
define_map!(map2: a b);
define_map!(map3: a b c);
define_map!(map4: a b c d);
