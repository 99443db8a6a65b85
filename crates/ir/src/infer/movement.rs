use super::{Checked, distinct, one_for_each_dim, sizes};
use crate::{Padding, Type};

pub(super) fn broadcast(shape: &[usize], dims: &[usize], [x]: [&Type; 1]) -> Checked {
    one_for_each_dim("the list of dimensions", dims, x.rank())?;
    distinct(dims.iter().copied(), shape.len())?;
    let fits = |(&size, &dim): (&usize, &usize)| size == 1 || size == shape[dim];
    require!(x.shape.iter().zip(dims).all(fits), "it does not fit {dims:?} of {shape:?}");
    Ok(x.with_shape(shape))
}

pub(super) fn reshape(shape: &[usize], [x]: [&Type; 1]) -> Checked {
    let result = x.with_shape(shape);
    result.check().map_err(|error| error.to_string())?;
    require!(result.elements() == x.elements(), "{shape:?} has another number of elements");
    Ok(result)
}

pub(super) fn transpose(order: &[usize], [x]: [&Type; 1]) -> Checked {
    one_for_each_dim("the order", order, x.rank())?;
    distinct(order.iter().copied(), x.rank())?;
    Ok(x.with_shape(sizes(x, order.iter().copied()).collect::<Vec<_>>()))
}

pub(super) fn slice(
    start: &[usize],
    shape: &[usize],
    strides: &[usize],
    [x]: [&Type; 1],
) -> Checked {
    [start, shape, strides].iter().try_for_each(|list| one_for_each_dim("it", list, x.rank()))?;
    for dim in 0..x.rank() {
        require!((1..=Type::MAX_DIM).contains(&strides[dim]), "a stride is {}", strides[dim]);
        let span = (shape[dim].saturating_sub(1).saturating_mul(strides[dim]))
            .saturating_add(shape[dim].min(1));
        let end = start[dim].saturating_add(span);
        require!(end <= x.shape[dim], "{}..{end} leaves dimension {dim}", start[dim]);
    }
    Ok(x.with_shape(shape))
}

pub(super) fn pad(padding: &[Padding], [x, fill]: [&Type; 2]) -> Checked {
    one_for_each_dim("the padding", padding, x.rank())?;
    require!(*fill == Type::scalar(x.dtype), "the fill must be a scalar of {}", x.dtype);
    let size = |(pad, &size): (&Padding, &usize)| {
        moderate(pad)?;
        usize::try_from(pad.padded(size)).map_err(|_| "it cuts off more than there is".into())
    };
    Ok(x.with_shape(padding.iter().zip(&x.shape).map(size).collect::<Checked<Vec<_>>>()?))
}

/// Keeps index arithmetic on padding far from overflow.
pub(super) fn moderate(pad: &Padding) -> Checked<()> {
    let most = pad.low.unsigned_abs().max(pad.high.unsigned_abs()).max(pad.interior as u64);
    require!(most <= Type::MAX_DIM as u64, "a padding is past the limit of {}", Type::MAX_DIM);
    Ok(())
}

pub(super) fn concat(dim: usize, parts: &[&Type]) -> Checked {
    let [first, rest @ ..] = parts else { return Err("there is nothing to join".into()) };
    distinct([dim], first.rank())?;
    let mut result = (*first).clone();
    for part in rest {
        let agrees = |d: usize| d == dim || part.shape[d] == first.shape[d];
        let alike = part.rank() == first.rank() && (0..first.rank()).all(agrees);
        require!(alike && part.dtype == first.dtype, "they may differ only in dimension {dim}");
        result.shape[dim] += part.shape[dim];
    }
    Ok(result)
}

pub(super) fn reverse(dims: &[usize], [x]: [&Type; 1]) -> Checked {
    distinct(dims.iter().copied(), x.rank())?;
    Ok(x.clone())
}
