use std::sync::Arc;

use super::{Checked, distinct, one_for_each_dim, signature, sizes};
use crate::{DType, Graph, IndexDims, Reducer, Type};

pub(super) fn dynamic_slice(shape: &[usize], operands: &[&Type]) -> Checked {
    let [x, start @ ..] = operands else { return Err("it takes a tensor".into()) };
    block(x, shape, start)?;
    Ok(x.with_shape(shape))
}

pub(super) fn dynamic_update(operands: &[&Type]) -> Checked {
    let [x, update, start @ ..] = operands else { return Err("it takes two tensors".into()) };
    require!(x.dtype == update.dtype, "the element types differ");
    block(x, &update.shape, start)?;
    Ok((*x).clone())
}

fn block(x: &Type, shape: &[usize], start: &[&Type]) -> Checked<()> {
    one_for_each_dim("the block", shape, x.rank())?;
    one_for_each_dim("the start", start, x.rank())?;
    require!(start.iter().all(|ty| **ty == Type::scalar(DType::I32)), "starts must be i32 scalars");
    require!(shape.iter().zip(&x.shape).all(|(a, b)| a <= b), "{shape:?} does not fit");
    Ok(())
}

pub(super) fn gather(dims: &IndexDims, operands: &[&Type]) -> Checked {
    let [x, indices @ ..] = operands else { return Err("it takes a tensor".into()) };
    let result = gathered(dims, x, indices)?;
    require!(x.elements() > 0 || result.elements() == 0, "there is nothing to look up");
    Ok(result)
}

pub(super) fn scatter(
    dims: &IndexDims,
    combine: Option<Reducer>,
    operands: &[&Type],
    regions: &[Arc<Graph>],
) -> Checked {
    let [x, updates, indices @ ..] = operands else { return Err("it takes two tensors".into()) };
    let wanted = gathered(dims, x, indices)?;
    require!(**updates == wanted, "the updates must be {wanted}");
    if combine == Some(Reducer::Region) {
        let scalars = [Type::scalar(x.dtype), Type::scalar(x.dtype)];
        signature(regions, &scalars, &scalars[..1])?;
    }
    Ok((*x).clone())
}

fn gathered(dims: &IndexDims, x: &Type, indices: &[&Type]) -> Checked {
    let Some(&first) = indices.first() else { return Err("it takes indices".into()) };
    require!(indices.len() == dims.indexed.len(), "it takes {} index tensors", dims.indexed.len());
    let wanted = first.with_dtype(DType::I32);
    require!(indices.iter().all(|ty| **ty == wanted), "all indices must be {wanted}");
    distinct(dims.indexed.iter().copied().chain(dims.batch.iter().map(|pair| pair.0)), x.rank())?;
    distinct(dims.batch.iter().map(|pair| pair.1), first.rank())?;
    let in_step = dims.batch.iter().all(|&(dim, index)| x.shape[dim] == first.shape[index]);
    require!(in_step, "the batch dimensions differ in size");
    let rest = sizes(x, dims.rest(x.rank()));
    Ok(x.with_shape(first.shape.iter().copied().chain(rest).collect::<Vec<_>>()))
}
