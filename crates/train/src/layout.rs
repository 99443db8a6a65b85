//! What the names of a mesh's axes mean for training. Only the parameters and the batch are
//! marked; the compiler decides the rest.

use meshloom_mesh::{Mesh, suggest};
use meshloom_sharding::{Entry, Spec};
use meshloom_tensor::{Layout, Tensor};

use crate::{Error, Recipe, Result};

const AXES: [&str; 5] = ["data", "fsdp", "tensor", "sequence", "stage"];

/// `usual`, or nothing under auto-sharding, with the recipe's own rules on top.
pub(crate) fn of_parameters(recipe: &Recipe, mesh: &Mesh, usual: Layout) -> Result<Layout> {
    let ruled =
        recipe.rules.iter().flat_map(|(_, spec)| spec.entries()).flat_map(|entry| match entry {
            Entry::Axes(names) => &names[..],
            Entry::Open => &[],
        });
    let ruled: Vec<_> = ruled.filter_map(|name| mesh.find_axis(name).ok()).collect();
    for (index, (name, size)) in mesh.shape().axes().iter().enumerate() {
        if *size > 1
            && !recipe.compiler.auto
            && !AXES.contains(&name.as_str())
            && !ruled.contains(&index)
        {
            let (known, hint) = (AXES.join(", "), suggest(name, AXES));
            return Err(Error::Setting(format!(
                "nothing would use the mesh axis `{name}`: call it one of {known}, name it in a rule, or use auto-sharding{hint}"
            )));
        }
    }
    let base = if recipe.compiler.auto { Layout::auto() } else { usual };
    Ok(recipe.rules.iter().fold(base, |layout, (pattern, spec)| layout.rule(pattern, spec.clone())))
}

/// Splits the rows over `data` and `fsdp`, and their tokens over `sequence`.
pub(crate) fn mark_rows(recipe: &Recipe, mesh: &Mesh, rows: &Tensor) -> Tensor {
    if recipe.compiler.auto {
        return rows.clone();
    }
    let entry = |dim| {
        let wanted: &[&str] =
            [&["data", "fsdp"][..], &["sequence"]].get(dim).copied().unwrap_or_default();
        Entry::Axes(
            wanted
                .iter()
                .filter(|name| mesh.find_axis(name).is_ok())
                .map(|&name| name.into())
                .collect(),
        )
    };
    rows.mark_sharding(mesh, Spec::new((0..rows.rank()).map(entry)))
}
