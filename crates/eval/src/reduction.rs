//! Ops that combine many elements into one.

use meshloom_ir::{BinaryOp, Direction, Graph, Literal, Reducer, Type, WindowDim};

use crate::index::{element, flat, for_each, set_element, unflatten};
use crate::{Result, elementwise, memory, run};

pub(crate) fn reduce(
    results: &[Type],
    dims: &[usize],
    reducer: Reducer,
    region: Option<&Graph>,
    x: &[Literal],
) -> Result<Vec<Literal>> {
    // A reduction is a window that covers the reduced dimensions whole.
    let shape = &x[0].ty().shape;
    let mut window = vec![WindowDim::new(1); shape.len()];
    let mut counts = shape.clone();
    for &dim in dims {
        window[dim] = WindowDim::new(shape[dim]);
        counts[dim] = 1;
    }
    combine(results, reducer, region, x, &Windows { window: &window, shape, counts: &counts })
}

pub(crate) fn windows(
    results: &[Type],
    window: &[WindowDim],
    reducer: Reducer,
    region: Option<&Graph>,
    x: &[Literal],
) -> Result<Vec<Literal>> {
    let windows = Windows { window, shape: &x[0].ty().shape, counts: &results[0].shape };
    combine(results, reducer, region, x, &windows)
}

pub(crate) fn select_and_scatter(
    window: &[WindowDim],
    select: Direction,
    x: &Literal,
    source: &Literal,
) -> Result<Literal> {
    let dtype = source.ty().dtype;
    let windows = Windows { window, shape: &x.ty().shape, counts: &source.ty().shape };
    let zero = Reducer::Sum.identity(dtype);
    let mut totals = memory::collect(std::iter::repeat_n(zero, x.ty().elements()))?;
    let keep = |choice, next| if select.holds(x.get(choice), x.get(next)) { choice } else { next };
    for (at, amount) in source.scalars().enumerate() {
        if let Some(place) = windows.members(at)?.into_iter().reduce(keep) {
            totals[place] = elementwise::accumulate(BinaryOp::Add, dtype, totals[place], amount);
        }
    }
    Ok(Literal::try_from_fn(x.ty().with_dtype(dtype), |place| totals[place])?)
}

/// The windows over a tensor of `shape`, of which there are `counts` along each dimension.
struct Windows<'a> {
    window: &'a [WindowDim],
    shape: &'a [usize],
    counts: &'a [usize],
}

impl Windows<'_> {
    /// The places of the elements in the window at row-major place `at`, in row-major order.
    fn members(&self, at: usize) -> Result<Vec<usize>> {
        let mut along = Vec::new();
        for (dim, position) in unflatten(self.counts, at).into_iter().enumerate() {
            let window = &self.window[dim];
            let size = self.shape[dim];
            let mut indices = memory::with_capacity(window.size.min(size))?;
            indices.extend(window.members(position, size));
            along.push(indices);
        }
        let sizes: Vec<_> = along.iter().map(Vec::len).collect();
        let mut places = memory::with_capacity(sizes.iter().product())?;
        for_each(&sizes, |member| places.push(flat(self.shape, |dim| along[dim][member[dim]])));
        Ok(places)
    }
}

/// Reduces each window to one element of each result.
fn combine(
    results: &[Type],
    reducer: Reducer,
    region: Option<&Graph>,
    operands: &[Literal],
    windows: &Windows<'_>,
) -> Result<Vec<Literal>> {
    let (x, identities) = operands.split_at(results.len());
    let mut outputs = Vec::new();
    for ty in results {
        outputs.push(Literal::try_zeros(ty.clone())?);
    }
    for at in 0..results[0].elements() {
        let places = windows.members(at)?;
        let totals = match (reducer.binary(), region) {
            (Some(op), _) => {
                let dtype = results[0].dtype;
                let mut total = reducer.identity(dtype);
                for place in places {
                    total = elementwise::accumulate(op, dtype, total, x[0].get(place));
                }
                vec![Literal::scalar(dtype, total)]
            }
            (None, Some(region)) => {
                let mut totals = identities.to_vec();
                for place in places {
                    totals.extend(x.iter().map(|x| element(x, place)));
                    totals = run(region, &totals)?;
                }
                totals
            }
            (None, None) => unreachable!("the verifier demands the region of such a reducer"),
        };
        for (output, total) in outputs.iter_mut().zip(&totals) {
            set_element(output, at, total);
        }
    }
    Ok(outputs)
}
