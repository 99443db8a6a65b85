//! Ops whose parts' results are merged by something other than a sum.

use meshloom_ir::FactorKind::{Indexed, Merge, Sum};
use meshloom_ir::{
    BinaryOp, Builder, Collective, Composite, Direction, IndexDims, Op, Reducer, UnaryOp, Value,
    Values,
};
use meshloom_mesh::Axes;
use smallvec::smallvec;

use super::device::{collective, with_each};
use super::indexed::to_local;
use super::local::{Split, Task};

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

    /// A composite's local form sees indices relative to its shard, and a valid length.
    pub(super) fn composite(self, b: &mut Builder, op: &Composite, mut x: Values) -> Values {
        let split = match op {
            Composite::CrossEntropy => self.splits(0, Merge).next(),
            Composite::CrossEntropyBackward => self.splits(0, Indexed).next(),
            Composite::Attention { .. } => self.splits(1, Merge).next(),
            Composite::AttentionBackward { .. } => self.splits(1, Sum).next(),
            _ => None,
        };
        let Some(split) = split else { return b.copy(self.node, &x) };
        match op {
            Composite::CrossEntropy => {
                (x[1], x[2]) = (to_local(b, x[1], &split), local_limit(b, x[2], &split))
            }
            Composite::CrossEntropyBackward => x[1] = to_local(b, x[1], &split),
            _ => x[3] = local_limit(b, x[3], &split),
        }
        let parts = b.copy(self.node, &x);
        let sum = |b: &mut Builder, x| {
            self.exchange(b, Collective::AllReduce(Reducer::Sum), split.axes, x)
        };
        match op {
            Composite::CrossEntropy => {
                let picked = sum(b, parts[1]);
                smallvec![self.log_sum_exp(b, parts[0], split.axes).0, picked]
            }
            Composite::Attention { .. } => {
                let (lse, share) = self.log_sum_exp(b, parts[1], split.axes);
                let share = b.broadcast_like(share, parts[0], &[0, 1, 2, 3]);
                let weighted = b.mul(parts[0], share);
                smallvec![sum(b, weighted), lse]
            }
            _ => parts,
        }
    }

    /// The group's log-sum-exp, and this device's share of the sum.
    fn log_sum_exp(self, b: &mut Builder, own: Value, axes: &Axes) -> (Value, Value) {
        let top = self.exchange(b, Collective::AllReduce(Reducer::Max), axes, own);
        let any = b.compare_scalar(Direction::Ne, top, f64::NEG_INFINITY);
        let top = b.mask(any, top, 0);
        let below = b.sub(own, top);
        let weight = b.unary(UnaryOp::Exp, below);
        let total = self.exchange(b, Collective::AllReduce(Reducer::Sum), axes, weight);
        let (log, divisor) = (b.unary(UnaryOp::Log, total), b.mask(any, total, 1));
        (b.add(log, top), b.div(weight, divisor))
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

/// How many of this device's elements lie below a global limit, padding aside.
fn local_limit(b: &mut Builder, limit: Value, split: &Split<'_>) -> Value {
    let limit = b.clamp(limit, 0, split.size);
    let limit = to_local(b, limit, split);
    b.clamp(limit, 0, split.block())
}
