//! A product of integer matrices as a multiplication and a sum. They fuse into one loop, so the
//! terms are never stored.

use meshloom_ir::{Builder, DType, DotDims, Type, Value};

/// None for factors that are floats, or if the terms are more than a tensor may have.
pub(super) fn sum_of_products(
    b: &mut Builder,
    lhs: Value,
    rhs: Value,
    dims: &DotDims,
    dtype: DType,
) -> Option<Value> {
    // The terms' dimensions are the batch, the rows, those that are summed, and the columns.
    let mut shape = Vec::new();
    let mut new_dim = |size: usize| {
        shape.push(size);
        shape.len() - 1
    };
    let mut lhs_dims = vec![0; b.ty(lhs).rank()];
    let mut rhs_dims = vec![0; b.ty(rhs).rank()];
    for &(left, right) in &dims.batch {
        lhs_dims[left] = new_dim(b.shape(lhs)[left]);
        rhs_dims[right] = lhs_dims[left];
    }
    for left in dims.free_lhs(lhs_dims.len()) {
        lhs_dims[left] = new_dim(b.shape(lhs)[left]);
    }
    let mut summed = Vec::new();
    for &(left, right) in &dims.contract {
        lhs_dims[left] = new_dim(b.shape(lhs)[left]);
        rhs_dims[right] = lhs_dims[left];
        summed.push(lhs_dims[left]);
    }
    for right in dims.free_rhs(rhs_dims.len()) {
        rhs_dims[right] = new_dim(b.shape(rhs)[right]);
    }
    if b.ty(lhs).dtype.is_float() || Type::new(dtype, &shape[..]).check().is_err() {
        return None;
    }

    let lhs = b.convert(lhs, dtype);
    let rhs = b.convert(rhs, dtype);
    let lhs = b.broadcast(lhs, &shape, &lhs_dims);
    let rhs = b.broadcast(rhs, &shape, &rhs_dims);
    let terms = b.mul(lhs, rhs);
    Some(b.sum(terms, &summed))
}
