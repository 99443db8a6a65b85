//! The tables of results, in Markdown, with one figure a cell.

use super::results::{Comparison, Reference, by_title};

/// A table for each title. Where there were several peers, a second one lists them all.
pub(super) fn tables(comparisons: &[Comparison]) -> String {
    let mut text = String::new();
    for group in by_title(comparisons) {
        let rows: Vec<_> = group.iter().map(|comparison| main_row(comparison)).collect();
        text += &format!("\n### {}\n\n{}", group[0].subject.title, table(&rows));

        let mut rows = Vec::new();
        for comparison in group.iter().filter(|comparison| comparison.references.len() > 1) {
            rows.extend(comparison.references.iter().map(|peer| peer_row(comparison, peer)));
        }
        if !rows.is_empty() {
            text += &format!("\nEach peer:\n\n{}", table(&rows));
        }
    }
    text
}

fn main_row(comparison: &Comparison) -> Vec<Cell> {
    let Comparison { subject, figures, .. } = comparison;
    let fastest = comparison.fastest();
    let ratio = fastest.map(|fastest| fastest.ratio);
    let interval = ratio.and_then(|ratio| ratio.interval);
    let share = ratio.filter(|_| subject.is_limit).map(|ratio| 100.0 / ratio.median);
    let least = comparison.least_peak_mib();
    let memory_ratio = figures.peak_mib.zip(least).map(|(ours, theirs)| ours / theirs);
    vec![
        Cell::words("Work", &subject.work),
        Cell::words("Setting", &subject.setting),
        Cell::words("Against", fastest.map_or("", |fastest| &fastest.name)),
        Cell::time("Time (s)", Some(fastest.map_or(figures.seconds, |peer| peer.our_seconds))),
        Cell::time("Its time (s)", fastest.map(|fastest| fastest.figures.seconds)),
        Cell::figure("Ratio", ratio.map(|ratio| ratio.median), 2),
        Cell::figure("95% from", interval.map(|interval| interval.low), 2),
        Cell::figure("95% to", interval.map(|interval| interval.high), 2),
        Cell::figure("Target", fastest.and(subject.target), 2),
        Cell::figure("Share (%)", share, 0),
        Cell::figure("Turns", ratio.map(|ratio| ratio.samples as f64), 0),
        Cell::figure("Peak (MiB)", figures.peak_mib, 0),
        Cell::figure("Leanest other (MiB)", least, 0),
        Cell::figure("Memory ratio", memory_ratio, 2),
        Cell::figure("Compile (s)", figures.compile_seconds, 2),
        Cell::figure("First step (s)", figures.first_step_seconds, 1),
    ]
}

fn peer_row(comparison: &Comparison, peer: &Reference) -> Vec<Cell> {
    vec![
        Cell::words("Work", &comparison.subject.work),
        Cell::words("Setting", &comparison.subject.setting),
        Cell::words("Peer", &peer.name),
        Cell::time("Its time (s)", Some(peer.figures.seconds)),
        Cell::figure("Ratio", Some(peer.ratio.median), 2),
        Cell::figure("95% from", peer.ratio.interval.map(|interval| interval.low), 2),
        Cell::figure("95% to", peer.ratio.interval.map(|interval| interval.high), 2),
        Cell::figure("Its peak (MiB)", peer.figures.peak_mib, 0),
        Cell::figure("Its first step (s)", peer.figures.first_step_seconds, 1),
    ]
}

struct Cell {
    heading: &'static str,
    /// What stands below the heading, and aligns the column.
    rule: &'static str,
    text: String,
}

impl Cell {
    fn words(heading: &'static str, words: &str) -> Self {
        let mut text = String::new();
        for character in words.chars() {
            if r"\|*<`[".contains(character) {
                text.push('\\');
            }
            text.push(if character.is_control() { ' ' } else { character });
        }
        Self { heading, rule: "---", text }
    }

    fn figure(heading: &'static str, figure: Option<f64>, decimals: usize) -> Self {
        let text = figure.map_or_else(String::new, |figure| format!("{figure:.decimals$}"));
        Self { heading, rule: "--:", text }
    }

    /// With three significant digits.
    fn time(heading: &'static str, seconds: Option<f64>) -> Self {
        let decimals = seconds.map_or(0.0, |seconds| 2.0 - seconds.log10().floor());
        Self::figure(heading, seconds, decimals.clamp(0.0, 9.0) as usize)
    }
}

/// Leaves out each column that is empty in all rows.
fn table(rows: &[Vec<Cell>]) -> String {
    let is_filled = |column: &usize| rows.iter().any(|row| !row[*column].text.is_empty());
    let columns: Vec<usize> = (0..rows[0].len()).filter(is_filled).collect();
    let line = |row: &[Cell], pick: fn(&Cell) -> &str| {
        let cells: Vec<_> = columns.iter().map(|&column| pick(&row[column])).collect();
        format!("| {} |\n", cells.join(" | "))
    };
    let mut text = line(&rows[0], |cell| cell.heading) + &line(&rows[0], |cell| cell.rule);
    for row in rows {
        text += &line(row, |cell| &cell.text);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::results::tests::{comparison, peer};

    #[test]
    fn time_is_against_the_fastest_peer_and_memory_against_the_leanest() {
        let peers = vec![peer("lean", 1.0, 10.0, 400.0), peer("fast", 0.01, 0.02, 600.0)];
        let expected = r"
### Steps

| Work | Setting | Against | Time (s) | Its time (s) | Ratio | 95% from | 95% to | Target | Turns | Peak (MiB) | Leanest other (MiB) | Memory ratio |
| --- | --- | --- | --: | --: | --: | --: | --: | --: | --: | --: | --: | --: |
| a\|b | single | fast | 0.0100 | 0.0200 | 0.50 | 0.45 | 0.55 | 0.85 | 6 | 300 | 400 | 0.75 |

Each peer:

| Work | Setting | Peer | Its time (s) | Ratio | 95% from | 95% to | Its peak (MiB) |
| --- | --- | --- | --: | --: | --: | --: | --: |
| a\|b | single | lean | 10.0 | 0.10 | 0.09 | 0.11 | 400 |
| a\|b | single | fast | 0.0200 | 0.50 | 0.45 | 0.55 | 600 |
";
        assert_eq!(tables(&[comparison("a|b", peers)]), expected);
    }

    #[test]
    fn without_peers_only_our_own_figures_are_shown() {
        let text = tables(&[comparison("gpt2", Vec::new())]);
        assert!(text.ends_with("| --: | --: |\n| gpt2 | single | 1.00 | 300 |\n"), "{text}");
    }
}
