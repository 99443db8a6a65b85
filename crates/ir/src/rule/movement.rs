//! Rules of the ops that move or look up elements.

use super::FactorKind::{Indexed, Merge, Pass, Sum, Whole};
use super::Rule;
use crate::{IndexDims, Reducer, Type};

pub(super) fn broadcast(rule: &mut Rule, dims: &[usize], x: &[usize], result: &[usize]) {
    for (dim, &size) in result.iter().enumerate() {
        let source = dims.iter().position(|&to| to == dim).filter(|&from| x[from] == size);
        rule.add(size, Pass, source.map(|from| (0, from)), [(0, dim)]);
    }
}

pub(super) fn transpose(rule: &mut Rule, order: &[usize], result: &[usize]) {
    for (dim, &from) in order.iter().enumerate() {
        rule.add(result[dim], Pass, [(0, from)], [(0, dim)]);
    }
}

/// Walks both shapes from the major end, peeling off what they have in common.
pub(super) fn reshape(rule: &mut Rule, x: &[usize], result: &[usize]) {
    let mut left = [x.to_vec(), result.to_vec()];
    let next = |left: &[usize]| left.iter().position(|&size| size > 1);
    while let (Some(i), Some(j)) = (next(&left[0]), next(&left[1])) {
        let common = gcd(left[0][i], left[1][j]);
        if common > 1 {
            rule.add(common, Pass, [(0, i)], [(0, j)]);
            left[0][i] /= common;
            left[1][j] /= common;
            continue;
        }
        // Nothing corresponds until both sides have covered the same number of elements.
        let mut covered = [1, 1];
        while let Some(dim) = next(&left[usize::from(covered[0] > covered[1])]) {
            let side = usize::from(covered[0] > covered[1]);
            let size = std::mem::replace(&mut left[side][dim], 1);
            covered[side] *= size;
            rule.add(size, Whole, (side == 0).then_some((0, dim)), (side == 1).then_some((0, dim)));
            if covered[0] == covered[1] {
                break;
            }
        }
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

pub(super) fn dynamic_slice(rule: &mut Rule, x: &[usize], result: &[usize]) {
    for (dim, &size) in x.iter().enumerate() {
        let all = (result[dim] == size).then_some((0, dim));
        rule.add(size, if all.is_some() { Pass } else { Indexed }, [(0, dim)], all);
    }
}

pub(super) fn dynamic_update(rule: &mut Rule, update: &[usize], result: &[usize]) {
    for (dim, &size) in result.iter().enumerate() {
        match update[dim] == size {
            true => rule.add(size, Pass, [(0, dim), (1, dim)], [(0, dim)]),
            false => rule.add(size, Indexed, [(0, dim)], [(0, dim)]),
        }
    }
}

pub(super) fn gather(rule: &mut Rule, dims: &IndexDims, x: &[&Type]) {
    let outer = &x[1].shape;
    for (dim, &size) in outer.iter().enumerate() {
        let table = batch_partner(dims, dim);
        rule.add(size, Pass, (1..x.len()).map(|i| (i, dim)).chain(table), [(0, dim)]);
    }
    for (dim, to) in dims.rest(x[0].rank()).into_iter().zip(outer.len()..) {
        rule.add(x[0].shape[dim], Pass, [(0, dim)], [(0, to)]);
    }
    for &dim in dims.indexed.iter() {
        rule.add(x[0].shape[dim], Indexed, [(0, dim)], []);
    }
}

pub(super) fn scatter(rule: &mut Rule, dims: &IndexDims, combine: Option<Reducer>, x: &[&Type]) {
    let outer = &x[2].shape;
    rule.accumulates = combine == Some(Reducer::Sum);
    for (dim, &size) in outer.iter().enumerate() {
        let table = batch_partner(dims, dim);
        let across = match combine {
            Some(Reducer::Sum) => Sum,
            // Every part may start from the operand, since taking it twice changes nothing.
            Some(Reducer::Max | Reducer::Min) => Merge,
            _ => Whole,
        };
        let kind = if table.is_some() { Pass } else { across };
        rule.add(size, kind, (1..x.len()).map(|i| (i, dim)).chain(table), table);
    }
    for (dim, from) in dims.rest(x[0].rank()).into_iter().zip(outer.len()..) {
        rule.add(x[0].shape[dim], Pass, [(0, dim), (1, from)], [(0, dim)]);
    }
    for &dim in dims.indexed.iter() {
        rule.add(x[0].shape[dim], Indexed, [(0, dim)], [(0, dim)]);
    }
}

/// The dimension of the table that moves in step with dimension `dim` of the indices.
fn batch_partner(dims: &IndexDims, dim: usize) -> Option<(usize, usize)> {
    dims.batch.iter().find(|pair| pair.1 == dim).map(|pair| (0, pair.0))
}
