//! Values that differ from device to device.

use meshloom_ir::{
    BinaryOp, Builder, Collective, DType, Direction, Literal, Op, Padding, Scalar, Type, Value,
};
use meshloom_mesh::Axes;

pub(super) fn collective(b: &mut Builder, kind: Collective, axes: &Axes, x: Value) -> Value {
    b.op(Op::Collective { axes: axes.clone(), kind }, &[x])
}

/// The global index of the first element of this device's block.
pub(super) fn offset(b: &mut Builder, axes: &Axes, block: usize) -> Value {
    let index = b.op(Op::AxisIndex(axes.clone()), &[]);
    b.with_scalar(BinaryOp::Mul, index, block)
}

/// This device's entry of a table over its group.
pub(super) fn lookup(b: &mut Builder, axes: &Axes, table: &[i64]) -> Value {
    if table.iter().all(|&entry| entry == table[0]) {
        return b.scalar(DType::I32, table[0]);
    }
    let index = b.op(Op::AxisIndex(axes.clone()), &[]);
    let table = b.constant(Literal::from_fn(Type::new(DType::I32, [table.len()]), |at| table[at]));
    let entry = b.dynamic_slice(table, &[index], &[1]);
    b.reshape(entry, &[])
}

/// Combines every element of `x` with a scalar.
pub(super) fn with_each(b: &mut Builder, op: BinaryOp, x: Value, scalar: Value) -> Value {
    let spread = b.broadcast_like(scalar, x, &[]);
    b.binary(op, x, spread)
}

/// Compares each element's index along `dim` with a scalar.
pub(super) fn compare_index(
    b: &mut Builder,
    shape: &[usize],
    dim: usize,
    direction: Direction,
    bound: Value,
) -> Value {
    // One comparison for each index, not for each element.
    let index = b.iota(&[shape[dim]], 0);
    let bound = b.broadcast(bound, &[shape[dim]], &[]);
    let holds = b.compare(direction, index, bound);
    b.broadcast(holds, shape, &[dim])
}

/// Replaces the padding of a split dimension of `size` by a scalar.
pub(super) fn mask_padding(
    b: &mut Builder,
    x: Value,
    dim: usize,
    axes: &Axes,
    size: usize,
    fill: Value,
) -> Value {
    let shape = b.shape(x).to_vec();
    if shape[dim] * axes.size() == size {
        return x;
    }
    let size = b.scalar(DType::I32, size);
    let offset = offset(b, axes, shape[dim]);
    let real = b.sub(size, offset);
    let keep = compare_index(b, &shape, dim, Direction::Lt, real);
    let fill = b.broadcast(fill, &shape, &[]);
    b.select(keep, x, fill)
}

/// What goes where nothing may be read. A float that is read all the same shows as NaN.
pub(super) fn filler(dtype: DType) -> Scalar {
    if dtype.is_float() { f64::NAN.into() } else { 0.into() }
}

/// Pads a dimension with `fill` at its end, or cuts it there.
pub(super) fn resize(b: &mut Builder, x: Value, dim: usize, size: usize, fill: Scalar) -> Value {
    match size.checked_sub(b.shape(x)[dim]) {
        Some(more) => b.pad_dim(x, dim, Padding::edges(0, more as i64), fill),
        None => b.narrow(x, dim, 0, size),
    }
}

/// `len` elements of a dimension, from a scalar start.
pub(super) fn dynamic_narrow(
    b: &mut Builder,
    x: Value,
    dim: usize,
    start: Value,
    len: usize,
) -> Value {
    let mut shape = b.shape(x).to_vec();
    let mut starts = vec![b.scalar(DType::I32, 0); shape.len()];
    shape[dim] = len;
    starts[dim] = start;
    slice_at(b, x, &starts, &shape)
}

/// A dynamic slice, or a static one if every device starts at the same place.
pub(super) fn slice_at(b: &mut Builder, x: Value, starts: &[Value], shape: &[usize]) -> Value {
    let known: Option<Vec<_>> =
        starts.iter().map(|&start| Some(b.splat(start)?.int() as usize)).collect();
    match known {
        Some(starts) => b.slice(x, &starts, shape),
        None => b.dynamic_slice(x, starts, shape),
    }
}
