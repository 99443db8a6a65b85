//! Tokenizing text piece by piece, in bounded memory.

use std::io::{self, BufWriter, Write};

use meshloom_hub::Tokenizer;
use tempfile::SpooledTempFile;

use super::Tokens;
use super::files::LONGEST_RECORD;
use super::packing::Packing;
use crate::{Error, Result};

/// A long document is tokenized in pieces of about so many bytes. The tokenizer needs many times
/// the memory of its input.
const PIECE_BYTES: usize = 1 << 16;

/// More bytes of ids than this go to a temporary file.
const BYTES_IN_MEMORY: usize = 64 << 20;

/// Turns text into one stream of ids, stored as narrowly as the vocabulary allows.
pub(super) struct TokenWriter<'a> {
    spool: BufWriter<SpooledTempFile>,
    packing: Packing,
    /// The ids so far.
    pub(super) len: usize,
    name: String,
    vocabulary: usize,
    tokenizer: &'a Tokenizer,
    /// Text that is not tokenized yet, after `context` bytes that are.
    waiting: String,
    context: usize,
}

impl<'a> TokenWriter<'a> {
    pub(super) fn new(name: String, vocabulary: usize, tokenizer: &'a Tokenizer) -> Self {
        Self {
            spool: BufWriter::new(SpooledTempFile::new(BYTES_IN_MEMORY)),
            packing: Packing::plain(if vocabulary <= 1 << 16 { 2 } else { 4 }),
            len: 0,
            name,
            vocabulary,
            tokenizer,
            waiting: String::new(),
            context: 0,
        }
    }

    pub(super) fn finish(self) -> Result<Tokens> {
        let spool = self.spool.into_inner().map_err(|error| no_room(error.into_error()))?;
        Tokens::of_spool(self.name, spool.into_inner(), self.packing, self.vocabulary)
            .map_err(no_room)
    }

    /// Adds a whole text.
    pub(super) fn document(&mut self, mut text: &str) -> Result<()> {
        while !text.is_empty() {
            let (piece, rest) = text.split_at(text.ceil_char_boundary(PIECE_BYTES));
            self.feed(piece)?;
            text = rest;
        }
        self.flush()
    }

    /// Adds a piece of a text, which must end with a [`flush`](Self::flush).
    pub(super) fn feed(&mut self, piece: &str) -> Result<()> {
        if let Some(cut) = last_word_end(piece) {
            self.waiting += &piece[..cut];
            let last_letter = self.waiting.chars().next_back();
            self.flush()?;
            // Some tokenizers treat the start of a string specially, so a letter goes before it.
            self.waiting.extend(last_letter);
            self.context = self.waiting.len();
            self.waiting += &piece[cut..];
        } else if self.waiting.len() < LONGEST_RECORD {
            self.waiting += piece;
        } else {
            return Err(Error::file(
                self.name.as_ref(),
                format!("no word ends in {LONGEST_RECORD} bytes"),
            ));
        }
        Ok(())
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        let text = std::mem::take(&mut self.waiting);
        let context = std::mem::take(&mut self.context);
        let done = self.tokenizer.encode(&text[..context])?.len();
        self.append(self.tokenizer.encode(&text)?.get(done..).unwrap_or_default())
    }

    pub(super) fn append(&mut self, ids: &[u32]) -> Result<()> {
        for &id in ids {
            if id as usize >= self.vocabulary {
                let data = self.name.clone();
                let index = self.len;
                return Err(Error::TokenRange {
                    data,
                    index,
                    id: id.into(),
                    vocabulary: self.vocabulary,
                });
            }
            self.spool.write_all(&id.to_le_bytes()[..self.packing.width]).map_err(no_room)?;
            self.len += 1;
        }
        Ok(())
    }
}

fn no_room(error: io::Error) -> Error {
    let cause = format!("the tokens cannot be kept here, and TMPDIR names another folder: {error}");
    meshloom_checkpoint::Error::Write { path: std::env::temp_dir(), cause }.into()
}

/// The last place between a letter or digit and white space, which no token spans.
fn last_word_end(text: &str) -> Option<usize> {
    let ends_word = |&at: &usize| text[..at].ends_with(char::is_alphanumeric);
    text.rmatch_indices([' ', '\n', '，', '。']).map(|(at, _)| at).find(ends_word)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Vocabulary;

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
