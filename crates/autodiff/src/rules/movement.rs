use meshloom_ir::{Builder, Op, Padding, Value};

use super::Visit;
use crate::tape::Cotangents;

pub(super) fn broadcast(b: &mut Builder, dims: &[usize], visit: &Visit) -> Value {
    let dy = visit.dy(b);
    let from = b.shape(visit.x[0]).to_vec();
    let to = b.shape(dy).to_vec();
    let source = |dim: usize| dims.iter().position(|&d| d == dim).filter(|&i| from[i] == to[dim]);
    let repeated: Vec<_> = (0..to.len()).filter(|&dim| source(dim).is_none()).collect();
    let kept: Vec<_> = (0..to.len()).filter_map(source).collect();
    let total = b.sum(dy, &repeated);
    let ordered = untranspose(b, total, &kept);
    b.reshape(ordered, &from)
}

pub(super) fn reshape(b: &mut Builder, visit: &Visit) -> Value {
    let dy = visit.dy(b);
    let shape = b.shape(visit.x[0]).to_vec();
    b.reshape(dy, &shape)
}

/// Orders the dimensions of `x` by their `labels`.
pub(super) fn untranspose(b: &mut Builder, x: Value, labels: &[usize]) -> Value {
    let mut order = Vec::from_iter(0..labels.len());
    order.sort_by_key(|&dim| labels[dim]);
    b.transpose(x, &order)
}

pub(super) fn slice(b: &mut Builder, start: &[usize], strides: &[usize], visit: &Visit) -> Value {
    let dy = visit.dy(b);
    let padding = |dim: usize| {
        let spread = Padding { low: start[dim] as i64, high: 0, interior: strides[dim] - 1 };
        let high = b.shape(visit.x[0])[dim] as i64 - spread.padded(b.shape(dy)[dim]) as i64;
        Padding { high, ..spread }
    };
    let padding: Vec<_> = (0..start.len()).map(padding).collect();
    b.pad(dy, &padding, 0)
}

pub(super) fn pad(b: &mut Builder, padding: &[Padding], visit: &Visit) -> Cotangents {
    let dy = visit.dy(b);
    let shape = b.shape(visit.x[0]).to_vec();
    visit.each(|i| {
        if i == 1 {
            let zeros = b.full_like(visit.x[0], 0);
            let is_fill = b.pad(zeros, padding, 1);
            let filled = b.mul(dy, is_fill);
            return b.sum(filled, &Vec::from_iter(0..shape.len()));
        }
        unpad(b, dy, padding, &shape)
    })
}

/// Picks the elements of a tensor of `shape` out of its padded form. Those that negative padding
/// cut off become zeros. Undoing the edges first would rebuild all the holes between those.
fn unpad(b: &mut Builder, padded: Value, padding: &[Padding], shape: &[usize]) -> Value {
    let mut start = Vec::new();
    let mut kept = Vec::new();
    let mut strides = Vec::new();
    let mut cut_off = Vec::new();
    for (dim, (pad, &size)) in padding.iter().zip(shape).enumerate() {
        // Element `i` is at place `low + i * step`.
        let step = pad.interior + 1;
        let elements_before = |place: i64| ((place - pad.low).max(0) as usize).div_ceil(step);
        let first = elements_before(0).min(size);
        let end = elements_before(b.shape(padded)[dim] as i64).min(size);
        start.push(if first < end { (pad.low + (first * step) as i64) as usize } else { 0 });
        kept.push(end - first);
        strides.push(if end - first > 1 { step } else { 1 });
        cut_off.push(Padding::edges(first as i64, (size - end) as i64));
    }
    let elements = b.op(Op::Slice { start, shape: kept, strides }, &[padded]);
    b.pad(elements, &cut_off, 0)
}

pub(super) fn concat(b: &mut Builder, dim: usize, visit: &Visit) -> Cotangents {
    let dy = visit.dy(b);
    let sizes: Vec<_> = visit.x.iter().map(|&part| b.shape(part)[dim]).collect();
    visit.each(|i| b.narrow(dy, dim, sizes[..i].iter().sum(), sizes[i]))
}
