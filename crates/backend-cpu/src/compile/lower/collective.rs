//! Collectives, without the padding of an uneven split.
//!
//! The partitioner pads a dimension to a whole number of shards before a reduce-scatter, and cuts
//! that padding off after an all-gather. With 512 devices and 96 rows, most of the tensor would be
//! padding. Here the whole tensor keeps its own size, and the last shards hold less of it, or nothing.

use meshloom_ir::{Collective, Node, Op, Padding, Type};
use meshloom_mesh::Axes;

use super::Lowering;
use crate::plan::Kernel;
use crate::view::View;

impl Lowering<'_> {
    pub(super) fn collective(
        &mut self,
        node: &Node,
        axes: &Axes,
        kind: &Collective,
        x: &[View],
    ) -> Vec<View> {
        let mut operands = x.to_vec();
        let mut types = self.graph.types(&node.results);
        match *kind {
            Collective::AllGather(dim) if let Some(cut) = self.cut_type(node, dim) => {
                types[0] = cut
            }
            Collective::ReduceScatter(dim) if let Some(unpadded) = self.unpadded(node, dim) => {
                operands[0] = unpadded;
            }
            _ => {}
        }
        let reads = operands.iter().map(|view| self.dense(view)).collect();
        let writes: Vec<_> = types.iter().map(|ty| self.fresh(ty)).collect();
        let kernel =
            Kernel::Collective { axes: axes.clone(), kind: kind.clone(), in_background: false };
        self.push(kernel, reads, writes.clone());
        writes
    }

    /// The result's type cut to the front of `dim`, if nothing reads the rest. The slice that says so
    /// is then a view of all of it.
    fn cut_type(&self, node: &Node, dim: usize) -> Option<Type> {
        let Op::Slice { start, shape, strides } = &self.sole_readers[node.results[0].index()]?.op
        else {
            return None;
        };
        let mut ty = self.graph.ty(node.results[0]).clone();
        ty.shape[dim] = shape[dim];
        (start[dim] == 0 && strides[dim] == 1 && shape[dim] > 0).then_some(ty)
    }

    /// The operand before zeros were put at the end of `dim`, if they were.
    fn unpadded(&self, node: &Node, dim: usize) -> Option<View> {
        let Node { op: Op::Pad(padding), operands, .. } = self.graph.producer(node.operands[0])?
        else {
            return None;
        };
        let mut at_the_end = vec![Padding::default(); padding.len()];
        at_the_end[dim].high = padding[dim].high.max(0);
        let is_zero = self.graph.splat(operands[1]).is_some_and(|fill| fill.float() == 0.0);
        let unpadded = self.view(operands[0]);
        (*padding == at_the_end && is_zero && unpadded.elements() > 0).then_some(unpadded)
    }
}
