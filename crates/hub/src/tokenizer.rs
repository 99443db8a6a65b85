//! Text to token ids and back.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, NormalizerWrapper};

use crate::{Config, Error, Repo, Result, TextReader};

/// The special tokens that have names of their own, which chat templates use too.
const SPECIAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// So many ids before a continuation decide how its first token is spelled.
const DECODED_CONTEXT: usize = 8;

/// A model's tokenizer. It neither pads nor truncates.
pub struct Tokenizer {
    /// Without it, the tokens are bytes.
    inner: Option<tokenizers::Tokenizer>,
    /// The text of each of [`SPECIAL_NAMES`] that it has.
    pub(crate) special: BTreeMap<&'static str, String>,
}

/// A token, and where it is in its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// The byte at which it starts, or 0 for a special token that is not in the text.
    pub start: usize,
}

/// A token as `tokenizer_config.json` gives it.
#[derive(Deserialize)]
#[serde(untagged)]
enum Listed {
    Text(String),
    Described {
        content: String,
        special: Option<bool>,
        #[serde(default)]
        single_word: bool,
        #[serde(default)]
        lstrip: bool,
        #[serde(default)]
        rstrip: bool,
        #[serde(default)]
        normalized: bool,
    },
}

impl Repo {
    /// The model's `tokenizer.json`, as transformers uses it.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let mut tokenizer = Tokenizer::read(&self.get("tokenizer.json")?)?;
        if let Some(path) = self.find("tokenizer_config.json")? {
            let config = Config::read(&path)?;
            // Transformers takes Mistral's file as it is, whichever class that names.
            let model = self.at_hand("config.json").map(|path| Config::read(&path)).transpose()?;
            let model_type = model.map(|model| model.get::<String>("model_type")).transpose()?;
            if model_type.flatten().as_deref() != Some("mistral") {
                tokenizer.follow_class(&config)?;
            }
            tokenizer.add_listed_tokens(&config)?;
        }
        // Older folders name their special tokens only there.
        if tokenizer.special.is_empty()
            && let Some(path) = self.at_hand("special_tokens_map.json")
        {
            tokenizer.add_listed_tokens(&Config::read(&path)?)?;
        }
        Ok(tokenizer)
    }
}

impl Tokenizer {
    /// Reads a `tokenizer.json`.
    pub fn read(path: &Path) -> Result<Self> {
        let json = TextReader::read_all(path, 1 << 30)?;
        let mut tokenizer: tokenizers::Tokenizer =
            json.parse().map_err(|e| Error::file(path, e))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(failed)?;
        Ok(Self { inner: Some(tokenizer), special: BTreeMap::new() })
    }

    /// The tokenizer whose 256 tokens are the bytes of UTF-8.
    pub fn bytes() -> Self {
        Self { inner: None, special: BTreeMap::new() }
    }

    /// The id of its `eos_token`, if its files name one.
    pub fn end_token(&self) -> Option<u32> {
        self.inner.as_ref()?.token_to_id(self.special.get("eos_token")?)
    }

