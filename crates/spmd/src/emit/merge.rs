//! Ops whose parts' results are merged by something other than a sum.

use meshloom_ir::FactorKind::Merge;
use meshloom_ir::{BinaryOp, Builder, Collective, IndexDims, Op, Reducer, Value, Values};
use meshloom_mesh::Axes;
use smallvec::smallvec;

use super::device::{collective, with_each};
use super::local::Task;

impl Task<'_> {
    pub(super) fn reduce(self, b: &mut Builder, reducer: Reducer, mut x: Values) -> Values {
        let tensors = self.node.results.len();
        for i in 0..tensors {
            let dtype = self.operand(i).dtype;
            let identity = x
                .get(tensors + i)
                .copied()
                .unwrap_or_else(|| b.scalar(dtype, reducer.identity(dtype)));
            x[i] = self.mask(b, i, Merge, x[i], identity);
        }
        let parts = b.copy(self.node, &x);
        let axes = self.merged_axes(0);
        if axes.is_empty() {
            return parts;
        }
        if reducer != Reducer::Region {
            return smallvec![self.exchange(
                b,
                Collective::AllReduce(reducer),
                &axes.sorted(),
                parts[0]
            )];
        }
        for (slot, part) in x.iter_mut().zip(parts) {
            let row = [&[1], b.shape(part)].concat();
            let row = b.reshape(part, &row);
            *slot = self.exchange(b, Collective::AllGather(0), &axes, row);
        }
        b.node(Op::Reduce { dims: vec![0], reducer }, &x, self.node.regions.clone())
    }

    /// Each device nominates its own best, and all choose among the nominees.
    pub(super) fn top_k(self, b: &mut Builder, k: usize, x: Value) -> Values {
        let Some(split) = self.splits(0, Merge).next() else { return b.copy(self.node, &[x]) };
        let dtype = self.operand(0).dtype;
        let lowest = b.scalar(dtype, Reducer::Max.identity(dtype));
        let x = self.mask(b, 0, Merge, x, lowest);
        let own = b.node(Op::TopK(k.min(split.block())), &[x], Vec::new());
        let offset = split.offset(b);
        let own = [own[0], with_each(b, BinaryOp::Add, own[1], offset)];
        let [values, indices] =
            own.map(|own| self.exchange(b, Collective::AllGather(split.dim), split.axes, own));
        let best = b.node(Op::TopK(k), &[values], Vec::new());
        let dims = IndexDims {
            indexed: vec![split.dim],
            batch: (0..split.dim).map(|dim| (dim, dim)).collect(),
        };
        smallvec![best[0], b.op(Op::Gather(dims), &[indices, best[1]])]
    }

    /// The axes over which the results must be merged, by the dimensions of an operand.
    pub(super) fn merged_axes(self, operand: usize) -> Axes {
        self.splits(operand, Merge).flat_map(|split| split.axes.to_vec()).collect()
    }

    pub(super) fn exchange(
        self,
        b: &mut Builder,
        kind: Collective,
        axes: &Axes,
        x: Value,
    ) -> Value {
        b.origin.reason = Some(
            format!("{} merges its results over a split dimension", self.node.op.name()).into(),
        );
        let merged = collective(b, kind, axes, x);
        b.origin.reason = None;
        merged
    }
}
