//! Sums of products.

use std::num::Wrapping;
use std::ops::{Add, Mul};

use meshloom_ir::{DotDims, Literal, Scalar, Type, WindowDim};

use crate::index::{flat, for_each, try_flat, unflatten};
use crate::movement::transpose;
use crate::{Result, memory};

pub(crate) fn dot(ty: Type, dims: &DotDims, a: &Literal, b: &Literal) -> Result<Literal> {
    if ty.dtype.is_float() {
        dot_in::<f64>(ty, dims, a, b)
    } else {
        dot_in::<Wrapping<i64>>(ty, dims, a, b)
    }
}

pub(crate) fn conv(
    ty: Type,
    window: &[WindowDim],
    x: &Literal,
    kernel: &Literal,
) -> Result<Literal> {
    if ty.dtype.is_float() {
        conv_in::<f64>(ty, window, x, kernel)
    } else {
        conv_in::<Wrapping<i64>>(ty, window, x, kernel)
    }
}

/// What products are summed in. No integer type is wider than 64 bits, so wrapping loses nothing.
trait Accumulator: Copy + Default + Add<Output = Self> + Mul<Output = Self> {
    fn from_scalar(element: Scalar) -> Self;
    fn to_scalar(self) -> Scalar;
}

impl Accumulator for f64 {
    fn from_scalar(element: Scalar) -> Self {
        element.float()
    }

    fn to_scalar(self) -> Scalar {
        self.into()
    }
}

impl Accumulator for Wrapping<i64> {
    fn from_scalar(element: Scalar) -> Self {
        Self(element.int() as i64)
    }

    fn to_scalar(self) -> Scalar {
        self.0.into()
    }
}

fn dot_in<T: Accumulator>(ty: Type, dims: &DotDims, a: &Literal, b: &Literal) -> Result<Literal> {
    let (a_batch, b_batch): (Vec<_>, Vec<_>) = dims.batch.iter().copied().unzip();
    let (a_summed, b_summed): (Vec<_>, Vec<_>) = dims.contract.iter().copied().unzip();
    let a_free = dims.free_lhs(a.ty().rank());
    let b_free = dims.free_rhs(b.ty().rank());
    let count =
        |x: &Literal, dims: &[usize]| dims.iter().map(|&dim| x.ty().shape[dim]).product::<usize>();
    let m = count(a, &a_free);
    let n = count(b, &b_free);
    let k = count(a, &a_summed);
    // As `[batch, m, k]` and `[batch, n, k]`, each element of the result is the product of two rows.
    let a = widened::<T>(&transpose(a, &[a_batch, a_free, a_summed].concat())?)?;
    let b = widened::<T>(&transpose(b, &[b_batch, b_free, b_summed].concat())?)?;
    Ok(Literal::try_from_fn(ty, |place| {
        let a_row = place / n;
        let b_row = place / (m * n) * n + place % n;
        inner_product(T::default(), &a[a_row * k..][..k], &b[b_row * k..][..k]).to_scalar()
    })?)
}

/// `x` is `[N, S.., G, C]`, the kernel `[K.., G, C, O]`, and the result `[N, S'.., G, O]`.
fn conv_in<T: Accumulator>(
    ty: Type,
    window: &[WindowDim],
    x: &Literal,
    kernel: &Literal,
) -> Result<Literal> {
    let spatial = window.len();
    let [group_dim, channel_dim] = [spatial + 1, spatial + 2];
    let shape = &x.ty().shape;
    let taps = &kernel.ty().shape[..spatial];
    let channels = shape[channel_dim];
    let result_shape = ty.shape.clone();
    let pixels = widened::<T>(x)?;
    let channels_last: Vec<_> = (0..=spatial).chain([channel_dim, group_dim]).collect();
    let filters = widened::<T>(&transpose(kernel, &channels_last)?)?;
    Ok(Literal::try_from_fn(ty, |place| {
        let index = unflatten(&result_shape, place);
        let mut total = T::default();
        for_each(taps, |tap| {
            let source = |dim: usize| match dim {
                _ if dim == 0 || dim == group_dim => Some(index[dim]),
                _ => window[dim - 1].source(index[dim], tap[dim - 1], shape[dim]),
            };
            // Padding adds nothing.
            let Some(pixel) = try_flat(&shape[..channel_dim], source) else { return };
            let group = flat(taps, |dim| tap[dim]) * shape[group_dim] + index[group_dim];
            let filter = group * result_shape[channel_dim] + index[channel_dim];
            total = inner_product(
                total,
                &pixels[pixel * channels..][..channels],
                &filters[filter * channels..][..channels],
            );
        });
        total.to_scalar()
    })?)
}

fn widened<T: Accumulator>(x: &Literal) -> Result<Vec<T>> {
    memory::collect(x.scalars().map(T::from_scalar))
}

fn inner_product<T: Accumulator>(start: T, a: &[T], b: &[T]) -> T {
    a.iter().zip(b).fold(start, |sum, (&a, &b)| sum + a * b)
}
