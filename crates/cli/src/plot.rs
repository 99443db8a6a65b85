//! A run's loss as a few lines of text.

const COLUMNS: usize = 60;
const LINES: usize = 6;
/// A line's cell, filled to each number of eighths.
const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// A bar for the mean loss of each few steps, which start at `first_step`. One step makes no plot.
pub(crate) fn plot(losses: &[f32], first_step: usize) -> Option<String> {
    if losses.len() < 2 {
        return None;
    }
    let columns = COLUMNS.min(losses.len());
    let mean = |column: usize| {
        let steps = &losses[column * losses.len() / columns..(column + 1) * losses.len() / columns];
        steps.iter().sum::<f32>() / steps.len() as f32
    };
    let means: Vec<f32> = (0..columns).map(mean).collect();
    let lowest = means.iter().copied().fold(f32::INFINITY, f32::min);
    let highest = means.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    // The lowest bar keeps one eighth, so that it shows.
    let eighths = |loss: f32| {
        let height = (loss - lowest) / (highest - lowest).max(f32::MIN_POSITIVE);
        1 + (height * (8 * LINES - 1) as f32).round() as usize
    };

    let mut text = String::new();
    for line in (0..LINES).rev() {
        let label = match line {
            0 => format!("{lowest:.4}"),
            _ if line == LINES - 1 => format!("{highest:.4}"),
            _ => String::new(),
        };
        let bar = |&loss: &f32| BARS[eighths(loss).saturating_sub(8 * line).min(8)];
        let bars: String = means.iter().map(bar).collect();
        text += format!("{label:>10} │{bars}").trim_end();
        text.push('\n');
    }
    let last_step = first_step + losses.len() - 1;
    Some(text + &format!("{:>10}  steps {first_step} to {last_step}", "loss"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_reach_from_the_lowest_loss_to_the_highest() {
        let expected = [
            "    3.0000 │█",
            "           │█",
            "           │█▁",
            "           │██",
            "           │██",
            "    1.0000 │██▁",
            "      loss  steps 5 to 7",
        ];
        assert_eq!(plot(&[3.0, 2.0, 1.0], 5).unwrap(), expected.join("\n"));
        assert!(plot(&[1.0; 1000], 1).unwrap().contains(&format!("│{}\n", "▁".repeat(COLUMNS))));
    }
}
