//! Branch-free scalar functions, written so that loops over them vectorise.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

/// `ln 2` in two parts, the first with trailing zeros so that its small multiples are exact.
const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
/// Adding this rounds to an integer, which is left in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// The polynomial with these coefficients, highest power first.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, *coefficient);
    }
    sum
}

/// Splits `e^x` into `(1 + fraction) * 2^power`.
#[inline(always)]
fn exp_parts(x: f32) -> (f32, i32) {
    let shifted = x.mul_add(LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    let r = n.mul_add(-LN_2[1], n.mul_add(-LN_2[0], x));
    let taylor = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5];
    let fraction = (r * r).mul_add(polynomial(r, taylor), r);
    (fraction, shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32)
}

#[inline(always)]
fn power_of_two(power: i32) -> f32 {
    f32::from_bits((power.wrapping_add(127) as u32) << 23)
}

/// `e^x`, within 2 ULPs.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    let (fraction, power) = exp_parts(x.clamp(-105.0, 89.0));
    // Two factors reach the subnormal and the infinite results.
    (1.0 + fraction) * power_of_two(power >> 1) * power_of_two(power.wrapping_sub(power >> 1))
}

/// `e^x - 1`, within 4 ULPs.
#[inline(always)]
pub(crate) fn expm1(x: f32) -> f32 {
    let (fraction, power) = exp_parts(x.clamp(-20.0, 89.0));
    // Half the result is computed, because the whole scale overflows before the result does.
    let half_scale = power_of_two(power.wrapping_sub(1));
    let result = 2.0 * half_scale.mul_add(fraction, half_scale - 0.5);
    if x.abs() < f32::EPSILON / 2.0 { x } else { result }
}

/// `e^x` for `x` below 88, as a probability: results under `e^-60` are zero. Subnormal numbers
/// would slow down the products that probabilities go on to.
#[inline(always)]
pub(crate) fn probability(x: f32) -> f32 {
    let (fraction, power) = exp_parts(x.clamp(-61.0, 88.0));
    if x < -60.0 { 0.0 } else { (1.0 + fraction) * power_of_two(power) }
}

/// `ln x`, within 2 ULPs.
#[inline(always)]
pub(crate) fn log(x: f32) -> f32 {
    let subnormal = x < f32::MIN_POSITIVE;
    let bits = if subnormal { x * 8_388_608.0 } else { x }.to_bits();
    // x = 2^power * m, with m between the square roots of a half and of two.
    let power = bits.wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    let f = f32::from_bits(bits.wrapping_sub((power as u32) << 23)) - 1.0;
    let n = (power - if subnormal { 23 } else { 0 }) as f32;
    // ln(1 + f) = 2 atanh(s), and 2s = f - sf.
    let s = f / (2.0 + f);
    let series = s * s * polynomial(s * s, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0]);
    let result = n.mul_add(LN_2[0], n.mul_add(LN_2[1], s.mul_add(series - f, f)));
    let special = if x < 0.0 { f32::NAN } else { x };
    let special = if x == 0.0 { f32::NEG_INFINITY } else { special };
    if x > 0.0 && x < f32::INFINITY { result } else { special }
}

/// `tanh x`, within 4 ULPs.
#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    let (fraction, power) = exp_parts(2.0 * x.abs().clamp(0.0, 10.0));
    let scale = power_of_two(power);
    let exp_minus_one = scale.mul_add(fraction, scale - 1.0);
    (exp_minus_one / (exp_minus_one + 2.0)).copysign(x)
}

/// `1 / (1 + e^-x)`, within 4 ULPs.
#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

/// `1 - erf x` for `x >= 0`, within 1.5e-7: formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn erfc_tail(x: f32) -> f32 {
    let t = 1.0 / x.mul_add(0.327_591_1, 1.0);
    let coefficients = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    t * polynomial(t, coefficients) * probability(-x * x)
}

/// `erf x`, within 4 ULPs.
#[inline(always)]
pub(crate) fn erf(x: f32) -> f32 {
    let taylor = [
        1.0 / 685_440.0,
        -1.0 / 75_600.0,
        1.0 / 9360.0,
        -1.0 / 1320.0,
        1.0 / 216.0,
        -1.0 / 42.0,
        0.1,
        -1.0 / 3.0,
        1.0,
    ];
    let near = std::f32::consts::FRAC_2_SQRT_PI * x * polynomial(x * x, taylor);
    if x.abs() < 0.95 { near } else { (1.0 - erfc_tail(x.abs())).copysign(x) }
}

/// `1 - erf x`, within 8 ULPs.
#[inline(always)]
pub(crate) fn erfc(x: f32) -> f32 {
    // `erfc(x) e^(x^2) / t` in powers of `t - 1/2`, interpolated at Chebyshev nodes.
    let scaled = [
        3.284_752e-2,
        -1.009_287_7e-2,
        -7.525_281e-2,
        5.269_761e-2,
        9.796_498e-2,
        -1.035_593_5e-1,
        -1.720_449_9e-1,
        1.457_650_8e-1,
        5.589_435e-1,
        6.871_607_3e-1,
        5.107_913_6e-1,
    ];
    // From here on the result is too small for an `f32`.
    let size = x.abs().clamp(0.0, 10.2);
    let t = 2.0 / (2.0 + size);
    // The exponential would magnify the square's rounding error, so that is taken out again.
    let square = size * size;
    let correction = 1.0 - size.mul_add(size, -square);
    let tail = t * polynomial(t - 0.5, scaled) * correction * exp(-square);
    if x < 0.0 { 2.0 - tail } else { tail }
}

