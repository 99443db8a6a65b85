//! The layouts that the axis names `fsdp` and `tensor` stand for.

use meshloom_mesh::Mesh;
use meshloom_sharding::{Entry, Spec};
use meshloom_tensor::Layout;

/// Rules for a mesh, in which an axis that the mesh lacks leaves its dimension whole.
pub(crate) struct Rules<'a> {
    mesh: &'a Mesh,
    pub(crate) layout: Layout,
}

impl<'a> Rules<'a> {
    pub(crate) fn new(mesh: &'a Mesh) -> Self {
        Self { mesh, layout: Layout::new() }
    }

    /// Splits the dimensions of what each of `patterns` matches over `axes`, in order.
    pub(crate) fn split(mut self, patterns: &[&str], axes: &[&str]) -> Self {
        let entry = |&axis: &&str| {
            Entry::Axes(self.has(axis).then(|| axis.to_owned()).into_iter().collect())
        };
        let spec = Spec::new(axes.iter().map(entry));
        self.layout = patterns
            .iter()
            .fold(self.layout, |layout, &pattern| layout.rule(pattern, spec.clone()));
        self
    }

    /// Tables of `[vocabulary, width]`. Some axis always splits the vocabulary, which lets the
    /// compiler leave the table where it is and move the far smaller activations.
    pub(crate) fn vocabulary(self, patterns: &[&str]) -> Self {
        let axes = if self.has("tensor") { ["tensor", "fsdp"] } else { ["fsdp", ""] };
        self.split(patterns, &axes)
    }

    fn has(&self, axis: &str) -> bool {
        self.mesh.find_axis(axis).is_ok_and(|index| self.mesh.axis(index).size() > 1)
    }
}
