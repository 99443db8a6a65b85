//! Norms of gradients, and clipping by them.

use meshloom_ir::DType;
use meshloom_tensor::{Role, Tensor, Tree};

/// The Euclidean norm of all of a tree's elements, in `f32`.
#[track_caller]
pub fn global_norm(tree: &impl Tree) -> Tensor {
    let mut total = Tensor::zeros([]);
    for tensor in present(tree) {
        total = total + tensor.cast(DType::F32).square().sum(..);
    }
    total.sqrt()
}

/// The largest magnitude among a tree's elements, in `f32`.
#[track_caller]
pub fn global_max_norm(tree: &impl Tree) -> Tensor {
    let mut largest = Tensor::zeros([]);
    for tensor in present(tree) {
        largest = largest.maximum(tensor.cast(DType::F32).abs().max(..));
    }
    largest
}

/// Scales `gradients`, whose norm is `norm`, down so that it is at most `limit`.
#[track_caller]
pub fn clip_by_norm<M: Tree>(gradients: &M, norm: &Tensor, limit: f64) -> M {
    let scale = (limit / (norm + 1e-6)).minimum(1);
    gradients.map(|gradient| gradient * scale.cast(gradient.dtype()))
}

/// The tensors that are not absent gradients. Those are zeros, which would only cost time.
fn present(tree: &impl Tree) -> impl Iterator<Item = &Tensor> {
    tree.tensors().into_iter().filter(|tensor| tensor.role() != Role::AbsentGradient)
}
