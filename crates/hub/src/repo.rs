//! Finding a model's files, in a folder or on the Hugging Face Hub.

use std::path::{Component, Path, PathBuf};
use std::{env, fmt, fs};

#[cfg(feature = "download")]
use crate::download::download;
use crate::{Config, Error, Result, replace};

/// Where a model's files are: a folder, or a repository on the Hugging Face Hub.
///
/// Downloads share the cache of Hugging Face's own tools, and obey `HF_HOME`, `HF_HUB_CACHE`,
/// `HF_ENDPOINT`, `HF_TOKEN` and `HF_HUB_OFFLINE`. A cached file is used without asking the Hub.
#[derive(Clone, Debug)]
pub struct Repo {
    name: String,
    /// The repository's folder in the cache, unless `name` is itself a folder.
    cache: Option<PathBuf>,
}

impl Repo {
    /// The folder called `name` if there is one, and otherwise the Hub's repository.
    pub fn open(name: &str) -> Result<Self> {
        if Path::new(name).is_dir() {
            return Ok(Self { name: name.into(), cache: None });
        }
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        if name.split('/').count() > 2 || !name.split('/').all(is_word) || Path::new(name).exists()
        {
            return Err(Error::UnknownModel(name.into()));
        }
        let hub = env::var_os("HF_HUB_CACHE").map_or_else(|| home().join("hub"), PathBuf::from);
        let cache = hub.join(format!("models--{}", name.replace('/', "--")));
        Ok(Self { name: name.into(), cache: Some(cache) })
    }

    /// The model's `config.json`.
    pub fn config(&self) -> Result<Config> {
        Config::read(&self.get(replace::CONFIG)?)
    }

    /// The local path of `file`, which must exist.
    pub fn get(&self, file: &str) -> Result<PathBuf> {
        let missing = || Error::MissingFile { model: self.name.clone(), file: file.into() };
        self.find(file)?.ok_or_else(missing)
    }

    /// The local path of `file`, downloaded if need be, or `None` if the model lacks it.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        if !Path::new(file).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(Error::file(file.as_ref(), "it lies outside the model's folder"));
        }
        match (self.at_hand(file), &self.cache) {
            (None, Some(cache)) if !is_offline() => download(&self.name, cache, file),
            (found, _) => Ok(found),
        }
    }

    /// The path of `file` if it is on this machine already.
    pub(crate) fn at_hand(&self, file: &str) -> Option<PathBuf> {
        self.local_path(file).filter(|path| path.is_file())
    }

    /// Where the file or folder `name` would be on this machine.
    pub(crate) fn local_path(&self, name: &str) -> Option<PathBuf> {
        match &self.cache {
            None => replace::locate(self.name.as_ref(), name),
            Some(cache) => Some(cache.join("snapshots").join(cached_commit(cache)?).join(name)),
        }
    }
}

impl fmt::Display for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

#[cfg(not(feature = "download"))]
fn download(model: &str, _cache: &Path, file: &str) -> Result<Option<PathBuf>> {
    let cause = "this program was built without the feature `download` of `meshloom-hub`".into();
    Err(Error::Download { url: format!("{model}/{file}"), cause })
}

pub(crate) fn cached_commit(cache: &Path) -> Option<String> {
    commit_name(fs::read_to_string(cache.join("refs/main")).ok()?.trim())
}

pub(crate) fn commit_name(text: &str) -> Option<String> {
    (!text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric())).then(|| text.into())
}

fn is_offline() -> bool {
    env::var("HF_HUB_OFFLINE").is_ok_and(|value| !matches!(&*value, "" | "0" | "false"))
}

pub(crate) fn home() -> PathBuf {
    let user_cache = || env::home_dir().unwrap_or_default().join(".cache");
    let cache = env::var_os("XDG_CACHE_HOME").map_or_else(user_cache, PathBuf::from);
    env::var_os("HF_HOME").map_or_else(|| cache.join("huggingface"), PathBuf::from)
}
