//! Cuts a sequence into parts of nearly equal cost.

use std::ops::Range;

/// The unit at which each of `parts` but the first starts. The sum of the costs' eighth powers is
/// least: the dearest part decides, and the others are still evened out.
pub(super) fn balance(
    units: usize,
    parts: usize,
    cost: impl Fn(Range<usize>) -> f64,
) -> Vec<usize> {
    let total = cost(0..units).max(f64::MIN_POSITIVE);
    let weight = |range| (cost(range) / total).powi(8);
    // For each number of leading units, the best way to cut them into the parts so far.
    let mut best: Vec<_> = (0..=units).map(|end| (weight(0..end), Vec::new())).collect();
    for part in 1..parts {
        let extend = |end: usize| {
            let options = (part..end).map(|start| (best[start].0 + weight(start..end), start));
            let chosen = options.min_by(|a, b| a.0.total_cmp(&b.0));
            chosen.map_or((f64::INFINITY, Vec::new()), |(sum, start)| {
                (sum, [&best[start].1[..], &[start]].concat())
            })
        };
        best = (0..=units).map(extend).collect();
    }
    best.swap_remove(units).1
}
