//! Attention and its gradient, whose kernels read strided tensors of `f32` or bf16.

use meshloom_ir::{DType, Type};

use super::Lowering;
use crate::plan::Kernel;
use crate::view::View;

impl Lowering<'_> {
    /// `kernel` is either pass of attention, and `types` are its results'.
    pub(super) fn attention(&mut self, kernel: Kernel, x: &[View], types: &[Type]) -> Vec<View> {
        let op = match &kernel {
            Kernel::Attention(op) => op,
            Kernel::AttentionBackward(gradient) => &gradient.attention,
            _ => unreachable!("the kernel is attention's"),
        };
        let bias = op.operands(0..x.len()).bias;
        let mut reads = Vec::new();
        for (index, view) in x.iter().enumerate() {
            let view =
                if Some(index) == bias { self.as_float(view, DType::F32) } else { view.clone() };
            // It reads floats as matrices, and its bounds and seeds as slices.
            let is_matrices = view.dtype.is_float() && view.rank() >= 4 && view.has_dense_rows();
            reads.push(if is_matrices { self.stored(&view) } else { self.dense(&view) });
        }
        let writes: Vec<_> =
            types.iter().map(|ty| self.fresh(&ty.with_dtype(DType::F32))).collect();
        self.push(kernel, reads, writes.clone());
        writes.iter().zip(types).map(|(wide, ty)| self.as_float(wide, ty.dtype)).collect()
    }
}
