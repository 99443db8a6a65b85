//! The stated accuracy of the routines that approximate `expm1`, `erfc` and the inverse of `erf`.

use meshloom_kernels::{Isa, Routine, Words};

/// Floats of both signs up to `limit`: some of every size, and many just below the limit.
fn samples(limit: f32) -> Vec<f32> {
    let top = limit.to_bits();
    let bits = (0..top).step_by(40_009).chain(top - 2000..top);
    bits.flat_map(|bits| [f32::from_bits(bits), -f32::from_bits(bits)]).collect()
}

/// On every instruction set. `error` gets an argument and its result, and gives the distance from
/// the true result.
#[track_caller]
fn check(routine: Routine, limit: f32, most_ulps: f64, error: impl Fn(f64, f64) -> f64) {
    let arguments = samples(limit);
    let mut results = vec![0f32; arguments.len()];
    for isa in Isa::available() {
        let operand = Words::Each(bytemuck::cast_slice(&arguments));
        routine.apply(isa, &[operand], bytemuck::cast_slice_mut(&mut results));
        for (&x, &y) in arguments.iter().zip(&results) {
            let ulp = f64::from(y.abs().next_up() - y.abs());
            let ulps = error(x.into(), y.into()).abs() / ulp;
            assert!(ulps <= most_ulps, "{routine:?}({x}) is {ulps} ULPs off on {}", isa.name());
        }
    }
}

#[test]
fn expm1_is_within_4_ulps() {
    check(Routine::Expm1, 88.7, 4.0, |x, y| y - x.exp_m1());
}

#[test]
fn erfc_is_within_8_ulps() {
    check(Routine::Erfc, 11.0, 8.0, |x, y| y - libm::erfc(x));
}

#[test]
fn erf_inv_is_within_8_ulps() {
    // One step of Newton's method measures the error.
    let slope = |y: f64| std::f64::consts::FRAC_2_SQRT_PI * (-y * y).exp();
    check(Routine::ErfInv, 1.0, 8.0, |x, y| (libm::erf(y) - x) / slope(y));
}
