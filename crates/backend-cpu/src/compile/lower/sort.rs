//! Sorts and top-k, as loops that compute the keys and a task that orders the elements by them.

use meshloom_backend::{Error, Result};
use meshloom_ir::BinaryOp::{Or, ShiftRightArithmetic, ShiftRightLogical, Xor};
use meshloom_ir::{Builder, DType, Direction, Graph, Node, Op, Type, Value, prune};

use super::Lowering;
use crate::compile::comparator::{Comparator, analyze};
use crate::compile::int64::{Word, split_into_words};
use crate::compile::vectorize::apply_to_tensors;
use crate::order::{Criterion, Key, Order, Ranking};
use crate::plan::Kernel;
use crate::view::View;

impl Lowering<'_> {
    /// None if the comparator has no keys. The results end after the last place that is read.
    pub(super) fn sort(
        &mut self,
        node: &Node,
        x: &[View],
        dim: usize,
    ) -> Result<Option<Vec<View>>> {
        let region = &node.regions[0];
        let Some(Comparator { keys, order }) = analyze(region) else { return Ok(None) };
        let mut dims: Vec<_> = (0..x[0].rank()).filter(|&other| other != dim).collect();
        dims.push(dim);
        let lines: Vec<_> = x.iter().map(|view| view.permuted(&dims)).collect();
        let words = self.key_words(&lines, |b, x| {
            let as_both: Vec<_> = x.iter().flat_map(|&tensor| [tensor; 2]).collect();
            let keys = apply_to_tensors(b, &region.with_outputs(keys), &as_both);
            keys.into_iter().map(|key| in_numeric_order(b, key)).collect()
        })?;

        let kept = places_read(self.graph, node, dim);
        let mut shape = x[0].shape.clone();
        shape[dim] = kept;
        let sorted = self.push_sort(order, &words, &lines, kept);
        Ok(Some(sorted[..x.len()].iter().map(|view| view.broadcast(&shape, &dims)).collect()))
    }

    pub(super) fn top_k(&mut self, x: &[View], k: usize) -> Result<Vec<View>> {
        let words = self.key_words(x, |b, x| vec![in_total_order(b, x[0])])?;
        let key = Key { first_read: 0, has_low_word: words.len() == 2, may_be_nan: false };
        let criteria = vec![Criterion { key: 0, descending: true, nan_first: false }];
        let order = Order {
            keys: vec![key],
            goes_before: vec![false, false, true],
            ranking: Some(Ranking { criteria, reverses_ties: false, holds_for_nan: true }),
        };
        Ok(self.push_sort(order, &words, x, k))
    }

    /// Lowers the `u32` or `u64` tensors that `keys` makes of `x`, and gives their words.
    fn key_words(
        &mut self,
        x: &[View],
        keys: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>,
    ) -> Result<Vec<View>> {
        let types: Vec<_> = x.iter().map(View::ty).collect();
        let graph = Graph::build(&types, |b, x| {
            let mut words = Vec::new();
            for key in keys(b, x) {
                if b.ty(key).dtype == DType::U64 {
                    let high = b.with_scalar(ShiftRightLogical, key, 32);
                    words.push(b.convert(high, DType::U32));
                }
                words.push(b.convert(key, DType::U32));
            }
            words
        });
        let graph = graph.and_then(|graph| prune(&split_into_words(&graph)?));
        self.inline(&graph.map_err(|error| Error::Compile(error.to_string()))?, x)
    }

    /// The first `kept` of each tensor in order along the last dimension, and then their indices.
    fn push_sort(&mut self, order: Order, words: &[View], x: &[View], kept: usize) -> Vec<View> {
        let reads = words.iter().chain(x).map(|view| self.dense(view)).collect();
        let shape = [&x[0].shape[..x[0].rank() - 1], &[kept]].concat();
        let dtypes = x.iter().map(|view| view.dtype).chain([DType::I32]);
        let writes: Vec<_> =
            dtypes.map(|dtype| self.fresh(&Type::new(dtype, &shape[..]))).collect();
        self.push(Kernel::Sort(order), reads, writes.clone());
        writes
    }

    /// Lowers another graph into the same draft.
    fn inline(&mut self, graph: &Graph, arguments: &[View]) -> Result<Vec<View>> {
        let mut inner = Lowering::new(std::mem::take(&mut self.draft), graph);
        for (input, view) in graph.inputs().iter().zip(arguments) {
            inner.views[input.index()] = Some(view.clone());
        }
        inner.nodes()?;
        let outputs = graph.outputs().iter().map(|&output| inner.view(output)).collect();
        self.draft = inner.draft;
        Ok(outputs)
    }
}

/// How many places along `dim` are read of a sort's results. Exporters write a top-k as a sort
/// and a slice, and the rest then need not be put in order.
fn places_read(graph: &Graph, sort: &Node, dim: usize) -> usize {
    let size = graph.shape(sort.results[0])[dim];
    let mut sorted = sort.results.to_vec();
    let mut places = 1;
    for node in graph.nodes() {
        if !node.operands.iter().any(|operand| sorted.contains(operand)) {
            continue;
        }
        match &node.op {
            Op::Slice { start, shape, strides } => {
                places = places.max(start[dim] + shape[dim].saturating_sub(1) * strides[dim] + 1);
            }
            op if Word::of(op).is_some() => sorted.extend(&node.results),
            _ => return size,
        }
    }
    let is_returned = graph.outputs().iter().any(|output| sorted.contains(output));
    if is_returned { size } else { places.min(size) }
}

/// Unsigned integers that compare as `x` does, with the zeros equal and any NaN as all ones.
fn in_numeric_order(b: &mut Builder, x: Value) -> Value {
    if !b.ty(x).dtype.is_float() {
        return in_total_order(b, x);
    }
    let is_nonzero = b.compare_scalar(Direction::Ne, x, 0);
    let one_zero = b.mask(is_nonzero, x, 0);
    let key = in_total_order(b, one_zero);
    let is_number = b.compare(Direction::Eq, x, x);
    b.mask(is_number, key, u64::MAX)
}

/// Unsigned integers of 32 or 64 bits in the total order of `x`.
fn in_total_order(b: &mut Builder, x: Value) -> Value {
    let dtype = b.ty(x).dtype;
    let unsigned = if dtype.bytes() == 8 { DType::U64 } else { DType::U32 };
    let top_bit = 8 * unsigned.bytes() - 1;
    if !dtype.is_float() {
        let bits = b.convert(x, unsigned);
        return if dtype.is_signed() { b.with_scalar(Xor, bits, 1u64 << top_bit) } else { bits };
    }
    // Negative floats are inverted, and the others are raised above them.
    let x = b.convert(x, dtype.accumulator());
    let bits = b.bitcast(x, unsigned);
    let negative = b.with_scalar(ShiftRightArithmetic, bits, top_bit);
    let flips = b.with_scalar(Or, negative, 1u64 << top_bit);
    b.binary(Xor, bits, flips)
}