/// The inverse of `erf`, within 8 ULPs. As Giles showed, `erf_inv(x) / x` is nearly a polynomial in
/// `w = -ln(1 - x^2)` in the middle, and in the root of `w` in the tails.
#[inline(always)]
pub(crate) fn erf_inv(x: f32) -> f32 {
    // Interpolated at Chebyshev nodes, for `w` from 0 to 4 and from 4 to 16.
    let middle = [
        6.581_609e-8,
        2.155_955_6e-7,
        -4.863_931_7e-6,
        7.872_193e-6,
        2.159_257_1e-4,
        -1.692_465e-3,
        -1.968_139_8e-3,
        2.497_681_7e-1,
        1.377_215_3,
    ];
    let tails = [
        2.877_266_3e-6,
        1.265_121_4e-4,
        -3.285_836_7e-4,
        -6.650_841_5e-5,
        1.502_813_9e-3,
        -3.595_334_5e-3,
        5.681_849e-3,
        -7.637_245e-3,
        9.445_687e-3,
        1.001_674_9,
        2.832_976_8,
    ];
    let w = -log(x.mul_add(-x, 1.0));
    x * if w < 4.0 { polynomial(w - 2.0, middle) } else { polynomial(w.sqrt() - 3.0, tails) }
}

/// The standard normal distribution function.
#[inline(always)]
fn normal_cdf(x: f32) -> f32 {
    let tail = 0.5 * erfc_tail(x.abs() * FRAC_1_SQRT_2);
    if x < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
pub(crate) fn gelu(x: f32) -> f32 {
    x * normal_cdf(x)
}

#[inline(always)]
pub(crate) fn gelu_slope(x: f32) -> f32 {
    x.mul_add(0.398_942_3 * probability(-0.5 * x * x), normal_cdf(x))
}

/// A sigmoid that is never subnormal, for activations.
#[inline(always)]
fn gate(x: f32) -> f32 {
    let small = probability(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

/// `(1 + tanh u) / 2` is `sigmoid(2u)`; these are the coefficients of `x` and `x^3` in `2u`.
const GELU_TANH: [f32; 2] = [1.595_769_2, 1.595_769_2 * 0.044_715];

#[inline(always)]
pub(crate) fn gelu_tanh(x: f32) -> f32 {
    x * gate(x * (x * x).mul_add(GELU_TANH[1], GELU_TANH[0]))
}

#[inline(always)]
pub(crate) fn gelu_tanh_slope(x: f32) -> f32 {
    let s = gate(x * (x * x).mul_add(GELU_TANH[1], GELU_TANH[0]));
    (x * s * (1.0 - s)).mul_add((x * x).mul_add(3.0 * GELU_TANH[1], GELU_TANH[0]), s)
}

#[inline(always)]
pub(crate) fn silu(x: f32) -> f32 {
    x * gate(x)
}

#[inline(always)]
pub(crate) fn silu_slope(x: f32) -> f32 {
    let s = gate(x);
    s * x.mul_add(1.0 - s, 1.0)
}

/// The greater operand, or NaN if either is. Positive zero is the greater zero.
#[inline(always)]
pub(crate) fn maximum(a: f32, b: f32) -> f32 {
    let greater = if a > b || a.is_nan() { a } else { b };
    if a == b { f32::from_bits(a.to_bits() & b.to_bits()) } else { greater }
}

/// The lesser operand, or NaN if either is. Negative zero is the lesser zero.
#[inline(always)]
pub(crate) fn minimum(a: f32, b: f32) -> f32 {
    -maximum(-a, -b)
}

/// The nearest bfloat16, ties to even.
#[inline(always)]
pub(crate) fn round_to_bf16(x: f32) -> f32 {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    f32::from_bits(if x.is_nan() { bits | 0x0040_0000 } else { rounded } & 0xffff_0000)
}

/// The exclusive or of the two words of Threefry-2x32 with 20 rounds.
#[inline(always)]
pub(crate) fn threefry(key: [u32; 2], counter: [u32; 2]) -> u32 {
    #[inline(always)]
    fn mix([mut x, mut y]: [u32; 2], rotations: [u32; 4], key: [u32; 2], round: u32) -> [u32; 2] {
        for rotation in rotations {
            x = x.wrapping_add(y);
            y = y.rotate_left(rotation) ^ x;
        }
        [x.wrapping_add(key[0]), y.wrapping_add(key[1]).wrapping_add(round)]
    }
    let odd = [13, 15, 26, 6];
    let even = [17, 29, 16, 24];
    let [a, b, c] = [key[0], key[1], key[0] ^ key[1] ^ 0x1bd1_1bda];
    let state = [counter[0].wrapping_add(a), counter[1].wrapping_add(b)];
    let state = mix(mix(state, odd, [b, c], 1), even, [c, a], 2);
    let state = mix(mix(state, odd, [a, b], 3), even, [b, c], 4);
    let [x, y] = mix(state, odd, [c, a], 5);
    x ^ y
}
