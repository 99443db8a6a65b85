//! Tokenizing text and JSON Lines piece by piece, in bounded memory.

use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use meshloom_hub::{TextReader, Tokenizer};
use serde_json::Value;

use super::Vocabulary;
use super::npy::Packing;
use crate::{Error, Result};

/// The longest line of a JSON Lines file, and the longest run of text without the end of a word.
const LONGEST_RUN: usize = 64 << 20;

/// A long document is tokenized in pieces of about so many bytes. The tokenizer needs many times
/// the memory of its input.
const PIECE_BYTES: usize = 1 << 16;

/// Tokenizes a text file as if it were one string.
pub(super) fn text(path: &Path, vocabulary: &Vocabulary) -> Result<Packer> {
    let mut packer = Packer::new(&path.display().to_string(), vocabulary)?;
    for_each_piece(path, |piece| packer.feed(piece))?;
    packer.flush()?;
    Ok(packer)
}

/// Tokenizes the `text` of each line, with the end-of-text token after it.
pub(super) fn json_lines(path: &Path, vocabulary: &Vocabulary) -> Result<Packer> {
    let mut packer = Packer::new(&path.display().to_string(), vocabulary)?;
    let mut record = String::new();
    let mut line = 1;
    for_each_piece(path, |piece| {
        for part in piece.split_inclusive('\n') {
            let refuse = |cause| Error::Line { path: path.into(), line, cause };
            record += part;
            if record.len() > LONGEST_RUN {
                return Err(refuse(format!("it is longer than {LONGEST_RUN} bytes")));
            }
            if part.ends_with('\n') {
                if !record.trim().is_empty() {
                    packer.document(&text_field(&record).map_err(refuse)?)?;
                    packer.append(vocabulary.end_of_text.as_slice())?;
                }
                record.clear();
                line += 1;
            }
        }
        Ok(())
    })?;
    Ok(packer)
}

fn text_field(record: &str) -> Result<String, String> {
    let mut fields = match serde_json::from_str(record.trim_end()) {
        Ok(Value::Object(fields)) => fields,
        Ok(_) => return Err("each line must be an object with a `text` field".into()),
        Err(error) => return Err(format!("it is not JSON: {error}").replace("line 1 ", "")),
    };
    match fields.remove("text") {
        Some(Value::String(text)) => Ok(text),
        Some(_) => Err("its `text` is not a string".into()),
        None => {
            let names: Vec<_> = fields.keys().take(8).map(|name| format!("`{name}`")).collect();
            Err(format!("it has no `text` field among [{}]", names.join(", ")))
        }
    }
}

fn for_each_piece(path: &Path, mut take: impl FnMut(&str) -> Result<()>) -> Result<()> {
    let mut reader = TextReader::open(path)?;
    let style =
        ProgressStyle::with_template("tokenizing {wide_bar} {bytes}/{total_bytes} {eta} left");
    let bar = ProgressBar::new(path.metadata().map_or(0, |file| file.len()))
        .with_style(style.expect("the template is valid"));
    while let Some(piece) = reader.next_piece()? {
        take(&piece)?;
        bar.set_position(reader.bytes_read());
    }
    Ok(())
}

/// Turns text into ids, stored as narrowly as the vocabulary allows.
pub(super) struct Packer {
    pub(super) bytes: Vec<u8>,
    pub(super) packing: Packing,
    name: String,
    vocabulary: usize,
    tokenizer: Tokenizer,
    /// Text that is not tokenized yet, after `context` bytes that are.
    waiting: String,
    context: usize,
}

impl Packer {
    pub(super) fn new(name: &str, vocabulary: &Vocabulary) -> Result<Self> {
        Ok(Self {
            bytes: Vec::new(),
            packing: Packing::plain(if vocabulary.size <= 1 << 16 { 2 } else { 4 }),
            name: name.into(),
            vocabulary: vocabulary.size,
            tokenizer: (vocabulary.tokenizer)()?,
            waiting: String::new(),
            context: 0,
        })
    }

    pub(super) fn document(&mut self, mut text: &str) -> Result<()> {
        while !text.is_empty() {
            let (piece, rest) = text.split_at(text.ceil_char_boundary(PIECE_BYTES));
            self.feed(piece)?;
            text = rest;
        }
        self.flush()
    }

    fn feed(&mut self, piece: &str) -> Result<()> {
        if let Some(cut) = last_word_end(piece) {
            self.waiting += &piece[..cut];
            let last_letter = self.waiting.chars().next_back();
            self.flush()?;
            // Some tokenizers treat the start of a string specially, so a letter goes before it.
            self.waiting.extend(last_letter);
            self.context = self.waiting.len();
            self.waiting += &piece[cut..];
        } else if self.waiting.len() < LONGEST_RUN {
            self.waiting += piece;
        } else {
            return Err(Error::file(
                self.name.as_ref(),
                format!("no word ends in {LONGEST_RUN} bytes"),
            ));
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let text = std::mem::take(&mut self.waiting);
        let context = std::mem::take(&mut self.context);
        let done = self.tokenizer.encode(&text[..context])?.len();
        self.append(self.tokenizer.encode(&text)?.get(done..).unwrap_or_default())
    }

    fn append(&mut self, ids: &[u32]) -> Result<()> {
        for &id in ids {
            if id as usize >= self.vocabulary {
                let data = self.name.clone();
                let index = self.bytes.len() / self.packing.width;
                return Err(Error::TokenRange {
                    data,
                    index,
                    id: id.into(),
                    vocabulary: self.vocabulary,
                });
            }
            self.bytes.extend(&id.to_le_bytes()[..self.packing.width]);
        }
        Ok(())
    }
}

/// The last place between a letter or digit and white space, which no token spans.
fn last_word_end(text: &str) -> Option<usize> {
    let ends_word = |&at: &usize| text[..at].ends_with(char::is_alphanumeric);
    text.rmatch_indices([' ', '\n', '，', '。']).map(|(at, _)| at).find(ends_word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_give_the_tokens_of_the_whole_string() {
        // Like Llama 2's, this tokenizer puts a space before every string.
        let json = r#"{"normalizer": {"type": "Prepend", "prepend": " "}, "model": {"type": "BPE",
            "vocab": {" ": 0, "a": 1, "b": 2, "ab": 3, " ab": 4}, "merges": [["a", "b"], [" ", "ab"]]}}"#;
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, json).unwrap();
        let tokenizer = || Tokenizer::read(file.path());
        let vocabulary = Vocabulary { size: 5, end_of_text: None, tokenizer: &tokenizer };
        let text = "ab  abab ba ".repeat(20_000);
        let pieces = crate::data::Tokens::of_text("text", &text, &vocabulary).unwrap();
        let whole = tokenizer().unwrap().encode(&text).unwrap();
        assert!(
            pieces.read(0..usize::MAX).unwrap().into_iter().eq(whole.iter().map(|&id| id as i32))
        );
    }
}
