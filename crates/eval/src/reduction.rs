//! Ops that combine or order many elements.

use meshloom_ir::{BinaryOp, DType, Direction, Graph, Literal, Reducer, Scalar, Type, WindowDim};

use crate::index::{element, flat, for_each, pick, try_flat};
use crate::{Result, elementwise, run};

pub(crate) fn reduce(
    results: &[Type],
    dims: &[usize],
    reducer: Reducer,
    region: Option<&Graph>,
    x: &[Literal],
) -> Result<Vec<Literal>> {
    let shape = &x[0].ty().shape;
    let kept: Vec<_> = (0..shape.len()).filter(|dim| !dims.contains(dim)).collect();
    let mut groups = vec![Vec::new(); results[0].elements()];
    for_each(shape, |index| {
        groups[flat(&results[0].shape, |dim| index[kept[dim]])].push(flat(shape, |dim| index[dim]));
    });
    combine(results, reducer, region, x, &groups)
}

pub(crate) fn windows(
    results: &[Type],
    window: &[WindowDim],
    reducer: Reducer,
    region: Option<&Graph>,
    x: &[Literal],
) -> Result<Vec<Literal>> {
    combine(results, reducer, region, x, &members(window, &x[0].ty().shape, &results[0].shape))
}

/// For each window, the places of the elements in it.
fn members(window: &[WindowDim], shape: &[usize], counts: &[usize]) -> Vec<Vec<usize>> {
    let taps: Vec<_> = window.iter().map(|dim| dim.size).collect();
    let mut groups = Vec::new();
    for_each(counts, |at| {
        let mut places = Vec::new();
        for_each(&taps, |tap| {
            places.extend(try_flat(shape, |dim| window[dim].source(at[dim], tap[dim], shape[dim])));
        });
        groups.push(places);
    });
    groups
}

/// Reduces each group of places to one element of each result.
fn combine(
    results: &[Type],
    reducer: Reducer,
    region: Option<&Graph>,
    x: &[Literal],
    groups: &[Vec<usize>],
) -> Result<Vec<Literal>> {
    let mut totals = Vec::new();
    for places in groups {
        totals.push(match (reducer.binary(), region) {
            (None, Some(region)) => {
                let (x, identities) = x.split_at(results.len());
                places.iter().try_fold(identities.to_vec(), |mut totals, &place| {
                    totals.extend(x.iter().map(|x| element(x, place)));
                    run(region, &totals)
                })?
            }
            (op, _) => {
                let (op, dtype) = (op.unwrap_or(BinaryOp::Add), results[0].dtype);
                let next =
                    |total, &place| elementwise::accumulate(op, dtype, total, x[0].get(place));
                vec![Literal::scalar(dtype, places.iter().fold(reducer.identity(dtype), next))]
            }
        });
    }
    let result = |(i, ty): (usize, &Type)| Literal::from_fn(ty.clone(), |at| totals[at][i].get(0));
    Ok(results.iter().enumerate().map(result).collect())
}

pub(crate) fn select_and_scatter(
    window: &[WindowDim],
    select: Direction,
    x: &Literal,
    source: &Literal,
) -> Literal {
    let dtype = source.ty().dtype;
    let mut totals = vec![Reducer::Sum.identity(dtype); x.ty().elements()];
    let keep = |choice, next| if select.holds(x.get(choice), x.get(next)) { choice } else { next };
    for (places, amount) in
        members(window, &x.ty().shape, &source.ty().shape).into_iter().zip(source.scalars())
    {
        if let Some(place) = places.into_iter().reduce(keep) {
            totals[place] = elementwise::accumulate(BinaryOp::Add, dtype, totals[place], amount);
        }
    }
    Literal::from_fn(x.ty().with_dtype(dtype), |place| totals[place])
}

pub(crate) fn sort(along: usize, comparator: &Graph, x: &[Literal]) -> Result<Vec<Literal>> {
    let shape = &x[0].ty().shape;
    let (size, inner) = (shape[along], shape[along + 1..].iter().product::<usize>());
    let before = |a: usize, b: usize| {
        let pairs: Vec<_> = x.iter().flat_map(|x| [element(x, a), element(x, b)]).collect();
        Ok(run(comparator, &pairs)?[0].bytes() == [1])
    };
    let mut sources = vec![0; x[0].ty().elements()];
    for first in (0..sources.len()).filter(|place| (place / inner).is_multiple_of(size)) {
        let line: Vec<_> = (0..size).map(|i| first + i * inner).collect();
        line.iter().zip(merge_sort(&line, &before)?).for_each(|(&to, from)| sources[to] = from);
    }
    let sorted =
        |x| pick(Literal::ty(x).clone(), |index| (x, sources[flat(shape, |dim| index[dim])]));
    Ok(x.iter().map(sorted).collect())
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
    let (left, right) = (merge_sort(left, before)?, merge_sort(right, before)?);
    let (mut left, mut right, mut merged) = (&left[..], &right[..], Vec::new());
    while let (Some(&a), Some(&b)) = (left.first(), right.first()) {
        let side = if before(b, a)? { &mut right } else { &mut left };
        merged.extend(side.split_off_first());
    }
    Ok([&merged, left, right].concat())
}

pub(crate) fn top_k(ty: Type, x: &Literal) -> Vec<Literal> {
    let last = ty.rank() - 1;
    let (size, k) = (x.ty().shape[last], ty.shape[last]);
    let mut places = Vec::new();
    for row in 0..ty.shape[..last].iter().product() {
        let mut line: Vec<_> = (row * size..(row + 1) * size).collect();
        line.sort_by(|&a, &b| match (x.get(b), x.get(a)) {
            (Scalar::Float(b), Scalar::Float(a)) => b.total_cmp(&a),
            (b, a) => b.int().cmp(&a.int()),
        });
        places.extend(&line[..k]);
    }
    let indices = Literal::from_fn(ty.with_dtype(DType::I32), |at| places[at] % size);
    vec![pick(ty.clone(), |index| (x, places[flat(&ty.shape, |dim| index[dim])])), indices]
}
