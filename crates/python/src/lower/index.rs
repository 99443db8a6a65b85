//! Ops whose places are tensors. A read clamps an index into range, and a write drops one that is out
//! of it, since the device cannot raise an error.

use meshloom::ir::{BinaryOp, Builder, Direction, IndexDims, Op, Reducer, Value};
use meshloom::{DType, Tensor};

use super::elementwise::stretch;
use super::{Argument, Call, Lowering, Outputs, cast, common_shape, one};
use crate::error::Result;
use crate::storage::{Operand, record};
use crate::view::inverse;

pub(super) fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "embedding" => embedding,
        "index_select" => |call| {
            let x = call.tensor("self")?;
            let places =
                call.tensor("index")?.reshape([call.operand("index")?.geometry.elements()]);
            call.require("self", x.rank() > 0)?;
            one(x.take(call.dim("dim", x.rank())?, &places))
        },
        "gather" => gather,
        "scatter" => |call| match call.text("reduce") {
            None => scatter(call, None),
            Some("add") => scatter(call, Some(Reducer::Sum)),
            Some(_) => Err("a scatter by product has no derivative".into()),
        },
        "scatter_add" => |call| scatter(call, Some(Reducer::Sum)),
        "scatter_reduce" => |call| {
            call.require("include_self", call.flag("include_self"))?;
            match call.text("reduce") {
                Some("sum") => scatter(call, Some(Reducer::Sum)),
                Some("amax") => scatter(call, Some(Reducer::Max)),
                Some("amin") => scatter(call, Some(Reducer::Min)),
                _ => Err("only sums and extremes are scattered".into()),
            }
        },
        "index" | "_unsafe_index" => read_at,
        "index_put" | "_index_put_impl" | "_unsafe_index_put" => write_at,
        _ => return None,
    })
}

/// The row at `padding_idx` gets no gradient.
fn embedding(call: &Call) -> Outputs {
    call.require("sparse", !call.flag("sparse") && !call.flag("scale_grad_by_freq"))?;
    let ids = call.tensor("indices")?;
    let rows = call.tensor("weight")?.embedding(&ids);
    let padding = call.int("padding_idx")?;
    if padding < 0 {
        return one(rows);
    }
    one(record("embedding", &[&rows, &ids], |b, x| {
        let is_padding = b.compare_scalar(Direction::Eq, x[1], padding);
        let is_padding = b.broadcast_like(is_padding, x[0], &Vec::from_iter(0..ids.rank()));
        let fixed = b.op(Op::StopGradient, &[x[0]]);
        b.select(is_padding, fixed, x[0])
    })?)
}

/// An index as `i32`. A wide one must not wrap into range.
fn narrowed(b: &mut Builder, index: Value) -> Value {
    let held = match b.ty(index).dtype {
        DType::I64 => b.clamp(index, i32::MIN, i32::MAX),
        _ => index,
    };
    b.convert(held, DType::I32)
}

/// How `gather` and `scatter` address `x`: by `index` in `dim`, and in step with it in the others.
fn addressing(b: &mut Builder, x: Value, dim: usize, index: Value) -> (IndexDims, Vec<Value>) {
    let shape = b.shape(index).to_vec();
    let mut dims = IndexDims { indexed: vec![dim], batch: Vec::new() };
    let mut indices = vec![narrowed(b, index)];
    for other in (0..shape.len()).filter(|&other| other != dim) {
        if b.shape(x).get(other) == Some(&shape[other]) {
            dims.batch.push((other, other));
        } else {
            dims.indexed.push(other);
            indices.push(b.iota(&shape, other));
        }
    }
    (dims, indices)
}

/// PyTorch lets a scalar stand for a vector of one.
fn at_least_vector(x: Tensor) -> Tensor {
    if x.rank() == 0 { x.reshape([1]) } else { x }
}

fn gather(call: &Call) -> Outputs {
    let x = at_least_vector(call.tensor("self")?);
    let index = call.tensor("index")?;
    let dim = call.dim("dim", x.rank())?;
    call.require("index", index.rank().max(1) == x.rank() && !call.flag("sparse_grad"))?;
    one(record("gather", &[&x, &at_least_vector(index.clone())], |b, x| {
        let (dims, indices) = addressing(b, x[0], dim, x[1]);
        let found = b.op(Op::Gather(dims), &[&x[..1], &indices].concat());
        b.reshape(found, index.shape())
    })?)
}

fn scatter(call: &Call, combine: Option<Reducer>) -> Outputs {
    let target = call.tensor("self")?;
    let index = at_least_vector(call.tensor("index")?);
    let dim = call.dim("dim", target.rank())?;
    if index.ty().elements() == 0 {
        return one(target);
    }
    call.require("index", index.rank() == target.rank().max(1))?;
    let updates = match call.optional_tensor("src")? {
        Some(source) => at_least_vector(source),
        None => {
            let fill = call.number("value")?;
            record("full", &[], |b, _| b.full(index.ty().with_dtype(target.dtype()), fill))?
        }
    };
    one(record(call.name(), &[&at_least_vector(target.clone()), &index, &updates], |b, x| {
        let updates = b.slice(x[2], &vec![0; index.rank()], index.shape());
        let (dims, indices) = addressing(b, x[0], dim, x[1]);
        let written =
            b.op(Op::Scatter { dims, combine }, &[&[x[0], updates], &indices[..]].concat());
        b.reshape(written, target.shape())
    })?)
}

