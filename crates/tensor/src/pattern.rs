//! Patterns for the paths of a tree, such as `layers.*.mlp.**`.

use meshloom_ir::Origin;
use meshloom_mesh::suggest;

use crate::Tensor;

/// The most paths that an error lists.
const LISTED_PATHS: usize = 24;

/// For each of the `named` tensors, whether `pattern` matches its path. If it matches none, the
/// error says so, and what was probably meant.
pub(crate) fn select(pattern: &str, named: &[(String, &Tensor)]) -> Result<Vec<bool>, String> {
    let selected: Vec<_> = named.iter().map(|(path, _)| matches(pattern, path)).collect();
    if selected.contains(&true) {
        return Ok(selected);
    }
    let mut known: Vec<_> = named.iter().map(|(path, _)| Origin::pattern(path)).collect();
    known.sort();
    known.dedup();
    let mut hint = suggest(pattern, &known);
    if hint.is_empty() {
        known.truncate(LISTED_PATHS);
        hint = format!("; there are {}", known.join(", "));
    }
    Err(format!("`{pattern}` matches no tensor{hint}"))
}

pub(crate) fn matches(pattern: &str, path: &str) -> bool {
    let (mut pattern, path) = (pattern.as_bytes(), path.as_bytes());
    // For each length, whether the pattern so far matches that much of the path.
    let mut reach = vec![false; path.len() + 1];
    reach[0] = true;
    while let [first, rest @ ..] = pattern {
        let crosses_steps = pattern.starts_with(b"**");
        if *first == b'*' {
            (0..path.len())
                .for_each(|at| reach[at + 1] |= reach[at] && (crosses_steps || path[at] != b'.'));
        } else {
            (0..path.len()).rev().for_each(|at| reach[at + 1] = reach[at] && path[at] == *first);
            reach[0] = false;
        }
        pattern = rest;
    }
    reach[path.len()]
}
