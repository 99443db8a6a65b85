//! Ops that put elements in order.

use meshloom_ir::{DType, Graph, Literal, Scalar, Type};

use crate::index::{element, flat, pick};
use crate::{Result, memory, run};

pub(crate) fn sort(along: usize, comparator: &Graph, x: &[Literal]) -> Result<Vec<Literal>> {
    let shape = &x[0].ty().shape;
    let size = shape[along];
    let stride: usize = shape[along + 1..].iter().product();
    let before = |a: usize, b: usize| {
        let pairs: Vec<_> = x.iter().flat_map(|x| [element(x, a), element(x, b)]).collect();
        Ok(run(comparator, &pairs)?[0].bytes() == [1])
    };
    // For each place of the results, the place that its element comes from.
    let mut sources = memory::collect(0..x[0].ty().elements())?;
    for first in (0..sources.len()).filter(|place| (place / stride).is_multiple_of(size)) {
        let line = memory::collect((0..size).map(|i| first + i * stride))?;
        for (&to, from) in line.iter().zip(merge_sort(&line, &before)?) {
            sources[to] = from;
        }
    }
    let mut sorted = Vec::new();
    for tensor in x {
        let source = |index: &[usize]| (tensor, sources[flat(shape, |dim| index[dim])]);
        sorted.push(pick(tensor.ty().clone(), source)?);
    }
    Ok(sorted)
}

/// The standard library's sorts may panic on a comparator that is no order, as `<` is with NaN.
fn merge_sort(
    items: &[usize],
    before: &dyn Fn(usize, usize) -> Result<bool>,
) -> Result<Vec<usize>> {
    if items.len() < 2 {
        return Ok(items.to_vec());
    }
    let (left, right) = items.split_at(items.len() / 2);
    let mut left = &merge_sort(left, before)?[..];
    let mut right = &merge_sort(right, before)?[..];
    let mut merged = memory::with_capacity(items.len())?;
    while let (Some(&a), Some(&b)) = (left.first(), right.first()) {
        let side = if before(b, a)? { &mut right } else { &mut left };
        merged.extend(side.split_off_first());
    }
    merged.extend(left.iter().chain(right));
    Ok(merged)
}

pub(crate) fn top_k(ty: Type, x: &Literal) -> Result<Vec<Literal>> {
    let last = ty.rank() - 1;
    let size = x.ty().shape[last];
    let mut places: Vec<usize> = memory::with_capacity(ty.elements())?;
    for row in 0..ty.shape[..last].iter().product() {
        let mut line = memory::collect(row * size..(row + 1) * size)?;
        // This sort allocates nothing. The lower place wins a tie.
        line.sort_unstable_by(|&a, &b| {
            let descending = match (x.get(b), x.get(a)) {
                (Scalar::Float(b), Scalar::Float(a)) => b.total_cmp(&a),
                (b, a) => b.int().cmp(&a.int()),
            };
            descending.then(a.cmp(&b))
        });
        places.extend(&line[..ty.shape[last]]);
    }
    let indices = Literal::try_from_fn(ty.with_dtype(DType::I32), |at| places[at] % size)?;
    let values = pick(ty.clone(), |index| (x, places[flat(&ty.shape, |dim| index[dim])]))?;
    Ok(vec![values, indices])
}
