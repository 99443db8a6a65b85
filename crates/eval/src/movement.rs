//! Ops that copy elements, bit for bit.

use meshloom_ir::{Literal, Padding, Type, WindowDim};

use crate::index::{flat, pick, try_flat};

pub(crate) fn iota(ty: Type, dim: usize) -> Literal {
    let (size, inner) = (ty.shape[dim], ty.shape[dim + 1..].iter().product::<usize>());
    Literal::from_fn(ty, |place| place / inner % size)
}

pub(crate) fn select(condition: &Literal, yes: &Literal, no: &Literal) -> Literal {
    pick(yes.ty().clone(), |index| {
        let place = flat(&yes.ty().shape, |dim| index[dim]);
        (if condition.bytes()[place] == 0 { no } else { yes }, place)
    })
}

pub(crate) fn broadcast(ty: Type, x: &Literal, dims: &[usize]) -> Literal {
    let shape = &x.ty().shape;
    pick(ty, |index| (x, flat(shape, |dim| if shape[dim] == 1 { 0 } else { index[dims[dim]] })))
}

pub(crate) fn transpose(x: &Literal, order: &[usize]) -> Literal {
    let mut dims = vec![0; order.len()];
    order.iter().enumerate().for_each(|(new, &old)| dims[old] = new);
    let shape: Vec<_> = order.iter().map(|&dim| x.ty().shape[dim]).collect();
    broadcast(x.ty().with_shape(shape), x, &dims)
}

pub(crate) fn slice(ty: Type, x: &Literal, start: &[usize], strides: &[usize]) -> Literal {
    pick(ty, |index| (x, flat(&x.ty().shape, |dim| start[dim] + index[dim] * strides[dim])))
}

/// Part `index` of `parts` equal ones along `dim`.
pub(crate) fn part(x: &Literal, dim: usize, index: usize, parts: usize) -> Literal {
    let (mut ty, mut start) = (x.ty().clone(), vec![0; x.ty().rank()]);
    ty.shape[dim] /= parts;
    start[dim] = index * ty.shape[dim];
    slice(ty, x, &start, &vec![1; start.len()])
}

pub(crate) fn pad(ty: Type, x: &Literal, fill: &Literal, padding: &[Padding]) -> Literal {
    let shape = &x.ty().shape;
    let window = |dim: usize| WindowDim { padding: padding[dim], ..WindowDim::new(1) };
    pick(ty, |index| {
        let place = try_flat(shape, |dim| window(dim).source(index[dim], 0, shape[dim]));
        place.map_or((fill, 0), |place| (x, place))
    })
}

pub(crate) fn concat(parts: &[Literal], along: usize) -> Literal {
    let within = |part| (0..Literal::ty(part).shape[along]).map(move |at| (part, at));
    let sources: Vec<_> = parts.iter().flat_map(within).collect();
    let mut ty = parts[0].ty().clone();
    ty.shape[along] = sources.len();
    pick(ty, |index| {
        let (part, at) = sources[index[along]];
        (part, flat(&part.ty().shape, |dim| if dim == along { at } else { index[dim] }))
    })
}

pub(crate) fn reverse(x: &Literal, dims: &[usize]) -> Literal {
    let shape = &x.ty().shape;
    let mirror = |dim: usize, at: usize| if dims.contains(&dim) { shape[dim] - 1 - at } else { at };
    pick(x.ty().clone(), |index| (x, flat(shape, |dim| mirror(dim, index[dim]))))
}
