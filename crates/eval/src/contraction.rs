//! Sums of products.

use meshloom_ir::{DotDims, Literal, Scalar, Type, WindowDim};

use crate::index::{flat, for_each, try_flat};
use crate::movement::transpose;
use crate::{Result, memory};

pub(crate) fn dot(ty: Type, dims: &DotDims, a: &Literal, b: &Literal) -> Result<Literal> {
    let (a_batch, b_batch): (Vec<_>, Vec<_>) = dims.batch.iter().copied().unzip();
    let (a_sum, b_sum): (Vec<_>, Vec<_>) = dims.contract.iter().copied().unzip();
    let a_free = dims.free_lhs(a.ty().rank());
    let b_free = dims.free_rhs(b.ty().rank());
    let count =
        |x: &Literal, dims: &[usize]| dims.iter().map(|&d| x.ty().shape[d]).product::<usize>();
    let m = count(a, &a_free);
    let n = count(b, &b_free);
    let k = count(a, &a_sum);
    let a = memory::collect(transpose(a, &[a_batch, a_free, a_sum].concat())?.scalars())?;
    let b = memory::collect(transpose(b, &[b_batch, b_free, b_sum].concat())?.scalars())?;
    Ok(Literal::try_from_fn(ty, |place| {
        let row = place / n;
        let column = place / (m * n) * n + place % n;
        inner_product(Scalar::Int(0), &a[row * k..][..k], &b[column * k..][..k])
    })?)
}

pub(crate) fn conv(
    ty: Type,
    window: &[WindowDim],
    x: &Literal,
    kernel: &Literal,
) -> Result<Literal> {
    let n = window.len();
    let shape = &x.ty().shape;
    let taps = &kernel.ty().shape[..n];
    let groups = shape[n + 1];
    let channels = shape[n + 2];
    let outputs = ty.shape[n + 2];
    let channels_last: Vec<_> = (0..=n).chain([n + 2, n + 1]).collect();
    let weights = memory::collect(transpose(kernel, &channels_last)?.scalars())?;
    let pixels = memory::collect(x.scalars())?;
    let mut totals = memory::with_capacity(ty.elements())?;
    for_each(&ty.shape, |index| {
        let mut total = Scalar::Int(0);
        for_each(taps, |tap| {
            let at = |dim: usize| match dim {
                _ if dim == 0 || dim > n => Some(index[dim]),
                _ => window[dim - 1].source(index[dim], tap[dim - 1], shape[dim]),
            };
            let Some(pixel) = try_flat(&shape[..n + 2], at) else { return };
            let filter =
                (flat(taps, |dim| tap[dim]) * groups + index[n + 1]) * outputs + index[n + 2];
            let filter = &weights[filter * channels..][..channels];
            total = inner_product(total, &pixels[pixel * channels..][..channels], filter);
        });
        totals.push(total);
    });
    Ok(Literal::try_from_fn(ty, |place| totals[place])?)
}

fn inner_product(start: Scalar, a: &[Scalar], b: &[Scalar]) -> Scalar {
    let pairs = a.iter().zip(b);
    if let Some(Scalar::Float(_)) = a.first() {
        return Scalar::Float(pairs.fold(start.float(), |sum, (a, b)| sum + a.float() * b.float()));
    }
    if a.is_empty() {
        return start;
    }
    Scalar::Int(
        pairs.fold(start.int(), |sum, (a, b)| sum.wrapping_add(a.int().wrapping_mul(b.int()))),
    )
}
