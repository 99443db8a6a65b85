//! What the benchmark found, and the file of JSON lines that gathers it over several runs.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::statistics::{Estimate, median};

/// Meshloom against its references on one piece of work: a row of a table, and a bar of the chart.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Comparison {
    pub subject: Subject,
    /// Of Meshloom's runs beside all the references.
    pub figures: Figures,
    pub references: Vec<Reference>,
}

/// What was compared.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Subject {
    /// The value of `--only` that runs it.
    pub part: String,
    /// The heading of its table.
    pub title: String,
    /// The model or the program.
    pub work: String,
    /// Such as the layout and the batch.
    pub setting: String,
    /// The ratio of times that Meshloom aims to stay within.
    pub target: Option<f64>,
    /// The reference is a limit of the machine, so the inverse ratio is the share that is reached.
    pub is_limit: bool,
}

/// What is known of one program. Each is a median over its runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Figures {
    pub seconds: f64,
    pub first_step_seconds: Option<f64>,
    pub compile_seconds: Option<f64>,
    pub peak_mib: Option<f64>,
}

/// A program that Meshloom took turns with: a peer, Meshloom in another setting, or a probe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Reference {
    pub name: String,
    pub figures: Figures,
    /// Meshloom's median step in the turns with this program.
    pub our_seconds: f64,
    /// Meshloom's time over this program's, turn by turn.
    pub ratio: Estimate,
}

impl Reference {
    /// `ours` and `theirs` are the times of the same turns.
    pub(super) fn new(name: &str, figures: Figures, ours: &[f64], theirs: &[f64]) -> Self {
        let our_seconds = median(ours.iter().copied());
        Self { name: name.into(), figures, our_seconds, ratio: Estimate::of_ratios(ours, theirs) }
    }
}

impl Comparison {
    /// References may have run minutes apart, so their ratios rank them, and not their times.
    pub(super) fn fastest(&self) -> Option<&Reference> {
        self.references.iter().max_by(|a, b| a.ratio.median.total_cmp(&b.ratio.median))
    }

    /// The peak memory of the leanest reference.
    pub(super) fn least_peak_mib(&self) -> Option<f64> {
        let peaks = self.references.iter().filter_map(|reference| reference.figures.peak_mib);
        peaks.min_by(f64::total_cmp)
    }
}

/// The comparisons of each title, in the order in which the titles first appear.
pub(super) fn by_title(comparisons: &[Comparison]) -> Vec<Vec<&Comparison>> {
    let mut groups: Vec<Vec<&Comparison>> = Vec::new();
    for comparison in comparisons {
        match groups.iter_mut().find(|group| group[0].subject.title == comparison.subject.title) {
            Some(group) => group.push(comparison),
            None => groups.push(vec![comparison]),
        }
    }
    groups
}

pub(super) fn append(path: &Path, comparison: &Comparison) -> Result<()> {
    Ok(writeln!(open(path)?, "{}", serde_json::to_string(comparison)?)?)
}

/// Opens the file for appending, and makes it if need be.
pub(super) fn open(path: &Path) -> Result<File> {
    let file = File::options().create(true).append(true).open(path);
    file.with_context(|| format!("cannot write {}", path.display()))
}

/// A later comparison of the same subject takes the place of an earlier one.
pub(super) fn read(path: &Path) -> Result<Vec<Comparison>> {
    let name = path.display();
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {name}"))?;
    let mut comparisons: Vec<Comparison> = Vec::new();
    for (index, line) in text.lines().enumerate() {
        if line.trim().is_empty() {
            continue;
        }
        let new: Comparison =
            serde_json::from_str(line).with_context(|| format!("{name}:{}", index + 1))?;
        match comparisons.iter_mut().find(|old| old.subject == new.subject) {
            Some(old) => *old = new,
            None => comparisons.push(new),
        }
    }
    Ok(comparisons)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// A peer whose six turns took `seconds` each, beside Meshloom's of 0.9 to 1.1 times `ours`.
    pub(in crate::bench) fn peer(name: &str, ours: f64, seconds: f64, peak_mib: f64) -> Reference {
        let figures = Figures { seconds, peak_mib: Some(peak_mib), ..Figures::default() };
        let ours = [0.9, 1.0, 1.0, 1.0, 1.0, 1.1].map(|factor| factor * ours);
        Reference::new(name, figures, &ours, &[seconds; 6])
    }

    pub(in crate::bench) fn comparison(work: &str, references: Vec<Reference>) -> Comparison {
        let subject = Subject {
            title: "Steps".into(),
            work: work.into(),
            setting: "single".into(),
            target: Some(0.85),
            ..Subject::default()
        };
        let figures = Figures { seconds: 1.0, peak_mib: Some(300.0), ..Figures::default() };
        Comparison { subject, figures, references }
    }

    #[test]
    fn a_peer_that_met_a_slow_machine_can_be_the_fastest() {
        let peers = vec![peer("lucky", 1.0, 2.0, 400.0), peer("unlucky", 3.0, 4.0, 600.0)];
        let comparison = comparison("gpt2", peers);
        assert_eq!(comparison.fastest().unwrap().name, "unlucky");
        assert_eq!(comparison.least_peak_mib(), Some(400.0));
    }

    #[test]
    fn a_file_keeps_the_latest_result_of_each_subject_in_its_first_place() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("results.jsonl");
        let old = comparison("gpt2", Vec::new());
        let other = comparison("llama", Vec::new());
        let mut new = old.clone();
        new.figures.seconds = 0.5;
        for comparison in [&old, &other, &new] {
            append(&path, comparison).unwrap();
        }
        assert_eq!(read(&path).unwrap(), [new, other]);

        writeln!(open(&path).unwrap(), "{{").unwrap();
        assert!(read(&path).unwrap_err().to_string().ends_with("results.jsonl:4"));
    }
}
