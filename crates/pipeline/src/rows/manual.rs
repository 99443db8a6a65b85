//! Microbatches through manual regions, and through the collectives in them.
//!
//! A region sees one device's shards. If each shard has a whole number of rows for every microbatch,
//! then microbatch `j` has the rows `j`, `j + m`... of each shard, just as of the whole batch. So the
//! region is split like any graph. Its own batch is taken to be `m` rows, one for each microbatch,
//! of which a shard holds several in turn.

use std::sync::Arc;

use meshloom_ir::{Collective, Node, Op, Reducer};
use meshloom_sharding::Sharding;

use super::regions::split_region;
use super::{
    Batch, MIXES_ROWS, NEEDS_STATISTIC, Part, Piece, Splitter, refuse, values_of, with_parts,
};
use crate::Result;

const UNEVEN: &str = "the microbatches must divide the rows that each device has in it";

impl Splitter<'_> {
    pub(super) fn manual(
        &mut self,
        node: &Node,
        inputs: &[Sharding],
        outputs: &[Sharding],
        operands: &[Piece],
    ) -> Result<Vec<Piece>> {
        let region = &node.regions[0];
        let outside = self.batch;
        let inside = Batch { size: outside.microbatches, ..outside };
        // The same rows in a tensor of another shape, or with another size of batch.
        let moved = |part: Part, from: (&[usize], Batch), to: (&[usize], Batch), why| {
            let Part::Rows(rows) = part else { return Ok(part) };
            let stride = rows.stride(from.0, from.1.size);
            rows.with_stride(stride, to.0, to.1.size)
                .map(Part::Rows)
                .ok_or_else(|| refuse(node, why))
        };
        if !outside.size.is_multiple_of(outside.microbatches) {
            return Err(refuse(node, UNEVEN));
        }

        let mut arguments = Vec::new();
        for (index, operand) in operands.iter().enumerate() {
            let whole = self.graph.shape(node.operands[index]);
            let shard = region.shape(region.inputs()[index]);
            let part = moved(operand.part, (whole, outside), (shard, inside), UNEVEN)?;
            let ty = self.b.ty(operand.value);
            arguments.push((ty.with_shape(inputs[index].padded_shape(&ty.shape)), part));
        }
        let split = split_region(region, arguments.into_iter(), inside)?;
        let mut parts = Vec::new();
        for (index, &part) in split.outputs.iter().enumerate() {
            let shard = region.shape(region.outputs()[index]);
            let whole = self.graph.shape(node.results[index]);
            parts.push(moved(part, (shard, inside), (whole, outside), MIXES_ROWS)?);
        }

        let mut values = values_of(operands);
        values.push(outside.index);
        let inputs = [inputs, &[Sharding::replicated(0)]].concat();
        let op = Op::Manual { inputs, outputs: outputs.to_vec() };
        Ok(with_parts(self.b.node(op, &values, vec![Arc::new(split.graph)]), parts))
    }

    /// A collective among `group` devices. All of them are at the same microbatch, so rows meet only
    /// rows of their own.
    pub(super) fn collective(
        &mut self,
        node: &Node,
        kind: &Collective,
        group: usize,
        operands: &[Piece],
    ) -> Result<Vec<Piece>> {
        let is_linear = !matches!(kind, Collective::AllReduce(reducer) if *reducer != Reducer::Sum);
        let cut_dim = match *kind {
            Collective::ReduceScatter(dim) | Collective::AllToAll { split: dim, .. } => Some(dim),
            Collective::AllReduce(_) | Collective::AllGather(_) | Collective::Permute(_) => None,
        };
        let mut parts = Vec::new();
        for (index, operand) in operands.iter().enumerate() {
            parts.push(match operand.part {
                Part::PartialSum if !is_linear => return Err(refuse(node, NEEDS_STATISTIC)),
                // Each part that is cut off must have rows of every microbatch.
                Part::Rows(rows)
                    if cut_dim == Some(rows.dim) && !rows.outer.is_multiple_of(group) =>
                {
                    return Err(refuse(node, UNEVEN));
                }
                Part::Rows(rows) => {
                    let stride =
                        rows.stride(self.graph.shape(node.operands[index]), self.batch.size);
                    let result = self.graph.shape(node.results[index]);
                    let rows = rows.with_stride(stride, result, self.batch.size);
                    Part::Rows(rows.ok_or_else(|| refuse(node, UNEVEN))?)
                }
                part => part,
            });
        }
        Ok(with_parts(self.b.copy(node, &values_of(operands)), parts))
    }
}
