//! Seeded graphs of the ops that fuse, alias and work in place.
//!
//! Values are small multiples of 1/64, so results are exact in any order of summation.

use meshloom_ir::{
    BinaryOp, Builder, DType, Direction, Graph, IndexDims, Op, Padding, Reducer, Type, UnaryOp,
    Value,
};

struct Maker {
    b: Builder,
    state: u64,
    values: Vec<Value>,
}

/// A graph over tensors whose dimensions have the given sizes, and its aliases.
pub(crate) fn graph(seed: u64, sizes: [usize; 3]) -> (Graph, Vec<(usize, usize)>) {
    let mut m = Maker { b: Builder::new(), state: seed, values: Vec::new() };
    for _ in 0..3 {
        let shape = [(); 2].map(|()| sizes[m.below(3)]);
        m.fresh(&shape);
    }
    for _ in 0..4 + m.below(16) {
        let value = m.step(sizes);
        m.values.push(value);
    }
    let outputs: Vec<_> = m
        .values
        .last()
        .copied()
        .into_iter()
        .chain((0..1 + m.below(4)).map(|_| m.recent()))
        .collect();
    let graph = m.b.finish(outputs).unwrap();
    let mut aliases: Vec<(usize, usize)> = Vec::new();
    for (output, &value) in graph.outputs().iter().enumerate() {
        let free = |&input: &usize| {
            graph.ty(graph.inputs()[input]) == graph.ty(value)
                && aliases.iter().all(|alias| alias.0 != input)
        };
        aliases.extend((0..graph.inputs().len()).find(free).map(|input| (input, output)));
    }
    (graph, aliases)
}

impl Maker {
    fn below(&mut self, limit: usize) -> usize {
        self.state = self
            .state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (self.state >> 33) as usize % limit
    }

    fn fresh(&mut self, shape: &[usize]) -> Value {
        let input = self.b.input(Type::new(DType::F32, shape));
        self.values.push(input);
        input
    }

    fn recent(&mut self) -> Value {
        let back = self.below(self.values.len()).min(self.below(self.values.len()));
        self.values[self.values.len() - 1 - back]
    }

    /// A value of this shape: an old one, or a new argument.
    fn shaped(&mut self, shape: &[usize]) -> Value {
        let known: Vec<_> =
            self.values.iter().copied().filter(|&value| self.b.shape(value) == shape).collect();
        match self.below(known.len() + 1) {
            0 => self.fresh(shape),
            pick => known[pick - 1],
        }
    }

    /// Keeps values small enough to stay exact.
    fn bounded(&mut self, x: Value) -> Value {
        let x = self.b.clamp(x, -9, 9);
        self.b.unary(UnaryOp::Floor, x)
    }

    /// `x` with zeros from index `limit` of one dimension on.
    fn masked(&mut self, x: Value, dim: usize, limit: Value) -> Value {
        let shape = self.b.shape(x).to_vec();
        let index = self.b.iota(&[shape[dim]], 0);
        let limit = self.b.broadcast(limit, &[shape[dim]], &[]);
        let keep = self.b.compare(Direction::Lt, index, limit);
        let keep = self.b.broadcast(keep, &shape, &[dim]);
        self.b.mask(keep, x, 0)
    }

    fn step(&mut self, sizes: [usize; 3]) -> Value {
        let x = self.recent();
        let shape = self.b.shape(x).to_vec();
        let dim = self.below(2);
        let y = self.shaped(&shape);
        match self.below(16) {
            0 | 1 => self.b.add(x, y),
            2 => {
                let product = self.b.mul(x, y);
                self.bounded(product)
            }
            3 => {
                let less = self.b.compare(Direction::Lt, x, y);
                let counts = self.b.iota(&shape, dim);
                let counts = self.b.convert(counts, DType::F32);
                self.b.select(less, y, counts)
            }
            4 => self.b.transpose(x, &[1, 0]),
            5 => self.b.reshape(x, &[shape[1], shape[0]]),
            6 => self.b.op(Op::Reverse(vec![dim]), &[x]),
            7 => {
                let reducer = [Reducer::Sum, Reducer::Max][self.below(2)];
                let line = self.b.reduce(reducer, x, &[dim]);
                let line = self.bounded(line);
                self.b.broadcast(line, &shape, &[1 - dim])
            }
            8..=10 => {
                let size = sizes[self.below(3)];
                let other = self.shaped(&[shape[dim], size]);
                let [x, other] = match self.below(3) {
                    0 => {
                        let limit = self.b.input(Type::scalar(DType::I32));
                        [(x, dim), (other, 0)].map(|(value, dim)| self.masked(value, dim, limit))
                    }
                    _ => [x, other],
                };
                let mut product = self.b.dot(x, other, &[], &[(dim, 0)]);
                if self.below(2) == 0 {
                    product = self.b.transpose(product, &[1, 0]);
                }
                if self.below(2) == 0 {
                    let shape = self.b.shape(product).to_vec();
                    let addend = self.shaped(&shape);
                    product = self.b.add(addend, product);
                }
                self.bounded(product)
            }
            11 => {
                let head = self.b.narrow(x, dim, 1, shape[dim] - 1);
                let tail = self.b.narrow(y, dim, 0, 1);
                let head = self.b.unary(UnaryOp::Neg, head);
                self.b.concat(&[head, tail], dim)
            }
            12 => self.b.pad_dim(x, dim, Padding::edges(1, -1), 3),
            13 => {
                let line = self.b.narrow(y, dim, 0, 1);
                let start = self.b.input(Type::scalar(DType::I32));
                self.b.dynamic_update(x, line, &[start, start])
            }
            14 => {
                let rows = self.b.input(Type::new(DType::I32, [shape[0]]));
                let dims = IndexDims { indexed: vec![0], batch: Vec::new() };
                let zeros = self.b.full_like(x, 0);
                let sparse =
                    self.b.op(Op::Scatter { dims, combine: Some(Reducer::Sum) }, &[zeros, y, rows]);
                self.b.add(x, sparse)
            }
            _ => {
                let narrow = self.b.convert(x, DType::BF16);
                let doubled = self.b.with_scalar(BinaryOp::Mul, narrow, 2);
                self.b.convert(doubled, DType::F32)
            }
        }
    }
}
