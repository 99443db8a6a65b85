//! The median, and its confidence interval from the sign test.
//!
//! Each sample lies below the true median with probability one half, so the number that do is
//! binomial, whatever their distribution. Of 9 sorted samples, the 2nd and the 8th enclose the
//! true median 96% of the time. The samples are taken to be independent.

use serde::{Deserialize, Serialize};

/// The most probability with which an interval may miss on one side: it has 95% confidence.
const TAIL: f64 = 0.025;

/// A median of samples.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Estimate {
    pub median: f64,
    /// Fewer than six samples have none.
    pub interval: Option<Interval>,
    pub samples: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Interval {
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    /// Of the ratios of times that were measured next to each other, so that a drift cancels.
    pub(super) fn of_ratios(numerators: &[f64], denominators: &[f64]) -> Self {
        Self::of(numerators.iter().zip(denominators).map(|(above, below)| above / below).collect())
    }

    fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let count = samples.len();
        let interval = left_out(count)
            .map(|outside| Interval { low: samples[outside], high: samples[count - 1 - outside] });
        Self { median: median(samples), interval, samples: count }
    }
}

/// There must be at least one figure.
pub(super) fn median(figures: impl IntoIterator<Item = f64>) -> f64 {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    figures[(figures.len() - 1) / 2].midpoint(figures[figures.len() / 2])
}

/// How many of `count` sorted samples the interval can leave out at each end.
fn left_out(count: usize) -> Option<usize> {
    // The probability that exactly `below` samples are below the median. Its logarithm does not
    // underflow.
    let mut log_probability = count as f64 * 0.5_f64.ln();
    let mut tail = 0.0;
    let mut most = None;
    for below in 0..count {
        tail += log_probability.exp();
        if tail > TAIL {
            break;
        }
        most = Some(below);
        log_probability += ((count - below) as f64 / (below + 1) as f64).ln();
    }
    most
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The interval of the numbers from `count` down to 1, which are their own ranks.
    fn ranks(count: u32) -> Option<Interval> {
        Estimate::of((1..=count).rev().map(f64::from).collect()).interval
    }

    #[test]
    fn intervals_have_the_ranks_of_the_sign_test() {
        assert_eq!(ranks(1), None);
        assert_eq!(ranks(5), None);
        assert_eq!(ranks(6), Some(Interval { low: 1.0, high: 6.0 }));
        assert_eq!(ranks(8), Some(Interval { low: 1.0, high: 8.0 }));
        assert_eq!(ranks(9), Some(Interval { low: 2.0, high: 8.0 }));
        assert_eq!(ranks(20), Some(Interval { low: 6.0, high: 15.0 }));
        assert_eq!(ranks(100), Some(Interval { low: 40.0, high: 61.0 }));
        assert_eq!(ranks(2000), Some(Interval { low: 956.0, high: 1045.0 }));
    }

    #[test]
    fn the_median_is_the_middle_figure_or_halfway_between_two() {
        assert_eq!(median([9.0, 1.0, 2.0]), 2.0);
        assert_eq!(median([9.0, 1.0, 2.0, 4.0]), 3.0);
    }

    #[test]
    fn a_drift_and_one_stall_leave_the_ratio_alone() {
        let theirs = [2.0, 2.0, 4.0, 8.0, 6.0, 2.0, 4.0, 8.0, 6.0];
        let mut ours = theirs.map(|seconds| seconds / 2.0);
        ours[0] = 50.0;
        let interval = Some(Interval { low: 0.5, high: 0.5 });
        let expected = Estimate { median: 0.5, interval, samples: 9 };
        assert_eq!(Estimate::of_ratios(&ours, &theirs), expected);
    }
}
