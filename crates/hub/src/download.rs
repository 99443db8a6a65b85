//! Brings one file at a time from the Hub into the [cache](crate::cache).

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;

use crate::cache::{Cache, plain_name};
use crate::client::{Client, Failure, Response, escaped, header, with_retries};
use crate::{Error, Result};

const CHUNK_BYTES: usize = 1 << 18;

/// What the Hub says of a file.
struct Metadata {
    commit: String,
    etag: String,
    size: Option<u64>,
}

/// Downloads `file` of `model` into `cache`, and gives its path, or `None` if the model lacks it.
pub(crate) fn download(model: &str, cache: &Cache, file: &str) -> Result<Option<PathBuf>> {
    let client = Client::new();
    // All files come from one commit, even if the model changes between two downloads.
    let pinned = cache.commit();
    let path = file.split('/').map(escaped).collect::<Vec<_>>().join("/");
    let url_at = |revision: &str| {
        format!("{}/{model}/resolve/{}/{path}", client.endpoint, escaped(revision))
    };
    let url = url_at(pinned.as_deref().unwrap_or(&cache.revision));
    let failed = |cause: String| Error::Download { url: url.clone(), cause };

    let response = with_retries(&url, || client.head(&url))?;
    match (response.status().as_u16(), header(&response, "x-error-code")) {
        (200..=399, _) => {}
        (_, Some("RevisionNotFound")) => {
            let revision = pinned.unwrap_or_else(|| cache.revision.clone());
            return Err(Error::UnknownRevision { model: model.into(), revision });
        }
        (401 | 403, _) | (_, Some("RepoNotFound")) => return Err(Error::Denied(model.into())),
        (404, _) => {
            if let Some(commit) = pinned.or_else(|| commit_of(&response)) {
                // Without the note, the next run only asks again.
                _ = write_new(&cache.missing_note(&commit, file), "");
            }
            return Ok(None);
        }
        _ => return Err(failed(format!("the answer is {}", response.status()))),
    }
    let Some(mut metadata) = Metadata::of(&response) else {
        return Err(failed("the answer has no commit or no ETag, so this is not the Hub".into()));
    };
    metadata.commit = pinned.unwrap_or(metadata.commit);

    let in_cache = |error: io::Error| failed(format!("{}: {error}", cache.folder().display()));
    let _lock = lock(cache, &metadata.etag).map_err(in_cache)?;
    let blob = cache.folder().join("blobs").join(&metadata.etag);
    // Another process may have brought it while this one waited for the lock.
    if !blob.exists() {
        fetch_blob(&client, &url_at(&metadata.commit), &blob, metadata.size, file)?;
    }
    link(cache, &metadata, file).map(Some).map_err(in_cache)
}

