//! A model's `config.json`.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result, TextReader};

/// The settings of a model, as Hugging Face's `config.json` states them.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    file: String,
    settings: Map<String, Value>,
}

impl Config {
    /// Reads a JSON file of at most 16 MiB.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&TextReader::read_all(path, 16 << 20)?, path)
    }

    /// Reads JSON text. Messages say that it came from `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let settings = serde_json::from_str(text)
            .map_err(|error| Error::file(path, format!("it is not a JSON object: {error}")))?;
        Ok(Self { file: path.display().to_string(), settings })
    }

    /// The value of `key`, unless it is missing or null. `a.b` is the key `b` within `a`.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = match key.split_once('.') {
            Some((outer, inner)) => self.settings.get(outer).and_then(|value| value.get(inner)),
            None => self.settings.get(key),
        };
        let value = value.filter(|value| !value.is_null());
        value.map(T::deserialize).transpose().map_err(|e| self.error(key, format!("has an {e}")))
    }

    /// Sets the top-level `key`.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.settings.insert(key.into(), value.into());
    }

    /// The settings as JSON text.
    pub fn to_json(&self) -> String {
        format!("{:#}\n", Value::Object(self.settings.clone()))
    }

    /// Every top-level setting with its value as JSON text.
    pub fn entries(&self) -> impl Iterator<Item = (&str, String)> {
        self.settings.iter().map(|(key, value)| (key.as_str(), value.to_string()))
    }

    /// The ids that end a text.
    pub fn end_of_text(&self) -> Result<Vec<u32>> {
        let key = "eos_token_id";
        match self.get::<u32>(key) {
            Ok(id) => Ok(Vec::from_iter(id)),
            Err(_) => Ok(self.get::<Vec<u32>>(key)?.unwrap_or_default()),
        }
    }

    /// The settings as a typed configuration. A null counts as missing, and an error names its key.
    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(without_nulls(&self.settings)).map_err(|error| {
            if error.path().iter().next().is_none() {
                return Error::file(self.file.as_ref(), error.inner());
            }
            self.error(&error.path().to_string(), format!("is wrong: {}", error.inner()))
        })
    }

    /// Refuses a setting that would change the mathematics, unless it is missing or `supported`.
    pub fn refuse_unless(&self, key: &str, supported: impl Into<Value>) -> Result<()> {
        match self.get::<Value>(key)? {
            Some(value) if value != supported.into() => {
                Err(self.error(key, format!("is {value}, which is not supported")))
            }
            _ => Ok(()),
        }
    }

    /// An error that names this file and `key`, and goes on with `cause`, such as "is missing".
    pub fn error(&self, key: &str, cause: impl Into<String>) -> Error {
        Error::Setting { file: self.file.clone(), key: key.into(), cause: cause.into() }
    }
}

fn without_nulls(settings: &Map<String, Value>) -> Value {
    let mut kept = Map::new();
    for (key, value) in settings {
        match value {
            Value::Null => {}
            Value::Object(inner) => _ = kept.insert(key.clone(), without_nulls(inner)),
            other => _ = kept.insert(key.clone(), other.clone()),
        }
    }
    Value::Object(kept)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_is_not_a_json_object_is_named_as_the_cause() {
        for text in ["", "// a comment\n{}", r#"{"rate": NaN}"#, "[1]"] {
            let message = Config::parse(text, "config.json".as_ref()).unwrap_err().to_string();
            assert!(
                message.contains("not a JSON object") && message.contains("line 1"),
                "{message}"
            );
        }
    }
}
