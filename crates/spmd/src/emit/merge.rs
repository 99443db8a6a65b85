//! Ops whose parts' results are merged by something other than a sum.

use meshloom_ir::FactorKind::Merge;
use meshloom_ir::{BinaryOp, Builder, Collective, IndexDims, Op, Reducer, Value, Values};
use meshloom_mesh::Axes;
use smallvec::smallvec;

use super::device::{collective, with_each};
use super::local::ShardedOp;

impl ShardedOp<'_> {
    /// Each device reduces its shard, and then all reduce their results.
    pub(super) fn reduce(self, b: &mut Builder, reducer: Reducer, mut shards: Values) -> Values {
        // With a region, the tensors are followed by their identities.
        let tensors = self.node.results.len();
        for operand in 0..tensors {
            let dtype = self.operand(operand).dtype;
            let identity = match shards.get(tensors + operand) {
                Some(&given) => given,
                None => b.scalar(dtype, reducer.identity(dtype)),
            };
            shards[operand] = self.mask(b, operand, Merge, shards[operand], identity);
        }
        let parts = b.copy(self.node, &shards);
        let axes = self.merged_axes(0);
        if axes.is_empty() {
            return parts;
        }
        if reducer != Reducer::Region {
            let all_reduce = Collective::AllReduce(reducer);
            return smallvec![self.exchange(b, all_reduce, &axes.sorted(), parts[0])];
        }
        // No collective takes a region, so every device stacks all parts and reduces the stack.
        for (operand, part) in parts.into_iter().enumerate() {
            let one_row = [&[1], b.shape(part)].concat();
            let row = b.reshape(part, &one_row);
            shards[operand] = self.exchange(b, Collective::AllGather(0), &axes, row);
        }
        b.node(Op::Reduce { dims: vec![0], reducer }, &shards, self.node.regions.clone())
    }

    /// Each device takes the top of its shard, and all take the top of those candidates.
    pub(super) fn top_k(self, b: &mut Builder, k: usize, shard: Value) -> Values {
        let Some(split) = self.splits(0, Merge).next() else { return b.copy(self.node, &[shard]) };
        let dtype = self.operand(0).dtype;
        let lowest = b.scalar(dtype, Reducer::Max.identity(dtype));
        let shard = self.mask(b, 0, Merge, shard, lowest);
        let local = b.node(Op::TopK(k.min(split.block())), &[shard], Vec::new());
        let offset = split.offset(b);
        let global_indices = with_each(b, BinaryOp::Add, local[1], offset);
        let gather = Collective::AllGather(split.dim);
        let candidates = self.exchange(b, gather.clone(), split.axes, local[0]);
        let candidate_indices = self.exchange(b, gather, split.axes, global_indices);

        let best = b.node(Op::TopK(k), &[candidates], Vec::new());
        let rows = (0..split.dim).map(|dim| (dim, dim)).collect();
        let by_row = IndexDims { indexed: vec![split.dim], batch: rows };
        smallvec![best[0], b.op(Op::Gather(by_row), &[candidate_indices, best[1]])]
    }

    /// The axes over which the results must be merged, by the dimensions of an operand.
    pub(super) fn merged_axes(self, operand: usize) -> Axes {
        self.splits(operand, Merge).flat_map(|split| split.axes.to_vec()).collect()
    }

    /// A collective that merges results, with that as its reason in the plan.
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
