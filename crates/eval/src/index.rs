//! Row-major indices.

use meshloom_ir::{Literal, Type};

use crate::Result;

/// Calls `visit` with each index of `shape`, in row-major order.
pub(crate) fn for_each(shape: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut index = vec![0; shape.len()];
    for _ in 0..shape.iter().product() {
        visit(&index);
        for dim in (0..shape.len()).rev() {
            index[dim] += 1;
            if index[dim] < shape[dim] {
                break;
            }
            index[dim] = 0;
        }
    }
}

/// The row-major place of the element whose index in each dimension is `at(dim)`.
pub(crate) fn flat(shape: &[usize], mut at: impl FnMut(usize) -> usize) -> usize {
    shape.iter().enumerate().fold(0, |place, (dim, size)| place * size + at(dim))
}

/// Like [`flat`], for an element that may lie outside.
pub(crate) fn try_flat(
    shape: &[usize],
    mut at: impl FnMut(usize) -> Option<usize>,
) -> Option<usize> {
    shape.iter().enumerate().try_fold(0, |place, (dim, size)| Some(place * size + at(dim)?))
}

/// The index of the element at a row-major place: the inverse of [`flat`].
pub(crate) fn unflatten(shape: &[usize], mut place: usize) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for dim in (0..shape.len()).rev() {
        index[dim] = place % shape[dim];
        place /= shape[dim];
    }
    index
}

/// A tensor whose element at each index is a copy of the bits of some other tensor's element.
pub(crate) fn pick<'a>(
    ty: Type,
    mut source: impl FnMut(&[usize]) -> (&'a Literal, usize),
) -> Result<Literal> {
    let shape = ty.shape.clone();
    let width = ty.dtype.bytes();
    let mut result = Literal::try_zeros(ty)?;
    let mut slots = result.bytes_mut().chunks_exact_mut(width);
    for_each(&shape, |index| {
        let (from, place) = source(index);
        if let Some(slot) = slots.next() {
            slot.copy_from_slice(&from.bytes()[place * width..][..width]);
        }
    });
    Ok(result)
}

/// The element at a row-major place, as a scalar tensor.
pub(crate) fn element(x: &Literal, place: usize) -> Literal {
    let width = x.ty().dtype.bytes();
    let mut scalar = Literal::zeros(Type::scalar(x.ty().dtype));
    scalar.bytes_mut().copy_from_slice(&x.bytes()[place * width..][..width]);
    scalar
}

/// Overwrites the element at a row-major place with a scalar tensor of the same element type.
pub(crate) fn set_element(x: &mut Literal, place: usize, scalar: &Literal) {
    let width = x.ty().dtype.bytes();
    x.bytes_mut()[place * width..][..width].copy_from_slice(scalar.bytes());
}
