//! A bar chart of the ratios with their intervals, in SVG.

use super::results::{Comparison, by_title};
use super::statistics::Estimate;

// The background is clear, and each colour has a contrast of 3.5 or more with white and with black.
const TEXT: &str = "#757d87";
const MET: &str = "#2f81e0";
const MISSED: &str = "#d1691c";

// In pixels.
const WIDTH: f64 = 700.0;
const ROW: f64 = 20.0;
const BARS_LEFT: f64 = 290.0;
const BARS_WIDTH: f64 = 350.0;

/// A longer label would not fit left of the bars.
const LABEL_CHARACTERS: usize = 40;
/// The axis ends here at the latest, so that one outlier does not flatten all other bars.
const LONGEST_AXIS: f64 = 2.5;
/// The distance between the axis's labels.
const TICK: f64 = 0.5;

/// A bar for each comparison that has a reference, under its title.
pub(super) fn draw(comparisons: &[Comparison]) -> String {
    let mut comparisons = comparisons.to_vec();
    comparisons.retain(|comparison| !comparison.references.is_empty());
    let mut chart = Chart { axis_end: axis_end(&comparisons), y: 0.0, body: String::new() };
    for group in by_title(&comparisons) {
        chart.title(&group[0].subject.title);
        for comparison in group {
            chart.row(comparison);
        }
    }
    chart.axis();
    let Chart { y: height, body, .. } = chart;
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         viewBox='0 0 {WIDTH} {height}' role='img' font-family='system-ui, sans-serif' \
         font-size='12' fill='{TEXT}'>\n\
         <title>Meshloom's time over that of each reference; shorter is faster</title>\n\
         {body}</svg>\n"
    )
}

fn axis_end(comparisons: &[Comparison]) -> f64 {
    let mut longest: f64 = 1.0;
    for fastest in comparisons.iter().filter_map(Comparison::fastest) {
        let Estimate { median, interval, .. } = fastest.ratio;
        longest = longest.max(interval.map_or(median, |interval| interval.high));
    }
    ((longest / TICK).ceil() * TICK).min(LONGEST_AXIS)
}

struct Chart {
    axis_end: f64,
    /// Where the next row starts.
    y: f64,
    body: String,
}

impl Chart {
    fn title(&mut self, title: &str) {
        self.y += ROW / 4.0;
        self.text(0.0, "font-weight='600' font-size='13'", title);
        self.y += ROW;
    }

    fn row(&mut self, comparison: &Comparison) {
        let Some(fastest) = comparison.fastest() else { return };
        let Estimate { median, interval, .. } = fastest.ratio;
        let target = comparison.subject.target;
        let middle = self.y + ROW / 2.0;
        self.text(BARS_LEFT - 8.0, "text-anchor='end'", &label(comparison));
        for ratio in self.ticks() {
            let opacity = if ratio == 1.0 { 0.9 } else { 0.2 };
            let line = format!("M{:.1} {}v{ROW}", self.x(ratio), self.y);
            self.body += &format!("<path d='{line}' stroke='{TEXT}' opacity='{opacity}'/>\n");
        }

        let colour = if target.is_some_and(|target| median > target) { MISSED } else { MET };
        // A bar that runs off the axis ends in a point.
        let end = if median > self.axis_end { "l7 6l-7 6" } else { "v12" };
        let bar = format!("M{BARS_LEFT} {}H{:.1}{end}H{BARS_LEFT}z", middle - 6.0, self.x(median));
        self.body += &format!("<path d='{bar}' fill='{colour}' opacity='0.55'/>\n");
        if let Some(interval) = interval.filter(|interval| interval.low < self.axis_end) {
            let (low, high) = (self.x(interval.low), self.x(interval.high));
            let whisker = format!("M{low:.1} {}v8m0 -4H{high:.1}m0 -4v8", middle - 4.0);
            self.body +=
                &format!("<path d='{whisker}' fill='none' stroke='{colour}' stroke-width='2'/>\n");
        }
        if let Some(target) = target.filter(|&target| target <= self.axis_end) {
            let marker = format!("M{:.1} {}l-4 -6h8z", self.x(target), middle - 3.0);
            self.body += &format!("<path d='{marker}'/>\n");
        }
        let style = format!("text-anchor='end' font-weight='600' fill='{colour}'");
        self.text(WIDTH - 4.0, &style, &format!("{median:.2}"));
        self.y += ROW;
    }

    fn axis(&mut self) {
        for ratio in self.ticks() {
            self.text(self.x(ratio), "text-anchor='middle'", &ratio.to_string());
        }
        self.y += ROW;
        let legend = "Ratio of times with its 95% interval; shorter is faster. \
                      ▼ is the target, and orange misses it.";
        self.text(WIDTH - 4.0, "text-anchor='end'", legend);
        self.y += ROW;
    }

    fn ticks(&self) -> Vec<f64> {
        (0..=(self.axis_end / TICK) as u32).map(|tick| f64::from(tick) * TICK).collect()
    }

    fn x(&self, ratio: f64) -> f64 {
        BARS_LEFT + BARS_WIDTH * ratio.min(self.axis_end) / self.axis_end
    }

    /// Writes `text` in the current row.
    fn text(&mut self, x: f64, style: &str, text: &str) {
        let baseline = self.y + ROW / 2.0 + 4.0;
        self.body += &format!("<text x='{x:.1}' y='{baseline}' {style}>{}</text>\n", escape(text));
    }
}

/// The work without its owner or folder, and the setting.
fn label(comparison: &Comparison) -> String {
    let work = comparison.subject.work.trim_end_matches('/');
    let mut label = work.rsplit('/').next().unwrap_or(work).to_owned();
    if !comparison.subject.setting.is_empty() {
        label += &format!(", {}", comparison.subject.setting);
    }
    if label.chars().count() > LABEL_CHARACTERS {
        label = label.chars().take(LABEL_CHARACTERS - 1).chain(['…']).collect();
    }
    label
}

fn escape(text: &str) -> String {
    let text = text.replace(char::is_control, " ");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::results::tests::{comparison, peer};

    #[test]
    fn names_are_escaped() {
        let svg = draw(&[comparison("owner/<b>R&D\u{1}", vec![peer("jax", 1.0, 2.0, 1.0)])]);
        assert!(svg.contains(">&lt;b&gt;R&amp;D , single</text>"), "{svg}");
    }

    #[test]
    fn a_bar_has_the_length_of_its_ratio_and_an_outlier_is_cut() {
        let fast = comparison("fast", vec![peer("jax", 1.0, 2.0, 1.0)]);
        let slow = comparison("slow", vec![peer("jax", 300.0, 1.0, 1.0)]);
        let svg = draw(&[fast, slow, comparison("alone", Vec::new())]);
        // The axis has 350 pixels from 290 for ratios up to 2.5.
        assert!(svg.contains(&format!("H360.0v12H290z' fill='{MET}'")), "{svg}");
        assert!(svg.contains("M353.0 ") && svg.contains("H367.0m0"), "{svg}");
        assert!(svg.contains(&format!("H640.0l7 6l-7 6H290z' fill='{MISSED}'")), "{svg}");
        assert!(svg.contains(">300.00<") && !svg.contains("alone"), "{svg}");
    }
}
