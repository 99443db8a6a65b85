use std::sync::Arc;

use meshloom_ir::{BinaryOp, Builder, DType, Direction, IndexDims, Op, Reducer, Type, Value};

use super::Visit;
use crate::Result;
use crate::tape::Cotangents;

pub(super) fn dynamic_slice(b: &mut Builder, visit: &Visit) -> Value {
    let dy = visit.dy(b);
    let zeros = b.full_like(visit.x[0], 0);
    b.dynamic_update(zeros, dy, &visit.x[1..])
}

pub(super) fn dynamic_update(b: &mut Builder, visit: &Visit) -> Cotangents {
    let dy = visit.dy(b);
    let start = &visit.x[2..];
    let shape = b.shape(visit.x[1]).to_vec();
    let zeros = b.full_like(visit.x[1], 0);
    visit.each(|i| {
        if i == 0 { b.dynamic_update(dy, zeros, start) } else { b.dynamic_slice(dy, start, &shape) }
    })
}

pub(super) fn gather(b: &mut Builder, dims: &IndexDims, visit: &Visit) -> Value {
    let dy = visit.dy(b);
    let zeros = b.full_like(visit.x[0], 0);
    let indices = clamped(b, dims, visit.x[0], &visit.x[1..]);
    put(b, dims, Some(Reducer::Sum), [zeros, dy], &indices)
}

pub(super) fn scatter(
    b: &mut Builder,
    dims: &IndexDims,
    combine: Option<Reducer>,
    visit: &Visit,
) -> Result<Cotangents> {
    let x = visit.x[0];
    let updates = visit.x[1];
    let indices = &visit.x[2..];
    let y = visit.y[0];
    let look_up =
        |b: &mut Builder, table| b.op(Op::Gather(dims.clone()), &[&[table], indices].concat());
    let rows = Vec::from_iter(0..b.ty(indices[0]).rank());
    let mut counts = b.full(b.ty(updates).with_dtype(DType::Bool), true);
    for (&index, held) in indices.iter().zip(clamped(b, dims, x, indices)) {
        let in_range = b.compare(Direction::Eq, index, held);
        let in_range = b.broadcast_like(in_range, updates, &rows);
        counts = b.and(counts, in_range);
    }
    let mut dy = visit.dy(b);
    let dx = match combine {
        Some(Reducer::Sum) => dy,
        // Of the updates to one place, only the last is seen.
        None => {
            let shape = b.shape(indices[0]).to_vec();
            let order = b.iota(&[shape.iter().product()], 0);
            let order = b.reshape(order, &shape);
            let order = b.broadcast_like(order, updates, &rows);
            let nobody = b.full(b.ty(x).with_dtype(DType::I32), -1);
            let writer = put(b, dims, None, [nobody, order], indices);
            let last = look_up(b, writer);
            let is_last = b.compare(Direction::Eq, last, order);
            counts = b.and(counts, is_last);
            let untouched = b.compare(Direction::Eq, writer, nobody);
            b.mask(untouched, dy, 0)
        }
        // The values that equal the result share its gradient.
        Some(Reducer::Max | Reducer::Min) => {
            let result = look_up(b, y);
            let stays = b.compare(Direction::Eq, x, y);
            let wins = b.compare(Direction::Eq, updates, result);
            counts = b.and(counts, wins);
            let ones = [stays, counts].map(|flag| b.convert(flag, b.ty(x).dtype));
            let sharers = put(b, dims, Some(Reducer::Sum), ones, indices);
            dy = b.div(dy, sharers);
            b.mask(stays, dy, 0)
        }
        Some(Reducer::Product | Reducer::Region) => {
            return visit.no_derivative("a scatter by a product or a custom function");
        }
    };
    let d_updates = look_up(b, dy);
    Ok(vec![Some(dx), Some(b.mask(counts, d_updates, 0))])
}

/// Sorts again with each element's index in tow, to learn where it came from.
pub(super) fn sort(b: &mut Builder, dim: usize, visit: &Visit) -> meshloom_ir::Result<Cotangents> {
    let before = &visit.node.regions[0];
    let mut wider = Builder::at(b.origin.clone());
    let pairs = wider.inputs(before.types(before.inputs()));
    wider.inputs([Type::scalar(DType::I32), Type::scalar(DType::I32)]);
    let goes_first = wider.inline(before, &pairs);
    let shape = b.shape(visit.x[0]).to_vec();
    let operands = [&visit.x[..], &[b.iota(&shape, dim)]].concat();
    let sorted = b.try_node(Op::Sort(dim), &operands, vec![Arc::new(wider.finish(goes_first)?)])?;
    let back = |(dy, &x): (&Option<Value>, &Value)| {
        dy.map(|dy| put_back(b, x, dim, sorted[visit.x.len()], dy))
    };
    Ok(visit.cotangents.iter().zip(&visit.x).map(back).collect())
}

pub(super) fn top_k(b: &mut Builder, visit: &Visit) -> Value {
    let dy = visit.dy(b);
    let last = b.ty(visit.x[0]).rank() - 1;
    put_back(b, visit.x[0], last, visit.y[1], dy)
}

/// Zeros like `x`, with each of `values` added at its `places` along `dim`.
fn put_back(b: &mut Builder, x: Value, dim: usize, places: Value, values: Value) -> Value {
    let batch = (0..b.ty(x).rank()).filter(|&d| d != dim).map(|d| (d, d)).collect();
    let zeros = b.full_like(x, 0);
    put(b, &IndexDims { indexed: vec![dim], batch }, Some(Reducer::Sum), [zeros, values], &[places])
}

fn put(
    b: &mut Builder,
    dims: &IndexDims,
    combine: Option<Reducer>,
    data: [Value; 2],
    indices: &[Value],
) -> Value {
    b.op(Op::Scatter { dims: dims.clone(), combine }, &[&data, indices].concat())
}

fn clamped(b: &mut Builder, dims: &IndexDims, x: Value, indices: &[Value]) -> Vec<Value> {
    let clamp = |(&index, &dim): (&Value, &usize)| {
        let below = b.with_scalar(BinaryOp::Min, index, b.shape(x)[dim] as i64 - 1);
        b.with_scalar(BinaryOp::Max, below, 0)
    };
    indices.iter().zip(&dims.indexed).map(clamp).collect()
}
