//! Text to token ids and back.

use std::path::Path;

use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::{Config, Error, Repo, Result, TextReader};

/// A model's tokenizer. It neither pads nor truncates.
pub struct Tokenizer(Option<tokenizers::Tokenizer>);

impl Repo {
    /// The model's `tokenizer.json`, as transformers uses it.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let tokenizer = Tokenizer::read(&self.get("tokenizer.json")?)?;
        match self.find("tokenizer_config.json")? {
            Some(path) => tokenizer.configured(&Config::read(&path)?),
            None => Ok(tokenizer),
        }
    }
}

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
    fn configured(mut self, config: &Config) -> Result<Self> {
        let class: String = config.get("tokenizer_class")?.unwrap_or_default();
        if let Some(tokenizer) = &mut self.0
            && class.starts_with("GPT2Tokenizer")
        {
            let add_prefix_space = config.get("add_prefix_space")?.unwrap_or(false);
            tokenizer.with_pre_tokenizer(Some(ByteLevel::new(add_prefix_space, true, true)));
        }
        Ok(self)
    }

    /// The tokenizer whose 256 tokens are the bytes of UTF-8.
    pub fn bytes() -> Self {
        Self(None)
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
