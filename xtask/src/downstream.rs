//! `cargo xtask downstream`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{self, cargo, root};

/// A crate outside the workspace.
struct Project {
    name: &'static str,
    /// The name of its only source file.
    file: &'static str,
    code: &'static str,
    /// All of Meshloom's crates that it depends on.
    dependencies: &'static [&'static str],
}

const PROGRAMS: [Project; 4] = [
    Project {
        name: "sharding",
        file: "main.rs",
        code: include_str!("../downstream/sharding.rs"),
        dependencies: &["meshloom-sharding"],
    },
    Project {
        name: "schedules",
        file: "main.rs",
        code: include_str!("../downstream/schedules.rs"),
        dependencies: &["meshloom-pipeline"],
    },
    Project {
        name: "model",
        file: "main.rs",
        code: include_str!("../downstream/model.rs"),
        dependencies: &["meshloom"],
    },
    Project {
        name: "host",
        file: "main.rs",
        code: include_str!("../downstream/host.rs"),
        dependencies: &["meshloom-backend"],
    },
];

/// A backend in a library, which the program `host` links.
const BACKEND: Project = Project {
    name: "outside",
    file: "lib.rs",
    code: include_str!("../downstream/backend.rs"),
    dependencies: &["meshloom-backend", "meshloom-eval", "meshloom-ir", "meshloom-mesh"],
};

impl Project {
    /// Writes the crate under `folder`. Meshloom comes from `source`, and `more` ends the manifest.
    fn write(&self, folder: &Path, source: &str, more: &str) -> Result<()> {
        let name = self.name;
        let sources = folder.join(name).join("src");
        fs::create_dir_all(&sources)?;
        fs::write(sources.join(self.file), self.code)?;
        let mut manifest =
            format!("[package]\nname = {name:?}\nedition = \"2024\"\n[dependencies]\n");
        for dependency in self.dependencies {
            manifest += &format!("{dependency} = {{ {source} }}\n");
        }
        Ok(fs::write(folder.join(name).join("Cargo.toml"), manifest + more)?)
    }
}

pub(crate) fn run() -> Result<()> {
    // The projects lie outside the checkout, and only their build products are kept in it.
    let scratch = tempfile::tempdir()?;
    let target = root().join("target/downstream");
    let url = format!("file://{}", root().display());
    use_crates(&scratch.path().join("git"), &target, &format!("git = {url:?}"), "")?;

    let patches = unpack(&scratch.path().join("crates"), &target)?;
    use_crates(
        &scratch.path().join("packaged"),
        &target,
        &format!("version = {:?}", version()?),
        &patches,
    )?;

    let mut install = cargo("install --locked --path crates/cli --root");
    shell::run(install.arg(scratch.path()))?;
    let mut train = Command::new(scratch.path().join("bin/meshloom"));
    let printed = shell::output(
        train.args(["train", "--steps", "30", "--json"]).current_dir(scratch.path()),
    )?;
    let losses: Vec<_> = printed
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok()?["loss"].as_f64())
        .collect();
    ensure!(
        losses.len() == 30 && losses[29] < 0.6 * losses[0],
        "the installed command did not learn: {losses:?}"
    );
    println!("The crates work from git and as packages, and the installed command trains.");
    Ok(())
}

/// Builds and runs each project on its own, with Meshloom's crates from `source`.
fn use_crates(folder: &Path, target: &Path, source: &str, patches: &str) -> Result<()> {
    BACKEND.write(folder, source, "")?;
    for program in PROGRAMS {
        let name = program.name;
        // Link-time optimisation is what could drop a backend that is only registered.
        let (plugin, profile) = if name == "host" {
            ("outside.path = \"../outside\"\n", "--release")
        } else {
            ("", "")
        };
        let more = format!(
            "{plugin}[profile.release]\nlto = true\n[profile.dev]\ndebug = false\n{patches}"
        );
        program.write(folder, source, &more)?;
        // Versions that the workspace has tested keep this from failing for another crate's sake.
        fs::copy("Cargo.lock", folder.join(name).join("Cargo.lock"))?;
        let mut run = cargo(&format!("run --quiet {profile}"));
        shell::run(run.current_dir(folder.join(name)).env("CARGO_TARGET_DIR", target))?;
    }
    Ok(())
}

/// Packages every crate, unpacks them in `folder`, and gives the table that puts them in the
/// registry's place.
fn unpack(folder: &Path, target: &Path) -> Result<String> {
    let mut package = cargo(
        "package --quiet --workspace --exclude xtask --exclude meshloom-tests --no-verify --allow-dirty",
    );
    shell::run(package.env("CARGO_TARGET_DIR", target))?;
    fs::create_dir_all(folder)?;
    let mut patches = String::from("[patch.crates-io]\n");
    let suffix = format!("-{}", version()?);
    for entry in fs::read_dir(target.join("package"))? {
        let archive = entry?.path();
        let file = archive.file_name().unwrap_or_default().to_string_lossy();
        if let Some(name) = file.strip_suffix(&format!("{suffix}.crate")) {
            // Fresh times make cargo rebuild what has changed since the last run.
            shell::run(Command::new("tar").arg("-xmzf").arg(&archive).current_dir(folder))?;
            patches += &format!("{name}.path = {:?}\n", folder.join(format!("{name}{suffix}")));
        }
    }
    Ok(patches)
}

fn version() -> Result<String> {
    let id = shell::output(&mut cargo("pkgid --package meshloom"))?;
    Ok(id.trim().rsplit(['#', '@']).next().context("cargo gave no version")?.into())
}
