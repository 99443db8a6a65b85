//! Where a plugin's library is looked for.

use std::env::{split_paths, var_os};
use std::path::{Path, PathBuf};

use meshloom_backend::ClientOptions;

use crate::{Error, Plugin, Result};

/// A plugin as it is published on PyPI.
#[derive(Clone, Copy, Debug)]
pub struct Wheel {
    /// The package's name.
    pub package: &'static str,
    /// The library's path within the wheel.
    pub library: &'static str,
    /// The command that fetches it.
    pub command: &'static str,
}

impl Wheel {
    /// The library: the one that `options` name, or else the file that `PJRT_LIBRARY_PATH` names,
    /// or else the first in an installed Python's packages or in [`plugin_folder`].
    pub fn find(&self, options: &ClientOptions) -> Result<PathBuf> {
        let named = options.plugin.clone().or_else(|| {
            var_os("PJRT_LIBRARY_PATH").filter(|path| !path.is_empty()).map(Into::into)
        });
        if let Some(path) = named {
            return if path.is_file() {
                Ok(path)
            } else {
                Err(Error::NotFound(format!("the plugin {} is not a file", path.display())))
            };
        }
        let mut candidates =
            python_packages().chain(plugin_folder()).map(|folder| folder.join(self.library));
        let Self { package, command, .. } = self;
        candidates.find(|path| path.is_file()).ok_or_else(|| {
            Error::NotFound(format!("its plugin is missing; run `{command}`, install the wheel `{package}`, or set PJRT_LIBRARY_PATH"))
        })
    }

    /// Finds the library and loads it.
    pub fn load(&self, options: &ClientOptions) -> Result<Plugin> {
        Plugin::load(&self.find(options)?)
    }
}

/// The folder into which `cargo xtask plugins` unpacks wheels: `meshloom/plugins` in the user's cache.
pub fn plugin_folder() -> Option<PathBuf> {
    let cache = var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    Some(cache.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("meshloom/plugins"))
}

/// The package folders of the active environment, of each Python on the path, and of the user.
fn python_packages() -> impl Iterator<Item = PathBuf> {
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(var_os).map(PathBuf::from);
    let on_path: Vec<_> =
        split_paths(&var_os("PATH").unwrap_or_default()).filter(|bin| bin.is_absolute()).collect();
    let on_path = on_path.into_iter().filter_map(|bin| bin.parent().map(Path::to_path_buf));
    let prefixes =
        active.chain(on_path).chain(std::env::home_dir().map(|home| home.join(".local")));
    prefixes.flat_map(|prefix| {
        let entries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
        let mut pythons: Vec<_> = entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"))
            .map(|entry| entry.path())
            .collect();
        pythons.sort();
        pythons
            .into_iter()
            .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)))
    })
}
