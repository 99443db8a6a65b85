//! Ops that read indices from tensors.

use meshloom_ir::{Graph, IndexDims, Literal, Reducer, Type};

use crate::index::{element, flat, for_each, pick, try_flat};
use crate::{Result, elementwise, memory, movement, run};

pub(crate) fn dynamic_slice(ty: Type, x: &Literal, start: &[Literal]) -> Result<Literal> {
    let start = clamped(start, x.ty(), &ty);
    movement::slice(ty, x, &start, &vec![1; start.len()])
}

pub(crate) fn dynamic_update(x: &Literal, update: &Literal, start: &[Literal]) -> Result<Literal> {
    let start = clamped(start, x.ty(), update.ty());
    let block = &update.ty().shape;
    pick(x.ty().clone(), |index| {
        let inside = |dim: usize| index[dim].checked_sub(start[dim]).filter(|&at| at < block[dim]);
        match try_flat(block, inside) {
            Some(place) => (update, place),
            None => (x, flat(&x.ty().shape, |dim| index[dim])),
        }
    })
}

fn clamped(start: &[Literal], whole: &Type, block: &Type) -> Vec<usize> {
    let room = |dim: usize| (whole.shape[dim] - block.shape[dim]) as i128;
    start.iter().enumerate().map(|(dim, at)| at.get(0).int().clamp(0, room(dim)) as usize).collect()
}

pub(crate) fn gather(
    ty: Type,
    dims: &IndexDims,
    x: &Literal,
    indices: &[Literal],
) -> Result<Literal> {
    let shape = &x.ty().shape;
    pick(ty, |index| {
        let at = address(dims, shape.len(), indices, index);
        (x, flat(shape, |dim| at[dim].clamp(0, shape[dim] as i128 - 1) as usize))
    })
}

pub(crate) fn scatter(
    dims: &IndexDims,
    combine: Option<Reducer>,
    region: Option<&Graph>,
    operands: &[Literal],
) -> Result<Literal> {
    let x = &operands[0];
    let updates = &operands[1];
    let indices = &operands[2..];
    let Type { dtype, shape } = x.ty();
    let mut places = memory::with_capacity(updates.ty().elements())?;
    for_each(&updates.ty().shape, |index| {
        let at = address(dims, shape.len(), indices, index);
        places
            .push(try_flat(shape, |dim| usize::try_from(at[dim]).ok().filter(|&i| i < shape[dim])));
    });
    let mut totals = memory::collect(x.scalars())?;
    for (from, place) in places.into_iter().enumerate() {
        let Some(total) = place.map(|place| &mut totals[place]) else { continue };
        *total = match (combine.and_then(Reducer::binary), region) {
            (Some(op), _) => elementwise::accumulate(op, *dtype, *total, updates.get(from)),
            (None, Some(region)) => {
                run(region, &[Literal::scalar(*dtype, *total), element(updates, from)])?[0].get(0)
            }
            (None, None) => updates.get(from),
        };
    }
    Ok(Literal::try_from_fn(x.ty().clone(), |place| totals[place])?)
}

/// The index in the addressed tensor that belongs to `index` of the gathered one.
fn address(dims: &IndexDims, rank: usize, indices: &[Literal], index: &[usize]) -> Vec<i128> {
    let outer = &indices[0].ty().shape;
    let mut at = vec![0; rank];
    for (&dim, indices) in dims.indexed.iter().zip(indices) {
        at[dim] = indices.get(flat(outer, |dim| index[dim])).int();
    }
    let rest = dims.rest(rank).into_iter().zip(outer.len()..);
    for (dim, from) in dims.batch.iter().copied().chain(rest) {
        at[dim] = index[from] as i128;
    }
    at
}
