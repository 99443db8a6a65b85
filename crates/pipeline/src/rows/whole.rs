//! Takes a microbatch's rows of a value that does not depend on the batch.
//!
//! Such a value can still have a row for each of the batch's, as a dropout mask does. Making all of
//! it in every microbatch would be wasteful, so cheap ops are run again on the wanted rows alone.

use meshloom_ir::{Node, Op, Rule, Value, Values};

use super::{Rows, Splitter};

/// How many ops back the rows are followed, which bounds the recursion.
const LONGEST_CHAIN: usize = 64;

impl Splitter<'_> {
    /// The microbatch's `rows` of a whole value of the original graph.
    pub(super) fn rows_of_whole(&mut self, original: Value, rows: Rows) -> Value {
        self.rows_at_depth(original, rows, 0)
    }

    fn rows_at_depth(&mut self, original: Value, rows: Rows, depth: usize) -> Value {
        if let Some(&known) = self.taken.get(&(original, rows)) {
            return known;
        }
        let recomputed = match self.graph.producer(original) {
            Some(producer) if depth < LONGEST_CHAIN => self.recompute(producer, rows, depth + 1),
            _ => None,
        };
        let value =
            recomputed.unwrap_or_else(|| self.batch.take(self.b, self.values[original], rows));
        self.taken.insert((original, rows), value);
        value
    }

    /// Runs `node` for only these rows of its result, if it is an op for which that is cheap.
    fn recompute(&mut self, node: &Node, rows: Rows, depth: usize) -> Option<Value> {
        let whole = self.graph.shape(node.results[0]);
        let follows_rule = node.op.is_elementwise()
            || matches!(
                node.op,
                Op::Iota { .. } | Op::Broadcast { .. } | Op::Transpose(_) | Op::Constrain(_)
            );
        match &node.op {
            Op::Iota { ty, dim } if *dim == rows.dim => {
                let indices = self.batch.indices(self.b, rows, whole[*dim]);
                let indices = self.b.convert(indices, ty.dtype);
                Some(self.b.broadcast(indices, &self.batch.shrunk(whole, rows), &[*dim]))
            }
            Op::Reshape(_) => {
                let source = node.operands[0];
                let before = rows.reshaped(whole, self.graph.shape(source), self.batch.size)?;
                let operand = self.rows_at_depth(source, before, depth);
                Some(self.b.reshape(operand, &self.batch.shrunk(whole, rows)))
            }
            op if follows_rule => {
                let rule = Rule::of(self.graph, node);
                let factor = usize::from(*rule.results[0][rows.dim].first()?);
                let mut operands = Values::new();
                for (&operand, dims) in node.operands.iter().zip(&rule.operands) {
                    operands.push(match Rule::dim_of(dims, factor) {
                        Some(dim) => self.rows_at_depth(operand, Rows { dim, ..rows }, depth),
                        None => self.values[operand],
                    });
                }
                Some(self.b.op(op.resized(&self.batch.shrunk(whole, rows)), &operands))
            }
            _ => None,
        }
    }
}
