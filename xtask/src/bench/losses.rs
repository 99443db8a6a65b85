//! Checks by their losses that programs did the same work.

use anyhow::{Result, ensure};

/// Runs are compared over this many steps, after which rounding has been amplified too far.
const COMPARED_STEPS: usize = 5;

/// The relative error that another order of summation in `f32` may cause within those steps.
pub(super) const F32: f64 = 2e-4;
/// The same for batch norm and post-norm layers, which amplify rounding more.
pub(super) const F32_LOOSE: f64 = 2e-3;
/// A few units in the last place of `bf16`, which programs round to at different points.
pub(super) const BF16: f64 = 3e-2;

/// How the losses of a reference relate to Meshloom's.
#[derive(Clone, Copy)]
pub(super) enum Losses {
    /// Within this relative error.
    Agree(f64),
    /// Likewise, but only the first.
    StartAlike(f64),
    /// The setting that is timed must have had an effect.
    Differ,
    Unrelated,
}

impl Losses {
    pub(super) fn check(self, found: &[f64], expected: &[f64]) -> Result<()> {
        match self {
            Self::Agree(tolerance) => {
                let (count, expected_count) = (found.len(), expected.len());
                ensure!(count > 0, "it printed no loss");
                ensure!(count == expected_count, "it has {count} losses, not {expected_count}");
                for (step, (found, expected)) in
                    (1..=COMPARED_STEPS).zip(found.iter().zip(expected))
                {
                    let is_close = (found - expected).abs() <= tolerance * expected.abs();
                    ensure!(is_close, "loss {step} is {found}, not {expected}");
                }
            }
            Self::StartAlike(tolerance) => {
                let first = |losses: &[f64]| Vec::from_iter(losses.first().copied());
                Self::Agree(tolerance).check(&first(found), &first(expected))?;
            }
            Self::Differ => ensure!(found != expected, "the setting does not change the losses"),
            Self::Unrelated => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_close_and_complete_losses_agree() {
        let check = |found: &[f64]| Losses::Agree(1e-3).check(found, &[10.0, 0.0]).is_ok();
        assert!(check(&[10.005, 0.0]));
        assert!(!check(&[10.02, 0.0]));
        assert!(!check(&[10.0, f64::NAN]));
        assert!(!check(&[10.0]));
        assert!(Losses::Agree(1e-3).check(&[], &[]).is_err());
    }

    #[test]
    fn runs_that_start_alike_may_part_later() {
        assert!(Losses::StartAlike(1e-3).check(&[10.0, 9.0], &[10.0, 8.0]).is_ok());
        assert!(Losses::StartAlike(1e-3).check(&[11.0, 8.0], &[10.0, 8.0]).is_err());
    }

    #[test]
    fn a_setting_without_effect_is_found() {
        assert!(Losses::Differ.check(&[1.0], &[1.0]).is_err());
        assert!(Losses::Differ.check(&[1.1], &[1.0]).is_ok());
    }
}
