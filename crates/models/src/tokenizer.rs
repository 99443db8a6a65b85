//! Text to token ids and back.

use std::path::Path;

use serde_json::{Map, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::{Config, Error, Result, TextReader};

/// A model's tokenizer. It neither pads nor truncates.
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

    /// Applies a `tokenizer_config.json`. In transformers 5, the class `GPT2Tokenizer` always splits
    /// words as GPT-2 does, whatever `tokenizer.json` says.
    pub(crate) fn configured(mut self, config: &Config) -> Result<Self> {
        let class = config.or("tokenizer_class", String::new())?;
        if let Some(tokenizer) = self.0.as_mut().filter(|_| class.starts_with("GPT2Tokenizer")) {
            tokenizer.with_pre_tokenizer(Some(ByteLevel::new(
                config.or("add_prefix_space", false)?,
                true,
                true,
            )));
        }
        Ok(self)
    }

    /// The tokenizer whose 256 tokens are the bytes of UTF-8.
    pub fn bytes() -> Self {
        Self(None)
    }

    /// The `tokenizer.json` that gives the ids of [`bytes`](Self::bytes).
    pub(crate) fn bytes_json() -> String {
        // Byte-level files spell each byte as a printable letter, the unprintable ones from U+0100.
        let mut stand_ins = '\u{100}'..;
        let mut letter = |byte: u8| match byte {
            b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
            _ => stand_ins.next().unwrap_or_default(),
        };
        let vocab: Map<_, _> =
            (0..=u8::MAX).map(|byte| (letter(byte).into(), byte.into())).collect();
        let level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false });
        let model = json!({ "type": "BPE", "vocab": vocab, "merges": [] });
        json!({ "version": "1.0", "added_tokens": [], "pre_tokenizer": level, "decoder": level, "model": model }).to_string()
    }

    /// The ids of a prompt: `text` with the special tokens that the model expects around it.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let Some(tokenizer) = &self.0 else { return self.encode(text) };
        Ok(tokenizer.encode_fast(text, true).map_err(failed)?.get_ids().to_vec())
    }

    /// The ids of `text`, without special tokens.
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
