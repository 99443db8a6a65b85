//! The verifier: what each op accepts, and the types that it gives.

/// Returns the formatted problem unless the condition holds.
macro_rules! require {
    ($condition:expr, $($problem:tt)*) => {
        if !$condition {
            return Err(format!($($problem)*));
        }
    };
}

mod contraction;
mod control;
mod defined;
mod elementwise;
mod indexing;
mod movement;
mod reduction;

use std::sync::Arc;

use crate::{DType, Error, Graph, Op, Result, Source, Type};

/// The types of an op's results, or what is wrong with its operands, reported at `place`.
pub fn infer(
    op: &Op,
    operands: &[&Type],
    regions: &[Arc<Graph>],
    place: &Source,
) -> Result<Vec<Type>> {
    let within_limits = |types: Vec<Type>| {
        types.iter().try_for_each(Type::check).map(|()| types).map_err(|error| error.to_string())
    };
    results(op, operands, regions).and_then(within_limits).map_err(|problem| Error::Op {
        place: place.clone(),
        op: op.name().into(),
        operands: operands.iter().map(|ty| ty.to_string()).collect::<Vec<_>>().join(", ").into(),
        problem,
    })
}

/// A value, or the rule that was broken.
type Checked<T = Type> = std::result::Result<T, String>;

fn results(op: &Op, x: &[&Type], regions: &[Arc<Graph>]) -> Checked<Vec<Type>> {
    let one = match op {
        Op::Constant(data) => exactly::<0>(x).map(|_| data.ty().clone()),
        Op::AxisIndex(_) => exactly::<0>(x).map(|_| Type::scalar(DType::I32)),
        Op::Iota { ty, dim } => {
            exactly::<0>(x).and(distinct([*dim], ty.rank())).and(Ok(ty.clone()))
        }
        Op::Unary(op) => elementwise::unary(*op, exactly(x)?),
        Op::Binary(op) => elementwise::binary(*op, exactly(x)?),
        Op::Compare(_) => elementwise::compare(exactly(x)?),
        Op::Select => elementwise::select(exactly(x)?),
        Op::Convert(dtype) => exactly(x).map(|[x]| x.with_dtype(*dtype)),
        Op::Bitcast(dtype) => elementwise::bitcast(*dtype, exactly(x)?),
        Op::Broadcast { shape, dims } => movement::broadcast(shape, dims, exactly(x)?),
        Op::Reshape(shape) => movement::reshape(shape, exactly(x)?),
        Op::Transpose(order) => movement::transpose(order, exactly(x)?),
        Op::Slice { start, shape, strides } => movement::slice(start, shape, strides, exactly(x)?),
        Op::Pad(padding) => movement::pad(padding, exactly(x)?),
        Op::Concat(dim) => movement::concat(*dim, x),
        Op::Reverse(dims) => movement::reverse(dims, exactly(x)?),
        Op::DynamicSlice(shape) => indexing::dynamic_slice(shape, x),
        Op::DynamicUpdate => indexing::dynamic_update(x),
        Op::Gather(dims) => indexing::gather(dims, x),
        Op::Scatter { dims, combine } => indexing::scatter(dims, *combine, x, regions),
        Op::Dot { dims, dtype } => contraction::dot(dims, *dtype, exactly(x)?),
        Op::Conv { window, dtype } => contraction::conv(window, *dtype, exactly(x)?),
        Op::SelectAndScatter { window, .. } => reduction::select_and_scatter(window, exactly(x)?),
        Op::Constrain(constraint) => control::constrain(constraint, exactly(x)?),
        Op::StopGradient | Op::Boundary | Op::Accumulate => exactly(x).map(|[x]| x.clone()),
        Op::Reduce { dims, reducer } => return reduction::reduce(dims, *reducer, x, regions),
        Op::ReduceWindow { window, reducer } => {
            return reduction::window(window, *reducer, x, regions);
        }
        Op::Sort(dim) => return reduction::sort(*dim, x, regions),
        Op::TopK(k) => return reduction::top_k(*k, exactly(x)?),
        Op::While => return control::while_loop(x, regions),
        Op::Case => return control::case(x, regions),
        Op::Barrier => return Ok(owned(x)),
        Op::Remat => return control::call(x, regions),
        Op::Gradient { wrt } => return control::gradient(*wrt, x, regions),
        Op::Batched { wrt, batch } => return control::batched(*wrt, *batch, x, regions),
        Op::Manual { inputs, outputs } => return control::manual(inputs, outputs, x, regions),
        Op::Collective { axes, kind } => return control::collective(kind, axes.size(), x),
        Op::Composite(op) => return defined::composite(&*op.definition(), x),
        Op::Custom(op) => return defined::custom(&*op.0, x),
    };
    one.map(|ty| vec![ty])
}

fn exactly<'a, const N: usize>(x: &[&'a Type]) -> Checked<[&'a Type; N]> {
    x.try_into().map_err(|_| format!("it takes {N} operands"))
}

fn owned(x: &[&Type]) -> Vec<Type> {
    x.iter().map(|&ty| ty.clone()).collect()
}

/// Checks that `dims` are different dimensions of a tensor of `rank`.
fn distinct(dims: impl IntoIterator<Item = usize>, rank: usize) -> Checked<()> {
    let mut seen = vec![false; rank];
    for dim in dims {
        require!(dim < rank, "there is no dimension {dim} among {rank}");
        require!(!std::mem::replace(&mut seen[dim], true), "dimension {dim} is named twice");
    }
    Ok(())
}

fn one_for_each_dim<T>(what: &str, list: &[T], rank: usize) -> Checked<()> {
    require!(list.len() == rank, "{what} has {} entries for {rank} dimensions", list.len());
    Ok(())
}

fn sizes(ty: &Type, dims: impl IntoIterator<Item = usize>) -> impl Iterator<Item = usize> {
    dims.into_iter().map(|dim| ty.shape[dim])
}

/// The output types of a region, which must take `inputs`.
fn region_outputs(region: &Graph, inputs: &[Type]) -> Checked<Vec<Type>> {
    let takes = region.types(region.inputs());
    require!(takes == inputs, "a region takes {takes:?}, but is given {inputs:?}");
    Ok(region.types(region.outputs()))
}

/// Checks that there is one region, with this signature.
fn signature(regions: &[Arc<Graph>], inputs: &[Type], outputs: &[Type]) -> Checked<()> {
    let [region] = regions else { return Err("it takes one region".into()) };
    let gives = region_outputs(region, inputs)?;
    require!(gives == outputs, "a region gives {gives:?}, not {outputs:?}");
    Ok(())
}
