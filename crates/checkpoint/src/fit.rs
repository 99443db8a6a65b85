//! How a saved tensor may differ from the one that it is loaded into.
//!
//! These allowances let an optimizer load state that has moments for untrained tensors, moments in
//! 16 bits, or no master weights.

use std::fmt::Display;

use meshloom_ir::Type;
use meshloom_tensor::tree::{Attribute, Path, Visitor};
use meshloom_tensor::{Role, Tensor, Tree};

/// Whether `tensor` only holds a place, as an optimizer's moment of a frozen weight does. It takes
/// nothing from a checkpoint.
pub(crate) fn is_placeholder(tensor: &Tensor) -> bool {
    tensor.role() == Role::Frozen && tensor.ty().elements() == 0
}

/// Whether data of type `saved` can be loaded into `tensor`. A 16-bit float widens without loss.
pub(crate) fn fits(saved: &Type, tensor: &Tensor) -> bool {
    let widens =
        saved.dtype.is_float() && saved.with_dtype(saved.dtype.accumulator()) == *tensor.ty();
    saved == tensor.ty() || widens || is_placeholder(tensor)
}

/// The paths of a tree's `#[tree(optional)]` fields.
#[derive(Default)]
pub(crate) struct OptionalFields {
    current: Path,
    fields: Vec<String>,
}

impl OptionalFields {
    pub(crate) fn of(tree: &impl Tree) -> Self {
        let mut optional = Self::default();
        tree.visit(&mut optional);
        optional
    }

    /// Whether the tensor at `path` lies in one of the fields.
    pub(crate) fn contain(&self, path: &str) -> bool {
        self.fields.iter().any(|field| {
            let rest = path.strip_prefix(field);
            field.is_empty() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        })
    }
}

impl Visitor<'_> for OptionalFields {
    fn tensor(&mut self, _tensor: &Tensor) {}

    fn enter(&mut self, step: &dyn Display) {
        self.current.enter(step);
    }

    fn leave(&mut self) {
        self.current.leave();
    }

    fn begin(&mut self, attribute: Attribute) {
        if attribute == Attribute::Optional {
            self.fields.push(self.current.to_string());
        }
    }
}
