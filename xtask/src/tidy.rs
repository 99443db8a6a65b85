//! `cargo xtask tidy`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{self, cargo};

const ARCHITECTURE: &str = "docs/architecture.md";

pub(crate) fn run() -> Result<()> {
    let metadata: Value =
        serde_json::from_str(&shell::output(&mut cargo("metadata --no-deps --format-version 1"))?)?;
    let order = crate_order(&fs::read_to_string(ARCHITECTURE).context(ARCHITECTURE)?);
    let mut faults = Vec::new();
    for package in metadata["packages"].as_array().context("cargo lists no packages")? {
        check_package(package, &order, &mut faults)?;
    }
    for page in files(Path::new("."), "md")? {
        check_links(&page, &mut faults)?;
    }
    ensure!(faults.is_empty(), "the tree is untidy:\n  {}", faults.join("\n  "));
    println!("The crates' order, their dependencies and the links in the docs are right.");
    Ok(())
}

/// Each crate's place among the names in the first column of the page's tables.
fn crate_order(page: &str) -> BTreeMap<String, usize> {
    let cells = page.lines().filter_map(|line| line.strip_prefix('|')?.split('|').next());
    let names = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    let mut order = BTreeMap::new();
    for (place, name) in names.enumerate() {
        order.entry(short(name).into()).or_insert(place);
    }
    order
}

fn short(name: &str) -> &str {
    name.trim_start_matches("meshloom-")
}

fn check_package(
    package: &Value,
    order: &BTreeMap<String, usize>,
    faults: &mut Vec<String>,
) -> Result<()> {
    let name = package["name"].as_str().unwrap_or_default();
    let folder =
        Path::new(package["manifest_path"].as_str().unwrap_or_default()).with_file_name("");
    let source =
        files(&folder, "rs")?.iter().map(fs::read_to_string).collect::<Result<String, _>>()?;
    let place = order.get(short(name));
    if package["publish"].is_null() && place.is_none() {
        faults.push(format!("{ARCHITECTURE} does not list `{name}`"));
    }
    for dependency in package["dependencies"].as_array().into_iter().flatten() {
        let used = dependency["name"].as_str().unwrap_or_default();
        if !names_crate(&source, dependency["rename"].as_str().unwrap_or(used)) {
            faults.push(format!("`{name}` does not use its dependency `{used}`"));
        }
        let is_in_workspace = dependency["kind"].is_null() && dependency["path"].is_string();
        if is_in_workspace
            && let Some(place) = place
            && order.get(short(used)).is_some_and(|other| other > place)
        {
            faults
                .push(format!("`{name}` depends on `{used}`, which {ARCHITECTURE} lists after it"));
        }
    }
    Ok(())
}

/// Whether `source` has a path that starts with the crate, or imports it under another name.
fn names_crate(source: &str, name: &str) -> bool {
    let name = name.replace('-', "_");
    source.match_indices(&name).any(|(at, _)| {
        let before = &source[..at];
        let after = &source[at + name.len()..];
        let is_imported = before.ends_with("use ") && after.starts_with(';');
        !before.ends_with(|c: char| c.is_alphanumeric() || c == '_')
            && (after.starts_with("::") || after.starts_with(" as ") || is_imported)
    })
}

fn check_links(page: &Path, faults: &mut Vec<String>) -> Result<()> {
    let text = fs::read_to_string(page)?;
    let targets = prose(&text)
        .flat_map(|line| line.split("](").skip(1))
        .filter_map(|rest| rest.split(')').next());
    for target in targets.filter(|target| !target.contains("://")) {
        let (file, heading) = target.split_once('#').unwrap_or((target, ""));
        let path = if file.is_empty() { page.into() } else { page.with_file_name(file) };
        let is_alive = path.exists()
            && (heading.is_empty()
                || anchors(&fs::read_to_string(&path)?).any(|anchor| anchor == heading));
        if !is_alive {
            faults.push(format!("{} links to {target}, which does not exist", page.display()));
        }
    }
    Ok(())
}

/// The lines outside code blocks.
fn prose(text: &str) -> impl Iterator<Item = &str> {
    text.split("```").step_by(2).flat_map(str::lines)
}

/// The names under which GitHub lets a link reach each heading.
fn anchors(text: &str) -> impl Iterator<Item = String> {
    prose(text).filter(|line| line.starts_with('#')).map(|heading| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    })
}

fn files(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let path = entry.path();
        let name = entry.file_name();
        if path.is_dir() && name != "target" && !name.to_string_lossy().starts_with('.') {
            found.extend(files(&path, extension)?);
        } else if path.extension().is_some_and(|found| found == extension) {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backward_or_unused_dependency_and_a_dead_link_are_found() {
        let folder = tempfile::tempdir().unwrap();
        let page = folder.path().join("page.md");
        fs::write(&page, "# The `Top`\n| `low`, `high` | `x` |\n[a](#the-top) [b](#end) [c](gone.md) [d](lib.rs)").unwrap();
        fs::write(folder.path().join("lib.rs"), "use meshloom_high::Half; // not_half::f16")
            .unwrap();
        let dependencies =
            serde_json::json!([{ "name": "meshloom-high", "path": "" }, { "name": "half" }]);
        let package = serde_json::json!({ "name": "meshloom-low", "manifest_path": page, "dependencies": dependencies });
        let mut faults = Vec::new();
        check_package(&package, &crate_order(&fs::read_to_string(&page).unwrap()), &mut faults)
            .unwrap();
        check_links(&page, &mut faults).unwrap();
        let expected = ["lists after it", "dependency `half`", "#end", "gone.md"];
        assert!(
            faults.len() == 4
                && faults.iter().zip(expected).all(|(fault, words)| fault.contains(words)),
            "{faults:?}"
        );
    }
}