/// The paths of the files in a folder of `model`.
pub(crate) fn list(model: &str, cache: &Cache, folder: &str) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Entry {
        r#type: String,
        path: String,
    }

    let client = Client::new();
    let revision = escaped(&cache.commit().unwrap_or_else(|| cache.revision.clone()));
    let url = format!("{}/api/models/{model}/tree/{revision}/{folder}", client.endpoint);
    let failed = |cause: String| Error::Download { url: url.clone(), cause };
    let response = with_retries(&url, || client.get(&url, 0))?;
    match response.status().as_u16() {
        200 => {}
        404 => return Ok(Vec::new()),
        _ => return Err(failed(format!("the answer is {}", response.status()))),
    }
    let mut body = Vec::new();
    receive(response, client.download_timeout, &mut body)
        .map_err(|error| failed(error.to_string()))?;
    let entries: Vec<Entry> =
        serde_json::from_slice(&body).map_err(|error| failed(error.to_string()))?;
    Ok(entries.into_iter().filter(|entry| entry.r#type == "file").map(|entry| entry.path).collect())
}

impl Metadata {
    /// A redirect to a large file has that file's ETag and size under other names.
    fn of(response: &Response) -> Option<Self> {
        let etag = header(response, "x-linked-etag").or(header(response, "etag"))?;
        let own_size =
            header(response, "content-length").filter(|_| response.status().is_success());
        Some(Self {
            commit: commit_of(response)?,
            etag: plain_name(etag.trim_start_matches("W/").trim_matches('"'))?,
            size: header(response, "x-linked-size").or(own_size).and_then(|size| size.parse().ok()),
        })
    }
}

fn commit_of(response: &Response) -> Option<String> {
    plain_name(header(response, "x-repo-commit")?)
}

/// Waits until no other process, of Meshloom or of huggingface_hub, is downloading this blob.
fn lock(cache: &Cache, etag: &str) -> io::Result<File> {
    let folder = cache.root.join(".locks").join(&cache.name);
    fs::create_dir_all(&folder)?;
    fs::create_dir_all(cache.folder().join("blobs"))?;
    let file =
        File::options().create(true).append(true).open(folder.join(format!("{etag}.lock")))?;
    match file.lock() {
        // Some file systems of clusters have no locks, and the size is checked in any case.
        Err(error) if error.kind() != io::ErrorKind::Unsupported => Err(error),
        _ => Ok(file),
    }
}

/// Downloads `url` to `blob`, where it appears whole or not at all. What has come is kept for the next
/// try, also for that of a later run.
fn fetch_blob(
    client: &Client,
    url: &str,
    blob: &Path,
    size: Option<u64>,
    label: &str,
) -> Result<()> {
    let partial = blob.with_added_extension("incomplete");
    let failed = |cause: String| Error::Download { url: url.into(), cause };
    let on_disk = |error: io::Error| failed(format!("{}: {error}", partial.display()));
    let file = File::options().create(true).append(true).open(&partial).map_err(on_disk)?;
    let held = || file.metadata().map(|file| file.len()).map_err(on_disk);
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta} left");
    let bar = ProgressBar::new(size.unwrap_or(0))
        .with_style(style.expect("the template is valid"))
        .with_message(label.to_owned());

    // A server that cannot resume makes progress only by coming further than before.
    let mut furthest = held()?;
    let outcome = with_retries(url, || {
        let mut start = held().map_err(Failure::Lasting)?;
        if Some(start) == size {
            return Ok(());
        }
        if size.is_none_or(|size| start > size) {
            start = 0;
        }
        let response = client.get(url, start)?;
        match response.status().as_u16() {
            206 => {}
            200 => start = 0,
            _ => {
                return Err(Failure::Lasting(failed(format!(
                    "the answer is {}",
                    response.status()
                ))));
            }
        }
        file.set_len(start).map_err(|error| Failure::Lasting(on_disk(error)))?;
        bar.set_position(start);
        let received = receive(response, client.download_timeout, &mut bar.wrap_write(&file));
        let end = held().map_err(Failure::Lasting)?;
        let cause = match (received, size) {
            (Err(error), _) => error.to_string(),
            (Ok(()), Some(size)) if size != end => format!("{end} bytes came, and not {size}"),
            (Ok(()), _) => return Ok(()),
        };
        let has_advanced = end > furthest;
        furthest = furthest.max(end);
        Err(if has_advanced { Failure::Interrupted { cause } } else { Failure::passing(cause) })
    });
    bar.finish_and_clear();
    outcome?;
    file.sync_all().and_then(|()| fs::rename(&partial, blob)).map_err(on_disk)
}

/// Copies a body to `out`, and fails if nothing comes for `timeout`. The HTTP client can limit only the
/// time of a whole body, so another thread reads.
fn receive(response: Response, timeout: Duration, out: &mut impl Write) -> io::Result<()> {
    let (sender, chunks) = sync_channel(4);
    std::thread::spawn(move || {
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            let chunk = body.read(&mut buffer).map(|count| buffer[..count].to_vec());
            let is_last = chunk.as_ref().map_or(true, Vec::is_empty);
            if sender.send(chunk).is_err() || is_last {
                break;
            }
        }
    });
    loop {
        match chunks.recv_timeout(timeout) {
            Ok(chunk) => out.write_all(&chunk?)?,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => {
                return Err(io::Error::other(format!("nothing came for {timeout:.1?}")));
            }
        }
    }
}

/// Puts a blob into its snapshot under the name `file`, and pins the revision to that snapshot.
fn link(cache: &Cache, metadata: &Metadata, file: &str) -> io::Result<PathBuf> {
    let path = cache.snapshot(&metadata.commit).join(file);
    fs::create_dir_all(path.parent().expect("it lies in a snapshot"))?;
    if !path.exists() {
        // A link whose blob was deleted is in the way.
        _ = fs::remove_file(&path);
        let up = "../".repeat(1 + Path::new(file).components().count());
        std::os::unix::fs::symlink(format!("{up}blobs/{}", metadata.etag), &path)?;
    }
    if cache.commit().is_none() {
        write_new(&cache.reference(), &metadata.commit)?;
    }
    Ok(path)
}

fn write_new(path: &Path, text: &str) -> io::Result<()> {
    fs::create_dir_all(path.parent().expect("it lies in the cache"))?;
    fs::write(path, text)
}
