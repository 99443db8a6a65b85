//! Ops that combine elements along dimensions or over windows.

use meshloom_ir::{
    BinaryOp, Builder, DType, Direction, Op, Padding, Reducer, UnaryOp, Value, WindowDim,
};

use super::{Dim, Dims};
use crate::Tensor;

macro_rules! reductions {
    ($($name:ident $reducer:ident $doc:literal,)*) => {$(
        #[doc = $doc]
        #[must_use]
        #[track_caller]
        pub fn $name(&self, dims: impl Dims) -> Self {
            Self::apply(stringify!($name), &[self], |b, x| {
                Ok(b.reduce(Reducer::$reducer, x[0], &dims.resolve_all(self.rank())?))
            })
        }
    )*};
}

/// Reductions. They drop the dimensions that they reduce, and `..` stands for all.
impl Tensor {
    reductions! {
        sum Sum "The sum.",
        product Product "The product.",
        max Max "The largest element; of bools, whether any holds.",
        min Min "The smallest element; of bools, whether all hold.",
    }

    /// The mean of floats.
    #[must_use]
    #[track_caller]
    pub fn mean(&self, dims: impl Dims) -> Self {
        Self::apply("mean", &[self], |b, x| {
            if !self.dtype().is_float() {
                return Err("it takes floats".into());
            }
            let (dims, wide) =
                (dims.resolve_all(self.rank())?, b.convert(x[0], self.dtype().accumulator()));
            let total = b.sum(wide, &dims);
            let count: f64 = dims.iter().map(|&dim| self.shape()[dim] as f64).product();
            let mean = b.with_scalar(BinaryOp::Div, total, count);
            Ok(b.convert(mean, self.dtype()))
        })
    }

    /// The index of the first largest element along `dim`, or of the first NaN, as `i32`.
    #[must_use]
    #[track_caller]
    pub fn argmax(&self, dim: impl Dim) -> Self {
        Self::apply("argmax", &[self], |b, x| {
            let dim = dim.resolve(self.rank())?;
            let top = along(b, Reducer::Max, x[0], dim);
            let (is_top, is_nan) =
                (b.compare(Direction::Eq, x[0], top), b.compare(Direction::Ne, x[0], x[0]));
            let (wins, places) = (b.or(is_top, is_nan), b.iota(self.shape(), dim));
            let places = b.mask(wins, places, i32::MAX);
            Ok(b.reduce(Reducer::Min, places, &[dim]))
        })
    }

    /// The logarithm of the [`softmax`](Self::softmax), without its underflow.
    #[must_use]
    #[track_caller]
    pub fn log_softmax(&self, dim: impl Dim) -> Self {
        Self::apply("log_softmax", &[self], |b, x| {
            let (shifted, _, total) = exponentials(b, x[0], dim.resolve(self.rank())?);
            let log = b.unary(UnaryOp::Log, total);
            let result = b.sub(shifted, log);
            Ok(b.convert(result, self.dtype()))
        })
    }

    /// The exponentials, scaled to sum to one along `dim`.
    #[must_use]
    #[track_caller]
    pub fn softmax(&self, dim: impl Dim) -> Self {
        Self::apply("softmax", &[self], |b, x| {
            let (_, weights, total) = exponentials(b, x[0], dim.resolve(self.rank())?);
            let result = b.div(weights, total);
            Ok(b.convert(result, self.dtype()))
        })
    }

    /// The running sum along `dim`, in a logarithmic number of shifted additions.
    #[must_use]
    #[track_caller]
    pub fn cumsum(&self, dim: impl Dim) -> Self {
        Self::apply("cumsum", &[self], |b, x| {
            let dim = dim.resolve(self.rank())?;
            let mut total = b.convert(x[0], self.dtype().accumulator());
            for shift in
                (0..).map(|bit| 1i64 << bit).take_while(|&shift| shift < self.shape()[dim] as i64)
            {
                let earlier = b.pad_dim(total, dim, Padding::edges(shift, -shift), 0);
                total = b.add(total, earlier);
            }
            Ok(b.convert(total, self.dtype()))
        })
    }

    /// The largest element of each window of `size` over the middle dimensions of
    /// `[batch, spatial.., channels]`.
    #[must_use]
    #[track_caller]
    pub fn max_pool(&self, size: usize, stride: usize, padding: u32) -> Self {
        self.pool(Reducer::Max, size, stride, padding)
    }

    /// Like [`max_pool`](Self::max_pool), with the mean. Padding counts as zeros.
    #[must_use]
    #[track_caller]
    pub fn mean_pool(&self, size: usize, stride: usize, padding: u32) -> Self {
        self.pool(Reducer::Sum, size, stride, padding) / (size as f64).powi(self.rank() as i32 - 2)
    }

    /// Reduces any windows, given for each dimension.
    #[must_use]
    #[track_caller]
    pub fn reduce_window(&self, reducer: Reducer, window: &[WindowDim]) -> Self {
        Self::apply("reduce_window", &[self], |b, x| {
            Ok(b.op(Op::ReduceWindow { window: window.into(), reducer }, x))
        })
    }

    #[track_caller]
    fn pool(&self, reducer: Reducer, size: usize, stride: usize, padding: u32) -> Self {
        let sliding = WindowDim {
            size,
            stride,
            dilation: 1,
            padding: Padding::edges(padding.into(), padding.into()),
        };
        let window =
            |dim| if dim == 0 || dim + 1 == self.rank() { WindowDim::new(1) } else { sliding };
        self.reduce_window(reducer, &Vec::from_iter((0..self.rank()).map(window)))
    }
}

/// The reduction along `dim`, repeated to the shape of `x`.
fn along(b: &mut Builder, reducer: Reducer, x: Value, dim: usize) -> Value {
    let (reduced, kept) = (b.reduce(reducer, x, &[dim]), (0..b.ty(x).rank()).filter(|&d| d != dim));
    b.broadcast_like(reduced, x, &Vec::from_iter(kept))
}

/// `x` less its maximum, the exponentials of that, and their sum, in the accumulator type.
fn exponentials(b: &mut Builder, x: Value, dim: usize) -> (Value, Value, Value) {
    let dtype: DType = b.ty(x).dtype.accumulator();
    let x = b.convert(x, dtype);
    let fixed = b.op(Op::StopGradient, &[x]);
    let top = along(b, Reducer::Max, fixed, dim);
    let shifted = b.sub(x, top);
    let weights = b.unary(UnaryOp::Exp, shifted);
    (shifted, weights, along(b, Reducer::Sum, weights, dim))
}
