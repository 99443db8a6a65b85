//! Which files of a Hugging Face folder make up its model.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, json};

use crate::replace::{CONFIG, names};
use crate::weights::shards_in;
use crate::{Error, Repo, Result};

pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
const TOKENIZER: &str = "tokenizer.json";

/// What transformers reads beside the weights and `config.json`.
const COMPANIONS: [&str; 12] = [
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
];

/// The folder of a tokenizer's named chat templates.
const TEMPLATES: &str = "additional_chat_templates";

/// Weights are `STEM.EXTENSION`, or shards `STEM-00001-of-00002.EXTENSION` with an index.
struct WeightFormat {
    stem: &'static str,
    extension: &'static str,
}

const WEIGHT_FORMATS: [WeightFormat; 2] = [
    WeightFormat { stem: "model", extension: ".safetensors" },
    WeightFormat { stem: "pytorch_model", extension: ".bin" },
];

/// The contents of files, by their paths within a model's folder.
pub(crate) type Files = BTreeMap<PathBuf, Vec<u8>>;

/// The tokenizer's files and the other companions of `origin`, or a tokenizer of bytes.
pub(crate) fn companions(origin: Option<&Repo>) -> Result<Files> {
    let Some(origin) = origin else {
        let class = r#"{"tokenizer_class": "PreTrainedTokenizerFast"}"#;
        return Ok(Files::from([
            (TOKENIZER.into(), byte_tokenizer().into()),
            ("tokenizer_config.json".into(), class.into()),
        ]));
    };
    let read = |path: &Path| fs::read(path).map_err(|error| Error::file(path, error));
    let mut files = Files::new();
    let mut hub_answers = true;
    for name in COMPANIONS {
        let found = if hub_answers { origin.find(name) } else { Ok(origin.at_hand(name)) };
        match found {
            Ok(Some(path)) => _ = files.insert(name.into(), read(&path)?),
            Ok(None) => {}
            // Only the tokenizer is worth failing for when the Hub is out of reach.
            Err(error) if name == TOKENIZER => return Err(error),
            Err(error) => {
                tracing::warn!("the export gets only the cached files of `{origin}`: {error}");
                hub_answers = false;
            }
        }
    }
    if hub_answers && let Err(error) = origin.fetch_folder(TEMPLATES) {
        tracing::warn!("the export gets only the cached `{TEMPLATES}` of `{origin}`: {error}");
    }
    if let Some(folder) = origin.local_path(TEMPLATES).filter(|path| path.is_dir()) {
        for name in names(&folder).map_err(|error| Error::file(&folder, error))? {
            let path = folder.join(&name);
            if path.is_file() {
                files.insert(Path::new(TEMPLATES).join(name), read(&path)?);
            }
        }
    }
    Ok(files)
}

/// A `tokenizer.json` whose 256 tokens are the bytes.
fn byte_tokenizer() -> String {
    // Byte-level files spell each byte as a printable letter, the unprintable ones from U+0100.
    let mut stand_ins = '\u{100}'..;
    let mut vocab = Map::new();
    for byte in 0..=u8::MAX {
        let letter = match byte {
            b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
            _ => stand_ins.next().expect("the range has no end"),
        };
        vocab.insert(letter.into(), byte.into());
    }
    let byte_level = json!({
        "type": "ByteLevel",
        "add_prefix_space": false,
        "trim_offsets": true,
        "use_regex": false,
    });
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": { "type": "BPE", "vocab": vocab, "merges": [] },
    });
    tokenizer.to_string()
}

/// The names in `folder` that belong to a model: its configuration, weights and companions.
pub(crate) fn of_model(folder: &Path) -> Result<Vec<String>> {
    let shards: BTreeSet<_> =
        WEIGHT_FORMATS.iter().flat_map(|format| format.indexed_shards(folder)).collect();
    let belongs = |name: &String| {
        [CONFIG, TEMPLATES].contains(&name.as_str())
            || COMPANIONS.contains(&name.as_str())
            || WEIGHT_FORMATS.iter().any(|format| format.is_usual_name(name))
            || shards.contains(name)
    };
    let all = names(folder).map_err(|error| Error::file(folder, error))?;
    Ok(all.into_iter().filter_map(|name| name.into_string().ok()).filter(belongs).collect())
}

/// The names in `folder` that belong to an adapter.
pub(crate) fn of_adapter(folder: &Path) -> Vec<String> {
    let usual = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin"];
    usual.into_iter().filter(|name| folder.join(name).exists()).map(String::from).collect()
}

impl WeightFormat {
    fn index(&self) -> String {
        format!("{}{}.index.json", self.stem, self.extension)
    }

    fn is_usual_name(&self, name: &str) -> bool {
        let is_number = |text: &str| text.parse::<u32>().is_ok();
        let is_shard = |numbers: &str| {
            let pair = numbers.strip_prefix('-').and_then(|rest| rest.split_once("-of-"));
            pair.is_some_and(|(shard, count)| is_number(shard) && is_number(count))
        };
        let middle =
            name.strip_prefix(self.stem).and_then(|rest| rest.strip_suffix(self.extension));
        name == self.index() || middle.is_some_and(|middle| middle.is_empty() || is_shard(middle))
    }

    /// The shards that the index in `folder` names, whatever they are called.
    fn indexed_shards(&self, folder: &Path) -> Vec<String> {
        let path = folder.join(self.index());
        if !path.exists() {
            return Vec::new();
        }
        match shards_in(&path) {
            Ok(shards) => {
                shards.into_iter().filter(|name| name.ends_with(self.extension)).collect()
            }
            // A damaged model is a good reason to export over it.
            Err(error) => {
                tracing::warn!("only shards with the usual names are replaced: {error}");
                Vec::new()
            }
        }
    }
}
