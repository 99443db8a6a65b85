//! Seeded convolutions and poolings of every geometry, on tensors in any order in memory.
//!
//! Values are small integers, so sums are exact in any order and maxima have ties.

use meshloom_backend::{Client, Program, conformance};
use meshloom_backend_cpu::Cpu;
use meshloom_ir::{
    BinaryOp, Builder, DType, Direction, Op, Padding, Reducer, Type, UnaryOp, Value, WindowDim,
    splitmix,
};

struct Maker {
    b: Builder,
    seed: u64,
    draws: u64,
}

impl Maker {
    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        self.draws += 1;
        items[splitmix::output(self.seed, self.draws) as usize % items.len()]
    }

    fn window(&mut self) -> WindowDim {
        let padding = Padding {
            low: self.pick(&[0, 0, 1, 2, 4, -1]),
            high: self.pick(&[0, 0, 1, 2, 4, -1]),
            interior: self.pick(&[0, 0, 0, 1, 2, 3]),
        };
        WindowDim {
            size: self.pick(&[1, 2, 3, 3, 5]),
            stride: self.pick(&[1, 1, 2, 3]),
            dilation: self.pick(&[1, 1, 1, 2, 3]),
            padding,
        }
    }

    /// A new argument, which half of the time is a transposed view, and sometimes a reversed one.
    fn tensor(&mut self, dtype: DType, shape: &[usize]) -> Value {
        let mut stored: Vec<_> = (0..shape.len()).collect();
        if self.pick(&[false, true]) {
            for dim in 1..shape.len() {
                let other = self.pick(&Vec::from_iter(0..=dim));
                stored.swap(dim, other);
            }
        }
        let sizes: Vec<_> = stored.iter().map(|&dim| shape[dim]).collect();
        let x = self.b.input(Type::new(dtype, sizes));
        let x = self.b.clamp(x, -2, 2);
        let x = self.b.unary(UnaryOp::Floor, x);
        let mut order: Vec<_> = (0..shape.len()).collect();
        order.sort_by_key(|&place| stored[place]);
        let x = self.b.transpose(x, &order);
        if self.pick(&[false, false, true]) {
            let dim = self.pick(&order);
            return self.b.op(Op::Reverse(vec![dim]), &[x]);
        }
        x
    }

    /// A result, and an elementwise function of it and another tensor.
    fn with_consumer(&mut self, y: Value) -> Vec<Value> {
        let ty = self.b.ty(y).clone();
        let other = self.tensor(ty.dtype, &ty.shape);
        let sum = self.b.add(y, other);
        let positive = self.b.with_scalar(BinaryOp::Max, sum, 0);
        if self.pick(&[false, true]) { vec![positive] } else { vec![y, positive] }
    }

    fn convolution(&mut self) -> Vec<Value> {
        let window: Vec<_> = (0..self.pick(&[0, 1, 2, 2])).map(|_| self.window()).collect();
        let sizes: Vec<_> = window.iter().map(|_| self.pick(&[2, 5, 9])).collect();
        let taps: Vec<_> = window.iter().map(|window| window.size).collect();
        let [groups, inputs, outputs] =
            self.pick(&[[1, 1, 1], [1, 3, 20], [1, 8, 5], [2, 6, 3], [9, 1, 1], [70, 2, 1]]);
        let batch = self.pick(&[1, 3]);
        let dtype = self.pick(&[DType::F32, DType::F32, DType::BF16]);
        let x = self.tensor(dtype, &[&[batch], &sizes[..], &[groups, inputs]].concat());
        let kernel = self.tensor(dtype, &[&taps[..], &[groups, inputs, outputs]].concat());
        let y = self.b.op(Op::Conv { window, dtype: DType::F32 }, &[x, kernel]);
        self.with_consumer(y)
    }

    fn pooling(&mut self) -> Vec<Value> {
        let mut shape = vec![self.pick(&[1, 3])];
        let mut window = vec![WindowDim::new(1)];
        for _ in 0..self.pick(&[1, 2]) {
            shape.push(self.pick(&[2, 5, 9]));
            window.push(self.window());
        }
        shape.push(self.pick(&[1, 9, 70]));
        window.push(WindowDim::new(1));
        let dtype = self.pick(&[DType::F32, DType::F32, DType::BF16]);
        let x = self.tensor(dtype, &shape);
        let reducer = self.pick(&[Reducer::Sum, Reducer::Max, Reducer::Min]);
        let y = self.b.op(Op::ReduceWindow { window: window.clone(), reducer }, &[x]);

        let counts = self.b.shape(y).to_vec();
        let source = self.tensor(dtype, &counts);
        let select = self.pick(&[Direction::Ge, Direction::Le, Direction::Gt]);
        let spread = self.b.op(Op::SelectAndScatter { window, select }, &[x, source]);
        [self.with_consumer(y), self.with_consumer(spread)].concat()
    }
}

fn check(make: fn(&mut Maker) -> Vec<Value>) {
    let cpu = Cpu::with_cores(3);
    for seed in 0..400 {
        let mut maker = Maker { b: Builder::new(), seed, draws: 0 };
        let outputs = make(&mut maker);
        let program = Program::new(maker.b.finish(outputs).unwrap(), cpu.devices(1).unwrap());
        if let Err(error) = conformance::compare(&cpu, &program, seed) {
            panic!("seed {seed}: {error}\n{}", program.graph);
        }
    }
}

#[test]
fn convolutions_of_any_geometry() {
    check(Maker::convolution);
}

#[test]
fn poolings_and_their_gradients_of_any_geometry() {
    check(Maker::pooling);
}
