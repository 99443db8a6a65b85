//! Layer and root-mean-square normalisation of one row.

use crate::isa::{Isa, vectorized};
use crate::reduce::sum_by;

/// What normalising a row found, and its gradient needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moments {
    /// The mean, or zero if the row was not centred.
    pub mean: f32,
    /// One over the standard deviation about that mean.
    pub rstd: f32,
}

/// Writes `(x - mean) * rstd * scale + shift` to `y`. Without a shift, the row is not centred.
///
/// Panics if the lengths differ.
pub fn norm(
    isa: Isa,
    x: &[f32],
    scale: &[f32],
    shift: Option<&[f32]>,
    epsilon: f32,
    y: &mut [f32],
) -> Moments {
    let width = x.len();
    assert!(scale.len() == width && y.len() == width && shift.is_none_or(|s| s.len() == width));
    vectorized!(isa, {
        let mean =
            if shift.is_some() { (sum_by(x, x, |x, _| x) / width as f64) as f32 } else { 0.0 };
        let variance = sum_by(x, x, |x, _| (x - mean) * (x - mean)) / width as f64;
        let rstd = (variance + f64::from(epsilon)).sqrt().recip() as f32;
        let terms = y.iter_mut().zip(x).zip(scale);
        if let Some(shift) = shift {
            for (((y, x), scale), shift) in terms.zip(shift) {
                *y = ((x - mean) * rstd).mul_add(*scale, *shift);
            }
        } else {
            for ((y, x), scale) in terms {
                *y = x * rstd * scale;
            }
        }
        Moments { mean, rstd }
    })
}

/// Writes the gradient of a row to `dx`, and adds its share to `dscale` and `dshift`.
///
/// Panics if the lengths differ.
pub fn norm_backward(
    isa: Isa,
    [x, scale, dy]: [&[f32]; 3],
    Moments { mean, rstd }: Moments,
    centred: bool,
    [dx, dscale, dshift]: [&mut [f32]; 3],
) {
    let width = x.len();
    assert_eq!([scale.len(), dy.len(), dx.len(), dscale.len(), dshift.len()], [width; 5]);
    vectorized!(isa, {
        for ((dx, dy), scale) in dx.iter_mut().zip(dy).zip(scale) {
            *dx = dy * scale;
        }
        for (((dscale, dshift), dy), x) in dscale.iter_mut().zip(dshift).zip(dy).zip(x) {
            *dscale += dy * ((x - mean) * rstd);
            *dshift += dy;
        }
        let offset = if centred { (sum_by(dx, dx, |g, _| g) / width as f64) as f32 } else { 0.0 };
        let slope = (sum_by(dx, x, |g, x| g * ((x - mean) * rstd)) / width as f64) as f32;
        for (dx, x) in dx.iter_mut().zip(x) {
            *dx = (*dx - offset - (x - mean) * rstd * slope) * rstd;
        }
    });
}
