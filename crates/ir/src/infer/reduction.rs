use std::sync::Arc;

use super::movement::moderate;
use super::{Checked, distinct, exactly, one_for_each_dim, owned, signature, sizes};
use crate::{DType, Graph, Reducer, Shape, Type, WindowDim};

pub(super) fn reduce(
    dims: &[usize],
    reducer: Reducer,
    operands: &[&Type],
    regions: &[Arc<Graph>],
) -> Checked<Vec<Type>> {
    let x = reduced(reducer, operands, regions)?;
    distinct(dims.iter().copied(), x[0].rank())?;
    let shape: Shape = sizes(x[0], (0..x[0].rank()).filter(|dim| !dims.contains(dim))).collect();
    Ok(x.iter().map(|x| x.with_shape(shape.clone())).collect())
}

pub(super) fn window(
    window: &[WindowDim],
    reducer: Reducer,
    operands: &[&Type],
    regions: &[Arc<Graph>],
) -> Checked<Vec<Type>> {
    let x = reduced(reducer, operands, regions)?;
    let shape = window_counts(window, &x[0].shape)?;
    Ok(x.iter().map(|x| x.with_shape(shape.clone())).collect())
}

/// The operands that are reduced, of which there is at least one, without their identities.
fn reduced<'a>(
    reducer: Reducer,
    operands: &'a [&'a Type],
    regions: &[Arc<Graph>],
) -> Checked<&'a [&'a Type]> {
    if reducer != Reducer::Region {
        return exactly::<1>(operands).map(|_| operands);
    }
    let (x, identities) = operands.split_at(operands.len() / 2);
    let scalars = elements_of(x)?;
    require!(owned(identities) == scalars, "the initial values must be {scalars:?}");
    signature(regions, &[&scalars[..], &scalars].concat(), &scalars)?;
    Ok(x)
}

/// The scalar types of tensors that must have one shape.
fn elements_of(x: &[&Type]) -> Checked<Vec<Type>> {
    require!(!x.is_empty(), "it takes a tensor");
    require!(x.iter().all(|ty| ty.shape == x[0].shape), "the shapes differ");
    Ok(x.iter().map(|ty| Type::scalar(ty.dtype)).collect())
}

pub(super) fn window_counts(window: &[WindowDim], shape: &[usize]) -> Checked<Shape> {
    one_for_each_dim("the window", window, shape.len())?;
    for dim in window {
        moderate(&dim.padding)?;
        let valid = |n: usize| (1..=Type::MAX_DIM).contains(&n);
        let sizes = [dim.size.max(1), dim.stride, dim.dilation];
        require!(sizes.into_iter().all(valid), "a size, stride or dilation is out of range");
    }
    Ok(window.iter().zip(shape).map(|(dim, &size)| dim.count(size)).collect())
}

pub(super) fn select_and_scatter(window: &[WindowDim], [x, source]: [&Type; 2]) -> Checked {
    let wanted = window_counts(window, &x.shape)?;
    require!(source.shape == wanted, "the source must have the shape {wanted:?}");
    Ok(x.with_dtype(source.dtype))
}

pub(super) fn sort(dim: usize, x: &[&Type], regions: &[Arc<Graph>]) -> Checked<Vec<Type>> {
    let pairs: Vec<_> = elements_of(x)?.into_iter().flat_map(|ty| [ty.clone(), ty]).collect();
    distinct([dim], x[0].rank())?;
    signature(regions, &pairs, &[Type::scalar(DType::Bool)])?;
    Ok(owned(x))
}

pub(super) fn top_k(k: usize, [x]: [&Type; 1]) -> Checked<Vec<Type>> {
    let Some((&size, rows)) = x.shape.split_last() else { return Err("it is a scalar".into()) };
    require!(k <= size, "there are fewer than {k} elements to choose from");
    let values = x.with_shape([rows, &[k]].concat());
    Ok(vec![values.clone(), values.with_dtype(DType::I32)])
}
