//! Reductions, softmax, running sums and ordering.

use meshloom::ir::{BinaryOp, Builder, Direction, Reducer, UnaryOp, Value};
use meshloom::{DType, Tensor};

use super::{Call, Lowering, Output, Outputs, cast, one};
use crate::error::Result;
use crate::storage::record;

pub(super) fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "sum" => |call| plain(call, Reducer::Sum, summed_dtype(call)?),
        "prod" => |call| plain(call, Reducer::Product, summed_dtype(call)?),
        "amax" => |call| plain(call, Reducer::Max, call.operand("self")?.dtype),
        "amin" => |call| plain(call, Reducer::Min, call.operand("self")?.dtype),
        "any" => |call| truth(call, Reducer::Max),
        "all" => |call| truth(call, Reducer::Min),
        "mean" => |call| {
            let reduction = Reduction::of(call, call.dtype_or(call.operand("self")?.dtype)?)?;
            one(reduction.finish(reduction.input.mean(&reduction.dims[..])))
        },
        "max" => |call| extreme(call, Reducer::Max),
        "min" => |call| extreme(call, Reducer::Min),
        "argmax" => |call| place_of_extreme(call, Reducer::Max),
        "argmin" => |call| place_of_extreme(call, Reducer::Min),
        "var" => |call| Ok(moments(call)?.into_iter().take(1).collect()),
        "var_mean" => moments,
        "linalg_vector_norm" => norm,
        "_softmax" => |call| along(call, call.operand("self")?.dtype, |x, dim| x.softmax(dim)),
        "_log_softmax" => {
            |call| along(call, call.operand("self")?.dtype, |x, dim| x.log_softmax(dim))
        }
        "cumsum" => |call| along(call, summed_dtype(call)?, |x, dim| x.cumsum(dim)),
        "sort" => |call| {
            let x = call.operand("self")?;
            call.require("self", x.rank() > 0)?;
            let dim = call.dim("dim", x.rank())?;
            Ok(sorted(&x.read()?, dim, call.flag("descending")).map(Output::from).into())
        },
        "topk" => top,
        _ => return None,
    })
}

/// The arguments `self`, `dim` and `keepdim`.
struct Reduction {
    input: Tensor,
    /// All of them, if none is named.
    dims: Vec<usize>,
    keeps_dims: bool,
}

impl Reduction {
    fn of(call: &Call, dtype: DType) -> Result<Self> {
        let input = cast(call.tensor("self")?, dtype);
        let mut dims = call.dims("dim", input.rank())?;
        if dims.is_empty() || input.rank() == 0 {
            dims = (0..input.rank()).collect();
        }
        dims.sort_unstable();
        Ok(Self { input, dims, keeps_dims: call.flag("keepdim") })
    }

    fn record(
        &self,
        name: &str,
        build: impl FnOnce(&mut Builder, Value) -> Value,
    ) -> Result<Tensor> {
        Ok(self.finish(record(name, &[&self.input], |b, x| build(b, x[0]))?))
    }

    /// Puts the reduced dimensions back, if they are to be kept.
    fn finish(&self, reduced: Tensor) -> Tensor {
        if !self.keeps_dims {
            return reduced;
        }
        let mut shape = self.input.shape().to_vec();
        for &dim in &self.dims {
            shape[dim] = 1;
        }
        reduced.reshape(shape)
    }
}

/// Integers and bools are summed as `int64`.
fn summed_dtype(call: &Call) -> Result<DType> {
    let dtype = call.operand("self")?.dtype;
    call.dtype_or(if dtype.is_float() { dtype } else { DType::I64 })
}

fn plain(call: &Call, reducer: Reducer, dtype: DType) -> Outputs {
    let reduction = Reduction::of(call, dtype)?;
    one(reduction.record(call.name(), |b, x| b.reduce(reducer, x, &reduction.dims))?)
}

fn truth(call: &Call, reducer: Reducer) -> Outputs {
    let mut reduction = Reduction::of(call, DType::Bool)?;
    // Unlike other reductions, these take an empty list for no dimensions.
    if call.has("dim") && call.ints("dim")?.is_empty() {
        reduction.dims.clear();
    }
    let truth = reduction.record(call.name(), |b, x| b.reduce(reducer, x, &reduction.dims))?;
    one(if call.operand("self")?.dtype == DType::U8 { truth.cast(DType::U8) } else { truth })
}

/// Along a dimension it also gives the indices, and only the elements at those get a gradient.
fn extreme(call: &Call, reducer: Reducer) -> Outputs {
    let dtype = call.operand("self")?.dtype;
    call.require("other", !call.has("other"))?;
    if !call.has("dim") {
        return plain(call, reducer, dtype);
    }
    let reduction = Reduction::of(call, dtype)?;
    let &[dim] = &reduction.dims[..] else {
        return Ok(vec![reduction.input.into(), Tensor::full(DType::I64, [], 0).into()]);
    };
    let places = first_extreme(&reduction.input, dim, reducer);
    let values = reduction.input.take_along(dim, &places.unsqueeze(dim)).squeeze(dim);
    Ok([values, places.cast(DType::I64)].map(|x| reduction.finish(x).into()).into())
}

