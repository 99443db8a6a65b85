//! Finding a model's files, in a folder or on the Hugging Face Hub.

use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt, io};

use indicatif::{ProgressBar, ProgressStyle};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use crate::{Error, Result, replace};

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
            (None, Some(cache)) if !is_offline() => self.download(cache, file),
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

    fn download(&self, cache: &Path, file: &str) -> Result<Option<PathBuf>> {
        // All files come from one commit, even if the model changes between two downloads.
        let pinned = cached_commit(cache);
        let endpoint = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
        let revision = pinned.as_deref().unwrap_or("main");
        let url = format!("{endpoint}/{}/resolve/{revision}/{file}", self.name);
        let failed = |cause: String| Error::Download { url: url.clone(), cause };
        let mut request = agent().get(&url);
        let token = env::var("HF_TOKEN").or_else(|_| fs::read_to_string(home().join("token")));
        if let Ok(token) = token {
            request = request.header("Authorization", format!("Bearer {}", token.trim()));
        }
        let response = match request.call() {
            Ok(response) => response,
            Err(ureq::Error::StatusCode(404)) => return Ok(None),
            Err(ureq::Error::StatusCode(401 | 403)) => {
                return Err(Error::Denied(self.name.clone()));
            }
            Err(error) => return Err(failed(error.to_string())),
        };
        let commit = pinned.or_else(|| newest_commit(&url)).unwrap_or_else(|| "main".into());
        let path = cache.join("snapshots").join(&commit).join(file);
        let save = || {
            fs::create_dir_all(path.parent().unwrap_or(cache))?;
            save(response.into_body(), &path, file)?;
            fs::create_dir_all(cache.join("refs"))?;
            fs::write(cache.join("refs/main"), &commit)
        };
        save().map_err(|error| failed(error.to_string()))?;
        Ok(Some(path))
    }
}

impl fmt::Display for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// The Hub names the commit in its first answer, which is often a redirection.
fn newest_commit(url: &str) -> Option<String> {
    let request = agent().head(url).config().max_redirects(0).http_status_as_error(false);
    let response = request.build().call().ok()?;
    commit_name(response.headers().get("x-repo-commit")?.to_str().ok()?)
}

/// Writes `body` to `path`, where it appears whole or not at all.
fn save(body: ureq::Body, path: &Path, label: &str) -> io::Result<()> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta} left");
    let bar = ProgressBar::new(body.content_length().unwrap_or(0))
        .with_style(style.map_err(io::Error::other)?)
        .with_message(label.to_owned());
    let partial = path.with_added_extension(format!("{}.incomplete", std::process::id()));
    let copied = io::copy(&mut bar.wrap_read(body.into_reader()), &mut File::create(&partial)?);
    bar.finish_and_clear();
    copied.and_then(|_| fs::rename(&partial, path)).inspect_err(|_| drop(fs::remove_file(&partial)))
}

#[allow(deprecated, reason = "`ring` builds with a C compiler alone, and in seconds")]
fn agent() -> Agent {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_recv_response(Some(Duration::from_secs(300)));
    config.build().into()
}

fn cached_commit(cache: &Path) -> Option<String> {
    commit_name(fs::read_to_string(cache.join("refs/main")).ok()?.trim())
}

fn commit_name(text: &str) -> Option<String> {
    (!text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric())).then(|| text.into())
}

fn is_offline() -> bool {
    env::var("HF_HUB_OFFLINE").is_ok_and(|value| !matches!(&*value, "" | "0" | "false"))
}

fn home() -> PathBuf {
    let user_cache = || env::home_dir().unwrap_or_default().join(".cache");
    let cache = env::var_os("XDG_CACHE_HOME").map_or_else(user_cache, PathBuf::from);
    env::var_os("HF_HOME").map_or_else(|| cache.join("huggingface"), PathBuf::from)
}
