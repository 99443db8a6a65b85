//! The cache of Hugging Face's tools, which Meshloom shares with them.
//!
//! ```text
//! .locks/models--OWNER--NAME/ETAG.lock
//! models--OWNER--NAME/
//!     refs/REVISION              the commit that a branch or a tag stood for
//!     blobs/ETAG                 a file's contents; ETAG.incomplete while they come
//!     snapshots/COMMIT/FILE      a link to the blob
//!     .no_exist/COMMIT/FILE      an empty note that the commit lacks the file
//! ```

use std::path::PathBuf;
use std::{env, fs};

/// One revision of a repository in the cache.
#[derive(Clone, Debug)]
pub(crate) struct Cache {
    pub(crate) root: PathBuf,
    /// The name of the repository's folder.
    pub(crate) name: String,
    pub(crate) revision: String,
}

impl Cache {
    pub(crate) fn of(model: &str) -> Self {
        let given = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
        Self {
            root: given.map_or_else(|| home().join("hub"), PathBuf::from),
            name: format!("models--{}", model.replace('/', "--")),
            revision: "main".into(),
        }
    }

    pub(crate) fn folder(&self) -> PathBuf {
        self.root.join(&self.name)
    }

    pub(crate) fn reference(&self) -> PathBuf {
        self.folder().join("refs").join(&self.revision)
    }

    /// The commit from which all files come, once that is known.
    pub(crate) fn commit(&self) -> Option<String> {
        if self.revision.len() == 40 && self.revision.chars().all(|c| c.is_ascii_hexdigit()) {
            return Some(self.revision.clone());
        }
        plain_name(fs::read_to_string(self.reference()).ok()?.trim())
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder().join("snapshots").join(commit)
    }

    pub(crate) fn missing_note(&self, commit: &str, file: &str) -> PathBuf {
        self.folder().join(".no_exist").join(commit).join(file)
    }

    pub(crate) fn is_known_to_lack(&self, file: &str) -> bool {
        self.commit().is_some_and(|commit| self.missing_note(&commit, file).is_file())
    }
}

/// A commit or an ETag, if it is safe as the name of a file.
pub(crate) fn plain_name(text: &str) -> Option<String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    (!text.is_empty() && text.chars().all(is_plain)).then(|| text.into())
}

/// An environment variable, unless it is empty.
pub(crate) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

pub(crate) fn home() -> PathBuf {
    let user_cache = || env::home_dir().unwrap_or_default().join(".cache");
    let cache = variable("XDG_CACHE_HOME").map_or_else(user_cache, PathBuf::from);
    variable("HF_HOME").map_or_else(|| cache.join("huggingface"), PathBuf::from)
}
