//! Finding a model's files, in a folder or on the Hugging Face Hub.

use std::fmt;
use std::path::{Component, Path, PathBuf};

use crate::cache::{Cache, variable};
#[cfg(feature = "download")]
use crate::download::{download, list};
use crate::{Config, Error, Result, replace};

/// Where a model's files are: a folder, or a repository on the Hugging Face Hub.
///
/// Downloads share the cache of Hugging Face's own tools, and obey their variables, such as `HF_HOME`,
/// `HF_ENDPOINT`, `HF_TOKEN` and `HF_HUB_OFFLINE`. A cached file is used without asking the Hub.
#[derive(Clone, Debug)]
pub struct Repo {
    name: String,
    /// There is none if `name` is itself a folder.
    cache: Option<Cache>,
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
        Ok(Self { name: name.into(), cache: Some(Cache::of(name)) })
    }

    /// The same repository at a branch, a tag or a commit, in place of `main`. A folder has none.
    pub fn at_revision(mut self, revision: &str) -> Result<Self> {
        match &mut self.cache {
            Some(cache) if is_inside(revision) => cache.revision = revision.into(),
            _ => {
                return Err(Error::UnknownRevision { model: self.name, revision: revision.into() });
            }
        }
        Ok(self)
    }

    /// The model's `config.json`.
    pub fn config(&self) -> Result<Config> {
        Config::read(&self.get(replace::CONFIG)?)
    }

    /// The ids at which generation stops: those of `generation_config.json`, or else of `config.json`.
    pub fn end_tokens(&self) -> Result<Vec<u32>> {
        let ids = match self.find("generation_config.json") {
            Ok(Some(path)) => Config::read(&path)?.end_of_text()?,
            Ok(None) => Vec::new(),
            // A cached model is still of use when the Hub is out of reach.
            Err(error @ (Error::Download { .. } | Error::Denied(_))) => {
                tracing::warn!(
                    "generation stops at the end tokens of `config.json` alone: {error}"
                );
                Vec::new()
            }
            Err(error) => return Err(error),
        };
        if ids.is_empty() { self.config()?.end_of_text() } else { Ok(ids) }
    }

    /// The local path of `file`, which must exist.
    pub fn get(&self, file: &str) -> Result<PathBuf> {
        let missing = || Error::MissingFile { model: self.name.clone(), file: file.into() };
        match self.find(file)? {
            Some(path) => Ok(path),
            None if self.cache.is_some() && is_offline() => {
                let cause = format!("its `{file}` is not cached, and HF_HUB_OFFLINE is set");
                Err(Error::file(self.name.as_ref(), cause))
            }
            None => Err(missing()),
        }
    }

    /// The local path of `file`, downloaded if need be, or `None` if the model lacks it.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        if !is_inside(file) {
            return Err(Error::file(file.as_ref(), "it lies outside the model's folder"));
        }
        match (self.at_hand(file), &self.cache) {
            (None, Some(cache)) if !is_offline() && !cache.is_known_to_lack(file) => {
                download(&self.name, cache, file)
            }
            (found, _) => Ok(found),
        }
    }

    /// Downloads the files in `folder`, if the model is on the Hub and has it.
    pub(crate) fn fetch_folder(&self, folder: &str) -> Result<()> {
        let Some(cache) = self.cache.as_ref().filter(|_| !is_offline()) else { return Ok(()) };
        for file in list(&self.name, cache, folder)? {
            self.find(&file)?;
        }
        Ok(())
    }

    /// The path of `file` if it is on this machine already.
    pub(crate) fn at_hand(&self, file: &str) -> Option<PathBuf> {
        self.local_path(file).filter(|path| path.is_file())
    }

    /// Where the file or folder `name` would be on this machine.
    pub(crate) fn local_path(&self, name: &str) -> Option<PathBuf> {
        match &self.cache {
            None => replace::locate(self.name.as_ref(), name),
            Some(cache) => Some(cache.snapshot(&cache.commit()?).join(name)),
        }
    }
}

impl fmt::Display for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

#[cfg(not(feature = "download"))]
fn download(model: &str, _cache: &Cache, file: &str) -> Result<Option<PathBuf>> {
    let cause = "this program was built without the feature `download` of `meshloom-hub`".into();
    Err(Error::Download { url: format!("{model}/{file}"), cause })
}

#[cfg(not(feature = "download"))]
fn list(model: &str, cache: &Cache, folder: &str) -> Result<Vec<String>> {
    download(model, cache, folder).map(|_| Vec::new())
}

/// Whether `path` names something within the folder that it is joined to.
fn is_inside(path: &str) -> bool {
    !path.is_empty()
        && Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
}

fn is_offline() -> bool {
    let value = variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE"));
    value.is_some_and(|value| matches!(&*value.to_uppercase(), "1" | "ON" | "YES" | "TRUE"))
}
