//! The Hub client: one file at a time, into the cache that Hugging Face's own tools use.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use indicatif::{ProgressBar, ProgressStyle};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use crate::repo::{cached_commit, commit_name, home};
use crate::{Error, Result};

/// Downloads `file` of `model` into `cache`, and gives its path, or `None` if the model lacks it.
pub(crate) fn download(model: &str, cache: &Path, file: &str) -> Result<Option<PathBuf>> {
    // All files come from one commit, even if the model changes between two downloads.
    let pinned = cached_commit(cache);
    let endpoint = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    let revision = pinned.as_deref().unwrap_or("main");
    let url = format!("{endpoint}/{model}/resolve/{revision}/{file}");
    let failed = |cause: String| Error::Download { url: url.clone(), cause };

    let mut request = agent().get(&url);
    let token = env::var("HF_TOKEN").or_else(|_| fs::read_to_string(home().join("token")));
    if let Ok(token) = token {
        request = request.header("Authorization", format!("Bearer {}", token.trim()));
    }
    let response = match request.call() {
        Ok(response) => response,
        Err(ureq::Error::StatusCode(404)) => return Ok(None),
        Err(ureq::Error::StatusCode(401 | 403)) => return Err(Error::Denied(model.into())),
        Err(error) => return Err(failed(error.to_string())),
    };

    let commit = pinned.or_else(|| newest_commit(&url)).unwrap_or_else(|| "main".into());
    let path = cache.join("snapshots").join(&commit).join(file);
    save(response.into_body(), &path, file)
        .and_then(|()| pin(cache, &commit))
        .map_err(|error| failed(error.to_string()))?;
    Ok(Some(path))
}

/// The Hub names the commit in its first answer, which is often a redirection.
fn newest_commit(url: &str) -> Option<String> {
    let request = agent().head(url).config().max_redirects(0).http_status_as_error(false);
    let response = request.build().call().ok()?;
    commit_name(response.headers().get("x-repo-commit")?.to_str().ok()?)
}

/// Writes `body` to `path`, where it appears whole or not at all.
fn save(body: ureq::Body, path: &Path, label: &str) -> io::Result<()> {
    fs::create_dir_all(path.parent().expect("it lies in a snapshot"))?;
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta} left");
    let bar = ProgressBar::new(body.content_length().unwrap_or(0))
        .with_style(style.map_err(io::Error::other)?)
        .with_message(label.to_owned());
    let partial = path.with_added_extension(format!("{}.incomplete", std::process::id()));
    let copied = io::copy(&mut bar.wrap_read(body.into_reader()), &mut File::create(&partial)?);
    bar.finish_and_clear();
    let saved = copied.and_then(|_| fs::rename(&partial, path));
    if saved.is_err() {
        _ = fs::remove_file(&partial);
    }
    saved
}

/// Records `commit` as the one that the cache holds.
fn pin(cache: &Path, commit: &str) -> io::Result<()> {
    fs::create_dir_all(cache.join("refs"))?;
    fs::write(cache.join("refs/main"), commit)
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