    /// The ids of a prompt: `text` with the special tokens that the model expects around it.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let Some(tokenizer) = &self.inner else { return self.encode(text) };
        Ok(tokenizer.encode_fast(text, true).map_err(failed)?.get_ids().to_vec())
    }

    /// The ids of `text`, without special tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let Some(tokenizer) = &self.inner else { return Ok(text.bytes().map(u32::from).collect()) };
        Ok(tokenizer.encode_fast(text, false).map_err(failed)?.get_ids().to_vec())
    }

    /// Like [`encode`](Self::encode), with each token's place.
    pub fn locate(&self, text: &str) -> Result<Vec<Token>> {
        let Some(tokenizer) = &self.inner else {
            let token = |(start, byte)| Token { id: u32::from(byte), start };
            return Ok(text.bytes().enumerate().map(token).collect());
        };
        let encoding = tokenizer.encode(text, false).map_err(failed)?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        Ok(tokens.map(|(&id, &(start, _))| Token { id, start }).collect())
    }

    /// The special tokens that [`encode_prompt`](Self::encode_prompt) puts before a text, and those
    /// that it puts after.
    pub fn frame(&self) -> Result<[Vec<u32>; 2]> {
        let Some(tokenizer) = &self.inner else { return Ok(Default::default()) };
        let encoding = tokenizer.encode("a", true).map_err(failed)?;
        let is_added = encoding.get_special_tokens_mask();
        let before = is_added.iter().take_while(|&&flag| flag == 1).count();
        let after = is_added[before..].iter().rev().take_while(|&&flag| flag == 1).count();
        let ids = encoding.get_ids();
        Ok([ids[..before].to_vec(), ids[ids.len() - after..].to_vec()])
    }

    /// The text of `ids`.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let Some(tokenizer) = &self.inner else {
            let bytes: Vec<_> = ids.iter().map(|&id| u8::try_from(id).unwrap_or(b'?')).collect();
            return Ok(String::from_utf8_lossy(&bytes).into());
        };
        tokenizer.decode(ids, false).map_err(failed)
    }

    /// The text that `ids` add to that of `before`. Decoded alone, they may lose their first space.
    pub fn decode_after(&self, before: &[u32], ids: &[u32]) -> Result<String> {
        let context = &before[before.len().saturating_sub(DECODED_CONTEXT)..];
        let start = self.decode(context)?;
        let whole = self.decode(&[context, ids].concat())?;
        Ok(whole[common_prefix(&start, &whole)..].into())
    }

    /// In transformers 5 these classes split text by their own rule, whatever `tokenizer.json` says.
    fn follow_class(&mut self, config: &Config) -> Result<()> {
        let Some(tokenizer) = &mut self.inner else { return Ok(()) };
        let class: String = config.get("tokenizer_class")?.unwrap_or_default();
        let add_prefix_space: Option<bool> = config.get("add_prefix_space")?;
        if class.starts_with("GPT2Tokenizer") {
            let splitter = ByteLevel::new(add_prefix_space.unwrap_or(false), true, true);
            tokenizer.with_pre_tokenizer(Some(splitter));
        }
        // Some byte-level tokenizers name this class too, and its rule would drop their spaces.
        if class.starts_with("LlamaTokenizer") && tokenizer.token_to_id("▁").is_some() {
            let scheme = match (add_prefix_space, config.get("legacy")?) {
                (Some(false), _) => PrependScheme::Never,
                (_, Some(true)) => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            tokenizer.with_normalizer(None::<NormalizerWrapper>);
            tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
        }
        Ok(())
    }

    /// Notes the special tokens that `config` names, and adds those that `tokenizer.json` lacks.
    fn add_listed_tokens(&mut self, config: &Config) -> Result<()> {
        let Some(tokenizer) = &mut self.inner else { return Ok(()) };
        let by_id: BTreeMap<u32, Listed> = config.get("added_tokens_decoder")?.unwrap_or_default();
        let mut listed: Vec<AddedToken> = by_id.into_values().map(Listed::into_token).collect();
        for name in SPECIAL_NAMES {
            if let Some(token) = config.get::<Listed>(name)?.map(Listed::into_token) {
                self.special.insert(name, token.content.clone());
                listed.push(token);
            }
        }
        for key in ["additional_special_tokens", "extra_special_tokens"] {
            // The second may also be a map, whose tokens `tokenizer.json` has.
            if let Ok(Some(tokens)) = config.get::<Vec<Listed>>(key) {
                listed.extend(tokens.into_iter().map(Listed::into_token));
            }
        }
        for token in listed {
            if !tokenizer.get_added_vocabulary().get_vocab().contains_key(&token.content) {
                tokenizer.add_tokens(&[token]);
            }
        }
        Ok(())
    }
}

impl Listed {
    fn into_token(self) -> AddedToken {
        match self {
            Self::Text(content) => AddedToken::from(content, true),
            Self::Described { content, special, single_word, lstrip, rstrip, normalized } => {
                let special = special.unwrap_or(true);
                AddedToken { content, single_word, lstrip, rstrip, normalized, special }
            }
        }
    }
}

/// The bytes of the whole characters with which both texts start.
pub(crate) fn common_prefix(a: &str, b: &str) -> usize {
    a.floor_char_boundary(a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count())
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Tokenizer(error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_continuation_keeps_its_first_space_and_a_text_its_opening_token() {
        let json = r#"{
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
            "decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
            "post_processor": {"type": "BertProcessing", "cls": ["<s>", 2], "sep": ["</s>", 3]},
            "model": {"type": "WordLevel", "vocab": {"▁a": 0, "▁b": 1}, "unk_token": "▁a"}}"#;
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, json).unwrap();
        let tokenizer = Tokenizer::read(file.path()).unwrap();
        assert_eq!(tokenizer.decode(&[1]).unwrap(), "b");
        assert_eq!(tokenizer.decode_after(&[0], &[1]).unwrap(), " b");
        assert_eq!(tokenizer.frame().unwrap(), [[2], [3]]);
    }
}
