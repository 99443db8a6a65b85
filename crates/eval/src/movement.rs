//! Ops that copy elements, bit for bit.

use meshloom_ir::{Literal, Padding, Type, WindowDim};

use crate::Result;
use crate::index::{flat, pick, try_flat};

pub(crate) fn iota(ty: Type, dim: usize) -> Result<Literal> {
    let size = ty.shape[dim];
    let inner = ty.shape[dim + 1..].iter().product::<usize>();
    Ok(Literal::try_from_fn(ty, |place| place / inner % size)?)
}

pub(crate) fn select(condition: &Literal, yes: &Literal, no: &Literal) -> Result<Literal> {
    pick(yes.ty().clone(), |index| {
        let place = flat(&yes.ty().shape, |dim| index[dim]);
        (if condition.bytes()[place] == 0 { no } else { yes }, place)
    })
}

pub(crate) fn broadcast(ty: Type, x: &Literal, dims: &[usize]) -> Result<Literal> {
    let shape = &x.ty().shape;
    pick(ty, |index| (x, flat(shape, |dim| if shape[dim] == 1 { 0 } else { index[dims[dim]] })))
}

pub(crate) fn transpose(x: &Literal, order: &[usize]) -> Result<Literal> {
    let mut dims = vec![0; order.len()];
    for (new, &old) in order.iter().enumerate() {
        dims[old] = new;
    }
    let shape: Vec<_> = order.iter().map(|&dim| x.ty().shape[dim]).collect();
    broadcast(x.ty().with_shape(shape), x, &dims)
}

pub(crate) fn slice(ty: Type, x: &Literal, start: &[usize], strides: &[usize]) -> Result<Literal> {
    pick(ty, |index| (x, flat(&x.ty().shape, |dim| start[dim] + index[dim] * strides[dim])))
}

/// Part `index` of `parts` equal ones along `dim`.
pub(crate) fn part(x: &Literal, dim: usize, index: usize, parts: usize) -> Result<Literal> {
    let mut ty = x.ty().clone();
    let mut start = vec![0; x.ty().rank()];
    ty.shape[dim] /= parts;
    start[dim] = index * ty.shape[dim];
    slice(ty, x, &start, &vec![1; start.len()])
}

pub(crate) fn pad(ty: Type, x: &Literal, fill: &Literal, padding: &[Padding]) -> Result<Literal> {
    let shape = &x.ty().shape;
    let window = |dim: usize| WindowDim { padding: padding[dim], ..WindowDim::new(1) };
    pick(ty, |index| {
        let place = try_flat(shape, |dim| window(dim).source(index[dim], 0, shape[dim]));
        place.map_or((fill, 0), |place| (x, place))
    })
}

pub(crate) fn concat(parts: &[Literal], along: usize) -> Result<Literal> {
    let mut ty = parts[0].ty().clone();
    ty.shape[along] = 0;
    let mut starts = Vec::new();
    for part in parts {
        starts.push(ty.shape[along]);
        ty.shape[along] += part.ty().shape[along];
    }
    pick(ty, |index| {
        let which = starts.partition_point(|&start| start <= index[along]) - 1;
        let within = |dim| if dim == along { index[dim] - starts[which] } else { index[dim] };
        (&parts[which], flat(&parts[which].ty().shape, within))
    })
}

pub(crate) fn reverse(x: &Literal, dims: &[usize]) -> Result<Literal> {
    let shape = &x.ty().shape;
    let mirror = |dim: usize, at: usize| if dims.contains(&dim) { shape[dim] - 1 - at } else { at };
    pick(x.ty().clone(), |index| (x, flat(shape, |dim| mirror(dim, index[dim]))))
}
