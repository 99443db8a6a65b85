//! What a tensor is to training, beside its value.

use meshloom_ir::{BinaryOp, Graph, Op, UnaryOp};

use crate::Tensor;

/// What a tensor is to [`value_and_grad`](crate::value_and_grad) and to optimizers. It belongs to
/// the handle, so two clones of one tensor may differ in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Any other tensor. A float in a model is trained, unless it lies in a buffer.
    #[default]
    Ordinary,
    /// A parameter that is not trained; see [`Tree::freeze`](crate::Tree::freeze).
    Frozen,
    /// Zeros in the place of a gradient that does not exist, as `None` is in PyTorch. An optimizer
    /// leaves that weight and its state as they are.
    ///
    /// Scaling or casting it, or adding another like it, gives an absent gradient again.
    AbsentGradient,
}

/// Roles.
impl Tensor {
    /// What the tensor is to training.
    pub fn role(&self) -> Role {
        self.1
    }

    /// The same value in another role.
    #[must_use]
    pub fn with_role(&self, role: Role) -> Self {
        Self(self.0.clone(), role)
    }
}

/// The roles of the outputs of `graph`, which is one tensor method on `operands`.
pub(crate) fn of_results(graph: &Graph, operands: &[&Tensor]) -> Vec<Role> {
    let mut absent = vec![false; graph.value_count()];
    for (input, operand) in graph.inputs().iter().zip(operands) {
        absent[input.index()] = operand.role() == Role::AbsentGradient;
    }
    for node in graph.nodes() {
        let is_absent = |operand: usize| absent[node.operands[operand].index()];
        let stays_zero = match node.op {
            Op::Binary(BinaryOp::Mul) => is_absent(0) || is_absent(1),
            Op::Binary(BinaryOp::Add | BinaryOp::Sub) => is_absent(0) && is_absent(1),
            Op::Binary(BinaryOp::Div)
            | Op::Unary(UnaryOp::Neg)
            | Op::Convert(_)
            | Op::Broadcast { .. } => is_absent(0),
            _ => false,
        };
        if stays_zero {
            absent[node.results[0].index()] = true;
        }
    }
    let role = |is_absent| if is_absent { Role::AbsentGradient } else { Role::Ordinary };
    graph.outputs().iter().map(|output| role(absent[output.index()])).collect()
}
