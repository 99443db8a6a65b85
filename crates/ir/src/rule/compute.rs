//! Rules of contractions, reductions and composites.

use super::FactorKind::{self, Exchange, Indexed, Merge, Pass, Sum, Whole};
use super::{Rule, having};
use crate::{Composite, Direction, DotDims, Reducer, Type, WindowDim};

pub(super) fn dot(rule: &mut Rule, dims: &DotDims, x: &[&Type]) {
    let batch = dims.batch.iter().map(|&(i, j)| vec![(0, i), (1, j)]);
    let lhs = dims.free_lhs(x[0].rank()).into_iter().map(|i| vec![(0, i)]);
    let rhs = dims.free_rhs(x[1].rank()).into_iter().map(|j| vec![(1, j)]);
    for (dim, sources) in batch.chain(lhs).chain(rhs).enumerate() {
        rule.add(x[sources[0].0].shape[sources[0].1], Pass, sources, [(0, dim)]);
    }
    dims.contract.iter().for_each(|&(i, j)| rule.add(x[0].shape[i], Sum, [(0, i), (1, j)], []));
}

pub(super) fn conv(rule: &mut Rule, window: &[WindowDim], x: &[&Type], result: &[usize]) {
    let n = window.len();
    rule.add(result[0], Pass, [(0, 0)], [(0, 0)]);
    for (i, window) in window.iter().enumerate() {
        let kind = sliding(window, x[0].shape[i + 1]);
        // In a weight's gradient the kernel is the large side, and so the one to divide.
        if window.size > result[i + 1] && kind != Whole {
            rule.add(window.size, Sum, [(0, i + 1), (1, i)], []);
        } else {
            rule.add(result[i + 1], kind, [(0, i + 1)], [(0, i + 1)]);
        }
    }
    rule.add(result[n + 1], Pass, [(0, n + 1), (1, n)], [(0, n + 1)]);
    rule.add(x[0].shape[n + 2], Sum, [(0, n + 2), (1, n + 1)], []);
    rule.add(result[n + 2], Pass, [(1, n + 2)], [(0, n + 2)]);
}

/// What it takes to divide a dimension of `size` along which `window` slides.
pub(super) fn sliding(window: &WindowDim, size: usize) -> FactorKind {
    if window.is_trivial() {
        Pass
    } else if window.is_sparse(size) {
        // A shard with its halo would hold all the padding between its windows.
        Whole
    } else {
        Exchange
    }
}

pub(super) fn reduce(rule: &mut Rule, dims: &[usize], reducer: Reducer, x: &[usize]) {
    let mut kept = 0;
    for (dim, &size) in x.iter().enumerate() {
        let operands = having(&rule.operands, dim);
        if dims.contains(&dim) {
            rule.add(size, if reducer == Reducer::Sum { Sum } else { Merge }, operands, []);
        } else {
            rule.add(size, Pass, operands, having(&rule.results, kept));
            kept += 1;
        }
    }
}

/// A split `select_and_scatter` fills its padding with a value that is never selected, and only
/// floats have one to spare.
pub(super) fn unpool(rule: &mut Rule, window: &[WindowDim], select: Direction, x: &Type) {
    let ordered = !matches!(select, Direction::Eq | Direction::Ne);
    let fillable = |dim: &WindowDim| x.dtype.is_float() || dim.padding == Default::default();
    rule.align(&x.shape, |dim| {
        let splits = ordered && window[dim].padding.interior == 0 && fillable(&window[dim]);
        match sliding(&window[dim], x.shape[dim]) {
            Exchange if !splits => Whole,
            kind => kind,
        }
    });
}

/// An op on the rows of its first operand. Only the tensors of that rank have the last factor.
pub(super) fn rows(rule: &mut Rule, x: &[usize], across: FactorKind, along: FactorKind) {
    let last = x.len() - 1;
    rule.align(&x[..last], |_| across);
    let results = having(&rule.results, last).into_iter().filter(|_| along != Merge);
    rule.add(x[last], along, having(&rule.operands, last), results);
}

pub(super) fn composite(rule: &mut Rule, op: &Composite, x: &[&Type]) {
    let shape = &x[0].shape[..];
    let last = shape.len().saturating_sub(1);
    let at = |tensors: &'static [usize], dim: usize| tensors.iter().map(move |&i| (i, dim));
    match op {
        Composite::Activation(_) | Composite::ActivationBackward(_) | Composite::Threefry => {
            rule.align(shape, |_| Pass);
        }
        Composite::CrossEntropy => rows(rule, shape, Pass, Merge),
        Composite::CrossEntropyBackward => rows(rule, shape, Pass, Indexed),
        Composite::Norm { .. } => {
            (0..last).for_each(|dim| rule.add(shape[dim], Pass, [(0, dim)], at(&[0, 1, 2], dim)));
        }
        Composite::NormBackward { .. } => {
            (0..last).for_each(|dim| rule.add(shape[dim], Sum, at(&[0, 2, 3, 4], dim), [(0, dim)]));
        }
        Composite::Attention { .. } => {
            rule.add(shape[0], Pass, at(&[0, 1, 2], 0), at(&[0, 1], 0));
            rule.add(shape[1], Pass, [(0, 1), (3, 0)], at(&[0, 1], 1));
            rule.add(shape[2], Pass, at(&[0, 1, 2], 2), at(&[0, 1], 2));
            rule.add(shape[3], Pass, [(0, 3)], at(&[0, 1], 3));
            rule.add(x[1].shape[1], keys(x[0], Merge), at(&[1, 2], 1), []);
        }
        Composite::AttentionBackward { .. } => {
            rule.add(shape[0], Pass, at(&[0, 1, 2, 4, 5, 6], 0), at(&[0, 1, 2], 0));
            rule.add(shape[1], Sum, at(&[0, 4, 5, 6], 1).chain([(3, 0)]), [(0, 1)]);
            rule.add(shape[2], Pass, at(&[0, 1, 2, 4, 5, 6], 2), at(&[0, 1, 2], 2));
            rule.add(shape[3], Sum, at(&[0, 4, 5, 6], 3), [(0, 3)]);
            rule.add(x[1].shape[1], keys(x[0], Sum), at(&[1, 2], 1), at(&[1, 2], 1));
        }
    }
}

/// Split keys give partial results in the queries' type, which must not be rounded to 16 bits.
fn keys(q: &Type, kind: FactorKind) -> FactorKind {
    if q.dtype == q.dtype.accumulator() { kind } else { Whole }
}