/// The integer tensors of `x[i, :, j]`, as a gather or a scatter takes them.
struct Indices {
    dims: IndexDims,
    /// One for each indexed dimension.
    tensors: Vec<Tensor>,
    /// What they broadcast to.
    shape: Vec<usize>,
    /// The gather has those dimensions first. This transposes its result into PyTorch's.
    order: Vec<usize>,
}

impl Indices {
    fn of(call: &Call, x: &Operand) -> Result<Self> {
        let Argument::List(list) = call.get("indices") else { return Err("no indices".into()) };
        let mut given = Vec::new();
        for (dim, index) in list.iter().enumerate() {
            if let Argument::Tensor(index) = index {
                call.require("indices", dim < x.rank() && index.dtype.is_signed())?;
                given.push((dim, index));
            }
        }
        call.require("indices", !given.is_empty())?;
        let shape = common_shape(given.iter().map(|(_, index)| index.shape()))?;

        let mut dims = IndexDims { indexed: Vec::new(), batch: Vec::new() };
        let mut tensors = Vec::new();
        for (place, &(dim, index)) in given.iter().enumerate() {
            // `x[arange(batch), i]` takes each row's element from that row, which keeps rows apart.
            let leaves_one_indexed = !dims.indexed.is_empty() || place + 1 < given.len();
            match counted_dim(index, &shape) {
                Some(along)
                    if leaves_one_indexed
                        && shape[along] == x.shape()[dim]
                        && dims.batch.iter().all(|&(_, taken)| taken != along) =>
                {
                    dims.batch.push((dim, along));
                }
                _ => {
                    dims.indexed.push(dim);
                    tensors.push(index.read()?);
                }
            }
        }
        // The indices' dimensions stay in the place of those that they index, if those are neighbours.
        let first = given[0].0;
        let before = if given[given.len() - 1].0 - first + 1 == given.len() { first } else { 0 };
        let count = shape.len();
        let rank = count + x.rank() - given.len();
        let order = (count..count + before).chain(0..count).chain(count + before..rank).collect();
        Ok(Self { dims, tensors, shape, order })
    }

    /// The values of [`tensors`](Self::tensors) as the IR's indices. Negative ones count from the end.
    fn resolve(&self, b: &mut Builder, x: Value, values: &[Value]) -> Vec<Value> {
        let mut indices = Vec::new();
        for (&dim, &value) in self.dims.indexed.iter().zip(values) {
            let index = narrowed(b, value);
            let is_negative = b.compare_scalar(Direction::Lt, index, 0);
            let from_end = b.with_scalar(BinaryOp::Add, index, b.shape(x)[dim]);
            let index = b.select(is_negative, from_end, index);
            indices.push(stretch(b, index, &self.shape));
        }
        indices
    }
}

/// The dimension of `shape` along which `index`, once broadcast, counts `0, 1, 2...`, if it only does that.
fn counted_dim(index: &Operand, shape: &[usize]) -> Option<usize> {
    let expanded = index.geometry.expanded(shape)?;
    match expanded.moving_dims()[..] {
        [dim] if index.is_range && expanded.offset == 0 && expanded.strides[dim] == 1 => Some(dim),
        _ => None,
    }
}

fn read_at(call: &Call) -> Outputs {
    let source = call.operand("self")?;
    let indices = Indices::of(call, source)?;
    let source = source.read()?;
    let operands: Vec<_> = [&source].into_iter().chain(&indices.tensors).collect();
    one(record("index", &operands, |b, x| {
        let places = indices.resolve(b, x[0], &x[1..]);
        let found = b.op(Op::Gather(indices.dims.clone()), &[&x[..1], &places].concat());
        b.transpose(found, &indices.order)
    })?)
}

fn write_at(call: &Call) -> Outputs {
    let target = call.operand("self")?;
    let indices = Indices::of(call, target)?;
    let rest = indices.dims.rest(target.rank()).into_iter().map(|dim| target.shape()[dim]);
    let gathered: Vec<_> = indices.shape.iter().copied().chain(rest).collect();
    let shape: Vec<_> = indices.order.iter().map(|&dim| gathered[dim]).collect();
    let combine = call.flag("accumulate").then_some(Reducer::Sum);

    let values = cast(call.tensor("values")?, target.dtype);
    let target = target.read()?;
    let operands: Vec<_> = [&target, &values].into_iter().chain(&indices.tensors).collect();
    one(record("index_put", &operands, |b, x| {
        let places = indices.resolve(b, x[0], &x[2..]);
        let updates = stretch(b, x[1], &shape);
        let updates = b.transpose(updates, &inverse(&indices.order));
        let dims = indices.dims.clone();
        b.op(Op::Scatter { dims, combine }, &[&[x[0], updates], &places[..]].concat())
    })?)
}
