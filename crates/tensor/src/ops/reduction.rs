//! Ops that combine elements along dimensions or over windows.

use meshloom_ir::{BinaryOp, Builder, Direction, Op, Padding, Reducer, UnaryOp, Value, WindowDim};

use super::{Dim, Dims};
use crate::tensor::Checked;
use crate::{OpName, Tensor};

/// What becomes of the dimensions that are reduced.
#[derive(Clone, Copy)]
enum Reduced {
    Dropped,
    /// With size 1, so that the result broadcasts against the operand.
    Kept,
}

macro_rules! reductions {
    ($($name:ident $keepdim:ident $reduce:expr, $doc:literal,)*) => {$(
        #[doc = $doc]
        #[must_use]
        #[track_caller]
        pub fn $name(&self, dims: impl Dims) -> Self {
            self.reduce(stringify!($name), dims, Reduced::Dropped, $reduce)
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), "), with size 1 in the place of `dims`.")]
        #[must_use]
        #[track_caller]
        pub fn $keepdim(&self, dims: impl Dims) -> Self {
            self.reduce(stringify!($keepdim), dims, Reduced::Kept, $reduce)
        }
    )*};
}

/// Reductions. They drop the dimensions that they reduce, unless their name ends in `_keepdim`.
/// `..` stands for all dimensions.
impl Tensor {
    reductions! {
        sum sum_keepdim with(Reducer::Sum), "The sum.",
        product product_keepdim with(Reducer::Product), "The product.",
        max max_keepdim with(Reducer::Max), "The largest element; of bools, whether any holds.",
        min min_keepdim with(Reducer::Min), "The smallest element; of bools, whether all hold.",
        mean mean_keepdim mean, "The mean of floats.",
    }

    /// The variance of floats: the squared distances from their mean, summed and divided by their
    /// number less `correction`. That is 1 by default in PyTorch, and 0 in NumPy and in norms.
    #[must_use]
    #[track_caller]
    pub fn var(&self, dims: impl Dims, correction: usize) -> Self {
        self.reduce("var", dims, Reduced::Dropped, |b, x, dims| variance(b, x, dims, correction))
    }

    /// [`var`](Self::var), with size 1 in the place of `dims`.
    #[must_use]
    #[track_caller]
    pub fn var_keepdim(&self, dims: impl Dims, correction: usize) -> Self {
        self.reduce("var_keepdim", dims, Reduced::Kept, |b, x, dims| {
            variance(b, x, dims, correction)
        })
    }

    /// The index of the first largest element along `dim`, or of the first NaN, as `i32`.
    #[must_use]
    #[track_caller]
    pub fn argmax(&self, dim: impl Dim) -> Self {
        self.reduce("argmax", dim, Reduced::Dropped, |b, x, dims| Ok(argmax(b, x, dims[0])))
    }

    /// [`argmax`](Self::argmax), with size 1 in the place of `dim`.
    #[must_use]
    #[track_caller]
    pub fn argmax_keepdim(&self, dim: impl Dim) -> Self {
        self.reduce("argmax_keepdim", dim, Reduced::Kept, |b, x, dims| Ok(argmax(b, x, dims[0])))
    }

    /// The logarithm of the [`softmax`](Self::softmax), without its underflow.
    #[must_use]
    #[track_caller]
    pub fn log_softmax(&self, dim: impl Dim) -> Self {
        Self::apply("log_softmax", &[self], |b, x| {
            let Exponentials { shifted, total, .. } =
                exponentials(b, x[0], dim.resolve(self.rank())?);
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
            let Exponentials { weights, total, .. } =
                exponentials(b, x[0], dim.resolve(self.rank())?);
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
            // Hillis and Steele's scan: each round doubles the number of elements that a total has.
            let mut shift = 1;
            while shift < self.shape()[dim] as i64 {
                let earlier = b.pad_dim(total, dim, Padding::edges(shift, -shift), 0);
                total = b.add(total, earlier);
                shift *= 2;
            }
            Ok(b.convert(total, self.dtype()))
        })
    }

    /// The largest element of each window of `size` over the middle dimensions of
    /// `[batch, spatial.., channels]`.
    #[must_use]
    #[track_caller]
    pub fn max_pool(&self, size: usize, stride: usize, padding: u32) -> Self {
        let _name = OpName::enter("max_pool", &[self]);
        self.pool(Reducer::Max, size, stride, padding)
    }

