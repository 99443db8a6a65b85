//! Text to token ids and back.

use std::path::Path;

use crate::{Error, Result, TextReader};

/// A model's tokenizer. It adds no special tokens, and neither pads nor truncates.
pub struct Tokenizer(Option<tokenizers::Tokenizer>);

impl Tokenizer {
    /// Reads a `tokenizer.json`.
    pub fn read(path: &Path) -> Result<Self> {
        let json = TextReader::read_all(path, 1 << 30)?;
        let mut tokenizer: tokenizers::Tokenizer =
            json.parse().map_err(|e| Error::file(path, e))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(failed)?;
        Ok(Self(Some(tokenizer)))
    }

    /// The tokenizer whose 256 tokens are the bytes of UTF-8.
    pub fn bytes() -> Self {
        Self(None)
    }

    /// The ids of `text`.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let Some(tokenizer) = &self.0 else { return Ok(text.bytes().map(u32::from).collect()) };
        Ok(tokenizer.encode_fast(text, false).map_err(failed)?.get_ids().to_vec())
    }

    /// The text of `ids`.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let Some(tokenizer) = &self.0 else {
            let bytes: Vec<_> = ids.iter().map(|&id| u8::try_from(id).unwrap_or(b'?')).collect();
            return Ok(String::from_utf8_lossy(&bytes).into());
        };
        tokenizer.decode(ids, false).map_err(failed)
    }
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Tokenizer(error.to_string())
}
