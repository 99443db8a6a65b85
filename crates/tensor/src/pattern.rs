//! Patterns for the paths of a tree, such as `layers.*.mlp.**`.

use meshloom_ir::Origin;
use meshloom_mesh::suggest;

use crate::Tensor;

/// The most paths that an error lists.
const LISTED_PATHS: usize = 24;

/// For each of the `named` tensors, whether `pattern` matches its path. If it matches none, the
/// error says so, and what was probably meant.
pub(crate) fn select(pattern: &str, named: &[(String, &Tensor)]) -> Result<Vec<bool>, String> {
    let selected: Vec<_> = named.iter().map(|(path, _)| path_matches(pattern, path)).collect();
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

/// Whether `pattern` matches all of `path`. `*` stands for any text within one step of the path,
/// and `**` for any text at all.
pub fn path_matches(pattern: &str, path: &str) -> bool {
    let pattern = pattern.as_bytes();
    let path = path.as_bytes();
    // Dynamic programming: for each length, whether the pattern so far matches that much of the path.
    let mut matched = vec![false; path.len() + 1];
    matched[0] = true;
    for (index, &symbol) in pattern.iter().enumerate() {
        if symbol == b'*' {
            let crosses_steps = pattern[index..].starts_with(b"**");
            for at in 0..path.len() {
                matched[at + 1] |= matched[at] && (crosses_steps || path[at] != b'.');
            }
        } else {
            for at in (0..path.len()).rev() {
                matched[at + 1] = matched[at] && path[at] == symbol;
            }
            matched[0] = false;
        }
    }
    matched[path.len()]
}