    /// Like [`max_pool`](Self::max_pool), with the mean. Padding counts as zeros.
    #[must_use]
    #[track_caller]
    pub fn mean_pool(&self, size: usize, stride: usize, padding: u32) -> Self {
        let _name = OpName::enter("mean_pool", &[self]);
        let spatial_dims = self.rank() as i32 - 2;
        self.pool(Reducer::Sum, size, stride, padding) / (size as f64).powi(spatial_dims)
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
    fn reduce(
        &self,
        name: &str,
        dims: impl Dims,
        reduced: Reduced,
        build: impl FnOnce(&mut Builder, Value, &[usize]) -> Checked,
    ) -> Self {
        Self::apply(name, &[self], |b, x| {
            let dims = dims.resolve_all(self.rank())?;
            let result = build(b, x[0], &dims)?;
            let Reduced::Kept = reduced else { return Ok(result) };
            let mut shape = self.shape().to_vec();
            for dim in dims {
                shape[dim] = 1;
            }
            Ok(b.reshape(result, &shape))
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

/// The reduction that the IR has an op for.
fn with(reducer: Reducer) -> impl Fn(&mut Builder, Value, &[usize]) -> Checked {
    move |b, x, dims| Ok(b.reduce(reducer, x, dims))
}

fn mean(b: &mut Builder, x: Value, dims: &[usize]) -> Checked {
    let dtype = b.ty(x).dtype;
    let wide = widen_floats(b, x)?;
    let total = b.sum(wide, dims);
    let count = count(b.shape(x), dims);
    let mean = b.with_scalar(BinaryOp::Div, total, count);
    Ok(b.convert(mean, dtype))
}

/// Takes the mean first. The one-pass form, `E[x²] - E[x]²`, cancels when the mean is large.
fn variance(b: &mut Builder, x: Value, dims: &[usize], correction: usize) -> Checked {
    let dtype = b.ty(x).dtype;
    let count = count(b.shape(x), dims);
    if count <= correction as f64 {
        return Err(format!("a correction of {correction} needs more than {count} elements"));
    }
    let wide = widen_floats(b, x)?;
    let mean = mean(b, wide, dims)?;
    let mean = repeat_along(b, mean, wide, dims);
    let centred = b.sub(wide, mean);
    let squares = b.binary(BinaryOp::Mul, centred, centred);
    let total = b.sum(squares, dims);
    let variance = b.with_scalar(BinaryOp::Div, total, count - correction as f64);
    Ok(b.convert(variance, dtype))
}

fn argmax(b: &mut Builder, x: Value, dim: usize) -> Value {
    let largest = along(b, Reducer::Max, x, dim);
    let is_largest = b.compare(Direction::Eq, x, largest);
    let is_nan = b.compare(Direction::Ne, x, x);
    let wins = b.or(is_largest, is_nan);
    let shape = b.shape(x).to_vec();
    let indices = b.iota(&shape, dim);
    let winners = b.mask(wins, indices, i32::MAX);
    b.reduce(Reducer::Min, winners, &[dim])
}

fn widen_floats(b: &mut Builder, x: Value) -> Checked {
    let dtype = b.ty(x).dtype;
    if !dtype.is_float() {
        return Err("it takes floats".into());
    }
    Ok(b.convert(x, dtype.accumulator()))
}

/// How many elements a reduction over `dims` combines into each result.
fn count(shape: &[usize], dims: &[usize]) -> f64 {
    dims.iter().map(|&dim| shape[dim] as f64).product()
}

/// The reduction along `dim`, repeated to the shape of `x`.
fn along(b: &mut Builder, reducer: Reducer, x: Value, dim: usize) -> Value {
    let reduced = b.reduce(reducer, x, &[dim]);
    repeat_along(b, reduced, x, &[dim])
}

/// Repeats `reduced`, a reduction of `x` over `dims`, to the shape of `x`.
fn repeat_along(b: &mut Builder, reduced: Value, x: Value, dims: &[usize]) -> Value {
    let kept: Vec<_> = (0..b.ty(x).rank()).filter(|dim| !dims.contains(dim)).collect();
    b.broadcast_like(reduced, x, &kept)
}

/// The parts of a softmax, in the accumulator type and the operand's shape.
struct Exponentials {
    /// The operand less its maximum, so that no exponential overflows.
    shifted: Value,
    /// The exponentials of that.
    weights: Value,
    /// Their sum.
    total: Value,
}

fn exponentials(b: &mut Builder, x: Value, dim: usize) -> Exponentials {
    let dtype = b.ty(x).dtype.accumulator();
    let x = b.convert(x, dtype);
    // The shift cancels in the result, so it needs no gradient.
    let constant = b.op(Op::StopGradient, &[x]);
    let largest = along(b, Reducer::Max, constant, dim);
    let shifted = b.sub(x, largest);
    let weights = b.unary(UnaryOp::Exp, shifted);
    Exponentials { shifted, weights, total: along(b, Reducer::Sum, weights, dim) }
}