fn place_of_extreme(call: &Call, reducer: Reducer) -> Outputs {
    let reduction = Reduction::of(call, call.operand("self")?.dtype)?;
    let places = match reduction.dims[..] {
        [dim] => first_extreme(&reduction.input, dim, reducer),
        _ => first_extreme(&reduction.input.reshape([Tensor::INFER]), 0, reducer),
    };
    one(reduction.finish(places.cast(DType::I64)))
}

fn first_extreme(x: &Tensor, dim: usize, reducer: Reducer) -> Tensor {
    if reducer == Reducer::Max { x.argmax(dim) } else { reversed_order(x).argmax(dim) }
}

/// Maps larger elements to smaller ones, without overflow.
fn reversed_order(x: &Tensor) -> Tensor {
    x.unary(if x.dtype().is_float() { UnaryOp::Neg } else { UnaryOp::Not })
}

/// The variance and the mean.
fn moments(call: &Call) -> Outputs {
    let dtype = call.operand("self")?.dtype;
    call.require("unbiased", !call.has("unbiased"))?;
    let reduction = Reduction::of(call, dtype.accumulator())?;
    let Reduction { input, dims, .. } = &reduction;
    let count: usize = dims.iter().map(|&dim| input.shape()[dim]).product();
    let freedom = (count as f64 - call.float_or("correction", 1.0)?).max(0.0);
    let variance = (input - input.mean_keepdim(&dims[..])).square().sum(&dims[..]) / freedom;
    let both = [variance, input.mean(&dims[..])];
    Ok(both.map(|moment| reduction.finish(cast(moment, dtype)).into()).into())
}

fn norm(call: &Call) -> Outputs {
    let dtype = call.dtype_or(call.operand("self")?.dtype)?;
    let order = call.float_or("ord", 2.0)?;
    let reduction = Reduction::of(call, dtype.accumulator())?;
    let dims = &reduction.dims;
    one(reduction.record("norm", |b, x| {
        let size = b.unary(UnaryOp::Abs, x);
        let norm = match order {
            f64::INFINITY => b.reduce(Reducer::Max, size, dims),
            f64::NEG_INFINITY => b.reduce(Reducer::Min, size, dims),
            0.0 => {
                let counts = b.compare_scalar(Direction::Ne, x, 0);
                let ones = b.convert(counts, dtype.accumulator());
                b.sum(ones, dims)
            }
            1.0 => b.sum(size, dims),
            2.0 => {
                let squares = b.mul(x, x);
                let sum = b.sum(squares, dims);
                unless_zero(b, sum, |b, sum| b.unary(UnaryOp::Sqrt, sum))
            }
            _ if order > 0.0 => {
                let powers =
                    unless_zero(b, size, |b, size| b.with_scalar(BinaryOp::Pow, size, order));
                let sum = b.sum(powers, dims);
                unless_zero(b, sum, |b, sum| b.with_scalar(BinaryOp::Pow, sum, 1.0 / order))
            }
            _ => {
                let powers = b.with_scalar(BinaryOp::Pow, size, order);
                let sum = b.sum(powers, dims);
                b.with_scalar(BinaryOp::Pow, sum, 1.0 / order)
            }
        };
        b.convert(norm, dtype)
    })?)
}

/// A root of `x`, with the slope 0 at 0 as PyTorch's norms have it, in place of an infinite one.
fn unless_zero(
    b: &mut Builder,
    x: Value,
    root: impl FnOnce(&mut Builder, Value) -> Value,
) -> Value {
    let counts = b.compare_scalar(Direction::Ne, x, 0);
    let safe = b.mask(counts, x, 1);
    let root = root(b, safe);
    b.mask(counts, root, 0)
}

/// An op along the dimension `dim` that keeps the shape.
fn along(call: &Call, dtype: DType, op: impl FnOnce(&Tensor, usize) -> Tensor) -> Outputs {
    let dtype = if call.flag("half_to_float") { DType::F32 } else { dtype };
    let x = cast(call.tensor("self")?, dtype);
    let dim = call.dim("dim", x.rank())?;
    one(if x.rank() == 0 { op(&x.reshape([1]), 0).reshape([]) } else { op(&x, dim) })
}

/// The elements in order, and their indices. Equal ones keep their order, and a NaN is the largest.
fn sorted(x: &Tensor, dim: usize, descending: bool) -> [Tensor; 2] {
    if !descending {
        let (values, places) = x.sort(dim);
        return [values, places.cast(DType::I64)];
    }
    let (values, places) = x.flip(dim).sort(dim);
    let last = x.shape()[dim] as i32 - 1;
    [values.flip(dim), (last - places.flip(dim)).cast(DType::I64)]
}

fn top(call: &Call) -> Outputs {
    let x = call.tensor("self")?;
    call.require("self", x.rank() > 0)?;
    let dim = call.dim("dim", x.rank())?;
    let count = usize::try_from(call.int("k")?)?;
    if !call.flag("largest") {
        return Ok(sorted(&x, dim, false).map(|x| x.slice(dim, 0..count).into()).into());
    }
    let last = x.rank() - 1;
    let (values, places) = x.transpose(dim, last).top_k(count);
    Ok([values, places.cast(DType::I64)].map(|x| x.transpose(dim, last).into()).into())
}
