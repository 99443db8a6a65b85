//! A plan for people.

use std::fmt;

use meshloom_autoshard::Candidate;
use meshloom_pipeline::Durations;

use super::Plan;

/// The most rows that a table of collectives or candidates has.
const MOST_ROWS: usize = 16;

/// A number of bytes in binary units, such as `1.50 GiB`.
pub fn human_bytes(bytes: f64) -> String {
    let units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
    match ((bytes.max(1.0).log2() / 10.0) as usize).min(units.len() - 1) {
        0 => format!("{bytes:.0} B"),
        step => format!("{:.2} {}", bytes / 1024f64.powi(step as i32), units[step]),
    }
}

impl Plan {
    /// The headline figures, each with its label.
    pub fn summary(&self) -> Vec<(&'static str, String)> {
        let (estimate, lowered) = (&self.estimate, &self.lowered);
        let (peak, inputs) =
            (human_bytes(estimate.peak_bytes as f64), human_bytes(estimate.input_bytes as f64));
        let mut rows = vec![
            ("Mesh", format!("{} on {}", lowered.mesh.shape(), self.target.name)),
            ("Estimated step", seconds(estimate.seconds)),
            ("Peak memory a device", format!("{peak}, of which {inputs} are inputs and state")),
            ("Sent by a device", human_bytes(estimate.bytes_sent)),
            ("FLOPs a device", format!("{:.3e}", estimate.flops)),
        ];
        if let Some(timetable) = &lowered.timetable {
            let (stages, microbatches) = (timetable.stages(), timetable.microbatches());
            let bubble = 100.0 * timetable.simulate(Durations::default()).bubble;
            rows.push(match stages {
                1 => ("Microbatches", microbatches.to_string()),
                _ => ("Pipeline", format!("{stages} stages, {microbatches} microbatches, {bubble:.0}% bubble; cut after {}", lowered.cuts.join(", "))),
            });
        }
        if let Some(memory) = self.target.memory.filter(|&memory| estimate.peak_bytes > memory) {
            rows.push((
                "Warning",
                format!("this does not fit in a device's {}", human_bytes(memory as f64)),
            ));
        }
        rows
    }

    /// For each candidate of the search: what it is, its time, its memory, and why it won or lost.
    pub fn comparison(&self) -> Vec<[String; 4]> {
        let row = |(place, own): (usize, &Candidate)| {
            let mut name = own.mesh.to_string();
            name.extend(own.stage_axis.as_ref().map(|axis| format!(", stages along {axis}")));
            name.extend(
                (own.microbatches > 1).then(|| format!(", {} microbatches", own.microbatches)),
            );
            name.extend(own.remat.then_some(", recomputed"));
            let verdict = match (place, own.fits) {
                (0, true) => "chosen: the fastest that fits".into(),
                (0, false) => "chosen: the leanest, since none fits".into(),
                (_, false) => "needs too much memory".into(),
                _ => format!("{:.2} times as long", own.seconds / self.candidates[0].seconds),
            };
            let about = if own.compiled { "" } else { "~" };
            [
                name,
                format!("{about}{}", seconds(own.seconds)),
                format!("{about}{}", human_bytes(own.peak_bytes as f64)),
                verdict,
            ]
        };
        self.candidates.iter().enumerate().take(MOST_ROWS).map(row).collect()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.summary()
            .iter()
            .try_for_each(|(label, value)| writeln!(f, "{label:<22}{}", plain(value)))?;
        let tensors = self.tensor_groups().into_iter().map(|(name, members)| {
            let (first, bytes) =
                (members[0], members.iter().map(|own| own.shard_bytes as f64).sum());
            [
                name,
                members.len().to_string(),
                first.ty.to_string(),
                first.placement.spec().to_string(),
                human_bytes(bytes),
            ]
        });
        table(f, ["Tensor", "Count", "Type", "Layout", "Shards' size"], tensors.collect())?;
        let groups = self.collective_groups();
        let collectives = groups.iter().take(MOST_ROWS).map(|own| {
            [
                own.kind.clone(),
                own.axes.join(","),
                own.runs.to_string(),
                human_bytes(own.bytes),
                own.source.clone(),
                own.reason.clone(),
            ]
        });
        table(
            f,
            ["Collective", "Axes", "Runs", "Sent", "Source", "Reason"],
            collectives.collect(),
        )?;
        if let Some(rest @ [_, ..]) = groups.get(MOST_ROWS..) {
            writeln!(
                f,
                "and {} more, which send {}",
                rest.len(),
                human_bytes(rest.iter().map(|own| own.bytes).sum())
            )?;
        }
        table(f, ["Candidate", "Step", "Memory", "Verdict"], self.comparison())
    }
}

fn seconds(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{seconds:.2} s"),
        1e-3.. => format!("{:.2} ms", seconds * 1e3),
        _ => format!("{:.2} µs", seconds * 1e6),
    }
}

/// Names come from users' files, and must not steer the terminal.
fn plain(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

fn table<const N: usize>(
    f: &mut fmt::Formatter<'_>,
    header: [&str; N],
    mut rows: Vec<[String; N]>,
) -> fmt::Result {
    if rows.is_empty() {
        return Ok(());
    }
    rows.insert(0, header.map(String::from));
    let widths: [_; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    writeln!(f)?;
    rows.iter().try_for_each(|row| {
        let cells =
            row.iter().zip(widths).map(|(cell, width)| format!("{:<width$}  ", plain(cell)));
        writeln!(f, "{}", cells.collect::<String>().trim_end())
    })
}
