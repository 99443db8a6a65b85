//! What the built-in models' files and layouts have in common.

use meshloom_hub::{Repo, Result, Stored, Weights};
use meshloom_mesh::Mesh;
use meshloom_sharding::spec;
use meshloom_tensor::Layout;

/// The output layer of a language model, in its files and among its paths.
pub(crate) const HEAD: &str = "lm_head.weight";

/// Tensors that files hold and no model needs, since they are derived or only count steps.
const DERIVED: [&str; 4] =
    ["**.attn.bias", "**.attn.masked_bias", "**.inv_freq", "**.num_batches_tracked"];

pub(crate) fn weights(repo: &Repo) -> Result<Weights> {
    Ok(DERIVED.into_iter().fold(Weights::open(repo)?, Weights::ignore))
}

/// A tensor of the base model. A file of the base model alone lacks `prefix`.
pub(crate) fn in_base_model(prefix: &str, name: &str) -> Stored {
    Stored::named(format!("{prefix}.{name}")).alias(name)
}

/// Rules for the table `embedding`, and for the [`HEAD`] unless that is tied to it. Some axis
/// always splits the vocabulary, which lets the compiler leave a table where it is and move the
/// far smaller activations.
pub(crate) fn vocabulary_layout(mesh: &Mesh, embedding: &str, is_tied: bool) -> Layout {
    let has_tensor_axis = mesh.named_axis("tensor").is_ok_and(|axis| axis.size() > 1);
    let table = if has_tensor_axis { spec!["tensor", "fsdp"] } else { spec!["fsdp", _] };
    let layout = Layout::new().rule(embedding, table.clone());
    if is_tied { layout } else { layout.rule(HEAD, table) }
}
