//! What a run has read, for its user to check before the first step.

use std::fmt;
use std::path::PathBuf;

use indicatif::HumanCount;
use meshloom_hub::Tokenizer;

use super::{Row, Rows};
use crate::Result;

/// The most files that are named, and the most tokens of a row that are shown.
const NAMED_FILES: usize = 3;
const SHOWN_TOKENS: usize = 256;

/// The data of a run. It prints as a few lines.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DataSummary {
    /// What messages call the data.
    pub name: String,
    /// The files, in the order in which they were read.
    pub files: Vec<PathBuf>,
    /// The records in them. Plain text and ids have none.
    pub records: usize,
    /// The tokens, held-out ones included.
    pub tokens: usize,
    /// Those of them that count as targets, which leaves out prompts.
    pub counted_tokens: usize,
    /// The rows to train on.
    pub rows: usize,
    /// How often the run goes through them.
    pub epochs: f64,
    /// The start of the first row, with `⟦` and `⟧` around what counts.
    pub first_row: String,
}

impl DataSummary {
    /// There is none of synthetic data. Without a `tokenizer`, the row is shown as ids.
    pub(crate) fn of(
        rows: &Rows,
        epochs: f64,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<Option<Self>> {
        let corpus = &rows.corpus;
        if corpus.tokens.is_synthetic() {
            return Ok(None);
        }
        Ok(Some(Self {
            name: corpus.tokens.name().into(),
            files: corpus.files.clone(),
            records: corpus.tally.records,
            tokens: corpus.tokens.len(),
            counted_tokens: corpus.tokens.len() - corpus.uncounted_tokens(),
            rows: rows.len(),
            epochs,
            first_row: marked(&rows.row(0)?, tokenizer)?,
        }))
    }
}

impl fmt::Display for DataSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |number: usize| HumanCount(number as u64);
        let named = self.files.iter().take(NAMED_FILES).map(|file| file.display().to_string());
        let named = named.collect::<Vec<_>>().join(", ");
        match self.files.len() {
            0 => write!(f, "Read {}: ", self.name)?,
            1..=NAMED_FILES => write!(f, "Read {named}: ")?,
            files => write!(f, "Read {named} and {} more files: ", files - NAMED_FILES)?,
        }
        if self.records > 0 {
            write!(f, "{} records, ", count(self.records))?;
        }
        let share = 100.0 * self.counted_tokens as f64 / self.tokens as f64;
        writeln!(f, "{} tokens, of which {share:.0}% count", count(self.tokens))?;
        writeln!(f, "The run takes {:.2} epochs of {} rows", self.epochs, count(self.rows))?;
        write!(f, "The first row, with what counts in ⟦ ⟧:\n  {}", self.first_row)
    }
}

/// The text of a row on one line.
fn marked(row: &Row, tokenizer: Option<&Tokenizer>) -> Result<String> {
    // An input counts if the place before it has it as a target. A text's last token is no input.
    let mut tokens: Vec<(u32, bool)> = Vec::new();
    for place in 0..row.inputs.len().min(SHOWN_TOKENS) {
        let follows = row.positions[place] > 0;
        tokens.push((row.inputs[place] as u32, follows && row.targets[place - 1] >= 0));
        let is_last = row.positions.get(place + 1).is_none_or(|&next| next == 0);
        if is_last && let Ok(target) = u32::try_from(row.targets[place]) {
            tokens.push((target, true));
        }
    }

    let mut line = String::new();
    let mut before = Vec::new();
    for run in tokens.chunk_by(|(_, a), (_, b)| a == b) {
        let ids: Vec<u32> = run.iter().map(|&(id, _)| id).collect();
        let text = match tokenizer {
            Some(tokenizer) => tokenizer.decode_after(&before, &ids)?,
            None => ids.iter().map(|id| format!(" {id}")).collect(),
        };
        let (_, counts) = run[0];
        line.extend(counts.then_some('⟦'));
        // A terminal would obey control characters.
        for letter in text.chars() {
            if letter.is_control() { line.extend(letter.escape_debug()) } else { line.push(letter) }
        }
        line.extend(counts.then_some('⟧'));
        before.extend(ids);
    }
    line.extend((row.inputs.len() > SHOWN_TOKENS).then_some('…'));
    Ok(line)
}
