//! `cargo xtask plugins`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell;

/// Fetches XLA's CPU plugin from its pinned wheel, into the folder where backends look for it.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Also fetch the TPU and CUDA plugins, and what the latter needs to compile.
    #[arg(long)]
    all: bool,
}

/// Which backend a wheel is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Plugin {
    Cpu,
    Gpu,
    Tpu,
}

impl Plugin {
    pub(crate) const ALL: [Self; 3] = [Self::Cpu, Self::Gpu, Self::Tpu];

    fn wheels(self) -> &'static [&'static str] {
        match self {
            Self::Cpu => &["xla-cpu-pjrt==0.0.1"],
            Self::Gpu => {
                &["jax-cuda13-pjrt==0.12.1", "nvidia-cuda-nvcc==13.5.37", "nvidia-nvvm==13.5.79"]
            }
            Self::Tpu => &["libtpu==0.0.55"],
        }
    }

    /// Fetches its wheels, unless they are there.
    pub(crate) fn fetch(self) -> Result<()> {
        for wheel in self.wheels() {
            fetch(wheel, &folder()?).with_context(|| format!("cannot fetch {wheel}"))?;
        }
        Ok(())
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    for plugin in if args.all { &Plugin::ALL[..] } else { &[Plugin::Cpu] } {
        plugin.fetch()?;
    }
    eprintln!("The plugins are in {}.", folder()?.display());
    Ok(())
}

/// The same as `meshloom_pjrt::plugin_folder`, which would be slow to build for this.
fn folder() -> Result<PathBuf> {
    let cache =
        std::env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Ok(cache.context("neither XDG_CACHE_HOME nor HOME is set")?.join("meshloom/plugins"))
}

/// Unpacks a wheel beside the others, as pip would, unless its mark says that this has been done.
fn fetch(wheel: &str, folder: &Path) -> Result<()> {
    let mark = folder.join(format!("{wheel}.done"));
    if mark.exists() {
        return Ok(());
    }
    eprintln!("Fetching {wheel}; this happens once.");
    let download = folder.join(format!("download-{}", std::process::id()));
    let pip = "-m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 --dest";
    shell::run(Command::new("python3").args(pip.split(' ')).arg(&download).arg(wheel))?;
    for file in fs::read_dir(&download)? {
        shell::run(
            Command::new("python3")
                .args(["-m", "zipfile", "--extract"])
                .arg(file?.path())
                .arg(folder),
        )?;
    }
    fs::remove_dir_all(&download)?;
    // Unpacking loses the mode of CUDA's assembler and linker.
    let programs = folder.join("nvidia/cu13/bin");
    if programs.exists() {
        shell::run(Command::new("chmod").args(["-R", "+x"]).arg(programs))?;
    }
    Ok(fs::write(mark, "")?)
}
