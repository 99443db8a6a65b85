//! Takes a microbatch's rows out of a tensor, and puts them back.

use meshloom_ir::BinaryOp::{Add, Div, Mul, Rem};
use meshloom_ir::{Builder, DType, Direction, Value};

/// Where the batch is in a tensor: dimension `dim` is `outer` times the batch times something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rows {
    pub(crate) dim: usize,
    pub(crate) outer: usize,
}

impl Rows {
    /// Where the batch is after a reshape, if it is still within one dimension.
    pub(super) fn reshaped(self, from: &[usize], to: &[usize], batch: usize) -> Option<Self> {
        let before = from[..self.dim].iter().product::<usize>() * self.outer;
        (0..to.len()).find_map(|dim| {
            let covered = to[..dim].iter().product::<usize>();
            let outer = before.checked_div(covered).filter(|_| before.is_multiple_of(covered))?;
            to[dim].is_multiple_of(outer * batch).then_some(Self { dim, outer })
        })
    }
}

/// A batch, and the microbatch that the graph is for.
#[derive(Clone, Copy)]
pub(crate) struct Batch {
    pub(crate) size: usize,
    pub(crate) microbatches: usize,
    /// The microbatch's number, an `i32` scalar.
    pub(crate) index: Value,
}

impl Batch {
    /// The rows of a microbatch, those past the end included.
    fn rows(self) -> usize {
        self.size.div_ceil(self.microbatches)
    }

    /// The shape of a microbatch's part of a tensor.
    pub(super) fn shrunk(self, shape: &[usize], rows: Rows) -> Vec<usize> {
        let mut shape = shape.to_vec();
        shape[rows.dim] = shape[rows.dim] / self.size * self.rows();
        shape
    }

    /// A shape whose batch, of `count` rows, is spelt out as `middle`, and the place of that.
    fn spelt(shape: &[usize], rows: Rows, count: usize, middle: &[usize]) -> (Vec<usize>, usize) {
        let unless_one = |size: usize| (size > 1).then_some(size);
        let before: Vec<_> =
            shape[..rows.dim].iter().copied().chain(unless_one(rows.outer)).collect();
        let inner = unless_one(shape[rows.dim] / rows.outer / count);
        ([&before, middle, inner.as_slice(), &shape[rows.dim + 1..]].concat(), before.len())
    }

    pub(crate) fn take(self, b: &mut Builder, whole: Value, rows: Rows) -> Value {
        let shape = b.shape(whole).to_vec();
        let (apart, dim) = Self::spelt(&shape, rows, self.size, &[self.size]);
        let mut x = b.reshape(whole, &apart);
        let missing = self.rows() * self.microbatches - self.size;
        if missing > 0 {
            let (last, mut copies) = (b.narrow(x, dim, self.size - 1, 1), apart);
            copies[dim] = missing;
            let copies = b.broadcast(last, &copies, &Vec::from_iter(0..copies.len()));
            x = b.concat(&[x, copies], dim);
        }
        let (mut dealt, _) =
            Self::spelt(&shape, rows, self.size, &[self.rows(), self.microbatches]);
        let (x, start) = (b.reshape(x, &dealt), self.start(b, dealt.len(), dim + 1));
        dealt[dim + 1] = 1;
        let own = b.dynamic_slice(x, &start, &dealt);
        b.reshape(own, &self.shrunk(&shape, rows))
    }

    /// The rows in their places among zeros, in a tensor with room for all microbatches.
    pub(crate) fn place(self, b: &mut Builder, own: Value, rows: Rows) -> Value {
        let (mut dealt, dim) = Self::spelt(b.shape(own), rows, self.rows(), &[self.rows(), 1]);
        let (own, start) = (b.reshape(own, &dealt), self.start(b, dealt.len(), dim + 1));
        dealt[dim + 1] = self.microbatches;
        let zeros = b.full(b.ty(own).with_shape(dealt), 0);
        b.dynamic_update(zeros, own, &start)
    }

    /// The tensor of `shape` from the sum of what [`place`](Self::place) gave.
    pub(crate) fn collect(
        self,
        b: &mut Builder,
        placed: Value,
        rows: Rows,
        shape: &[usize],
    ) -> Value {
        let (padded, dim) = Self::spelt(shape, rows, self.size, &[self.rows() * self.microbatches]);
        let padded = b.reshape(placed, &padded);
        let real = b.narrow(padded, dim, 0, self.size);
        b.reshape(real, shape)
    }

    fn start(self, b: &mut Builder, rank: usize, dim: usize) -> Vec<Value> {
        (0..rank).map(|own| if own == dim { self.index } else { b.scalar(DType::I32, 0) }).collect()
    }

    /// For each index of a microbatch's dimension, its row in the whole batch.
    fn row_numbers(self, b: &mut Builder, len: usize, rows: Rows) -> Value {
        let (mut row, inner) = (b.iota(&[len], 0), len / rows.outer / self.rows());
        row = b.with_scalar(Div, row, inner);
        if rows.outer > 1 {
            row = b.with_scalar(Rem, row, self.rows());
        }
        let (first, index) =
            (b.with_scalar(Mul, row, self.microbatches), b.broadcast(self.index, &[len], &[]));
        b.add(first, index)
    }

    /// For each index of a microbatch's dimension, that in the whole one, of `size`.
    pub(super) fn indices(self, b: &mut Builder, rows: Rows, size: usize) -> Value {
        let (len, inner) = (size / self.size * self.rows(), size / self.size / rows.outer);
        let (row, own) = (self.row_numbers(b, len, rows), b.iota(&[len], 0));
        let row = b.clamp(row, 0, self.size - 1);
        let mut index = b.with_scalar(Mul, row, inner);
        if inner > 1 {
            let within = b.with_scalar(Rem, own, inner);
            index = b.add(index, within);
        }
        if rows.outer > 1 {
            let outer = b.with_scalar(Div, own, self.rows() * inner);
            let skipped = b.with_scalar(Mul, outer, self.size * inner);
            index = b.binary(Add, index, skipped);
        }
        index
    }

    /// Zeroes the rows past the batch's end.
    pub(super) fn mask(self, b: &mut Builder, x: Value, rows: Rows) -> Value {
        if self.size.is_multiple_of(self.microbatches) {
            return x;
        }
        let row = self.row_numbers(b, b.shape(x)[rows.dim], rows);
        let real = b.compare_scalar(Direction::Lt, row, self.size);
        let real = b.broadcast_like(real, x, &[rows.dim]);
        b.mask(real, x, 0)
    }

    /// A whole value as an addend: the first microbatch has it, and the others zeros.
    pub(crate) fn once(self, b: &mut Builder, x: Value) -> Value {
        let first = b.compare_scalar(Direction::Eq, self.index, 0);
        let first = b.broadcast_like(first, x, &[]);
        b.mask(first, x, 0)
    }
}
