//! What can be wrong with a mesh, and help for misspelt names.

use crate::{Device, MAX_DEVICES};

/// The result of building or querying a mesh.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A mesh that cannot be built, or an axis that it lacks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant and fields")]
pub enum Error {
    #[error("cannot read the mesh `{text}`: {cause}; write it like `x=2,y=4` or `2,4`")]
    Syntax { text: String, cause: String },
    #[error("`{0}` cannot name an axis: use letters, digits and `_`, starting with a letter")]
    BadName(String),
    #[error("two mesh axes are called `{0}`")]
    RepeatedName(String),
    #[error("mesh axis `{0}` has size 0")]
    EmptyAxis(String),
    #[error("a mesh has at most {MAX_DEVICES} devices")]
    TooManyDevices,
    #[error("the mesh `{shape}` needs {needed} devices, but {given} were given")]
    DeviceCount { shape: String, needed: usize, given: usize },
    #[error("device {0} appears twice in the mesh")]
    RepeatedDevice(Device),
    #[error("a mesh cannot join devices of two backends, {0} and {1}")]
    MixedBackends(Device, Device),
    #[error("the mesh `{shape}` has no axis `{name}`{hint}")]
    UnknownAxis { name: String, shape: String, hint: String },
    #[error("cannot read the target `{text}`: {cause}")]
    Target { text: String, cause: String },
}

/// `"; did you mean ...?"` with the candidates nearest to `word`, or nothing if none is near.
///
/// ```
/// assert_eq!(meshloom_mesh::suggest("tensro", ["data", "tensor"]), "; did you mean `tensor`?");
/// assert_eq!(meshloom_mesh::suggest("expert", ["data", "tensor"]), "");
/// ```
pub fn suggest(word: &str, candidates: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let word: String = word.chars().take(200).flat_map(char::to_lowercase).collect();
    let reach = word.len().div_ceil(3);
    let mut near: Vec<(usize, String)> = candidates
        .into_iter()
        .filter_map(|candidate| {
            let lower = candidate.as_ref().to_lowercase();
            let distance = strsim::osa_distance(&word, &lower);
            let is_part = word.len() >= 3 && lower.contains(&word);
            (distance <= reach || is_part).then(|| (distance, format!("`{}`", candidate.as_ref())))
        })
        .collect();
    near.sort();
    near.dedup();
    let Some(&(best, _)) = near.first() else { return String::new() };
    let names: Vec<_> = near.into_iter().filter(|n| n.0 == best).take(3).map(|n| n.1).collect();
    format!("; did you mean {}?", names.join(" or "))
}
