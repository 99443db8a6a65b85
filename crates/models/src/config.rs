//! A model's `config.json`.

use std::path::Path;

use meshloom_nn::Activation;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result, TextReader};

/// The largest size, and the most layers, that a configuration may ask for.
const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1 << 10;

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
        let settings = serde_json::from_str(text).map_err(|error| Error::file(path, error))?;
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
        self.get(key).map(Vec::from_iter).or_else(|_| self.or(key, Vec::new()))
    }

    pub(crate) fn activation(&self, key: &str, default: &str) -> Result<Activation> {
        match &*self.or(key, default.to_owned())? {
            "relu" => Ok(Activation::Relu),
            "gelu" | "gelu_python" => Ok(Activation::Gelu),
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
            "silu" | "swish" => Ok(Activation::Silu),
            other => Err(self.unsupported(key, other)),
        }
    }

    pub(crate) fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.error(key, "is missing"))
    }

    pub(crate) fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    /// A size under the first of its `spellings` that is there.
    pub(crate) fn size(&self, spellings: &[&str], default: Option<usize>) -> Result<usize> {
        for key in spellings {
            if let Some(size) = self.get(key)? {
                return self.bounded(key, size, MAX_SIZE);
            }
        }
        default.ok_or_else(|| self.error(spellings[0], "is missing"))
    }

    pub(crate) fn layers(&self, spellings: &[&str], default: Option<usize>) -> Result<usize> {
        self.bounded(spellings[0], self.size(spellings, default)?, MAX_LAYERS)
    }

    /// A number that must lie in `0..1`, as rates of dropout and epsilons do.
    pub(crate) fn fraction(&self, key: &str, default: f64) -> Result<f64> {
        let value = self.or(key, default)?;
        let refusal = || self.error(key, format!("is {value}, but must be from 0 to below 1"));
        (0.0..1.0).contains(&value).then_some(value).ok_or_else(refusal)
    }

    /// Refuses a setting that changes the mathematics unless it is missing or `supported`.
    pub(crate) fn only(&self, key: &str, supported: impl Into<Value>) -> Result<()> {
        match self.get::<Value>(key)? {
            Some(value) if value != supported.into() => Err(self.unsupported(key, value)),
            _ => Ok(()),
        }
    }

    pub(crate) fn unsupported(&self, key: &str, value: impl Into<Value>) -> Error {
        self.error(key, format!("is {}, which is not supported", value.into()))
    }

    pub(crate) fn error(&self, key: &str, cause: impl Into<String>) -> Error {
        Error::Setting { file: self.file.clone(), key: key.into(), cause: cause.into() }
    }

    fn bounded(&self, key: &str, size: usize, most: usize) -> Result<usize> {
        let refusal = || self.error(key, format!("is {size}, but must be from 1 to {most}"));
        (1..=most).contains(&size).then_some(size).ok_or_else(refusal)
    }
}
