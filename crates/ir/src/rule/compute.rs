//! Rules of contractions and reductions.

use super::FactorKind::{self, Exchange, Merge, Pass, Sum, Whole};
use super::{Rule, having};
use crate::{Direction, DotDims, Reducer, Type, WindowDim};

pub(super) fn dot(rule: &mut Rule, dims: &DotDims, x: &[&Type]) {
    let batch = dims.batch.iter().map(|&(i, j)| vec![(0, i), (1, j)]);
    let lhs = dims.free_lhs(x[0].rank()).into_iter().map(|i| vec![(0, i)]);
    let rhs = dims.free_rhs(x[1].rank()).into_iter().map(|j| vec![(1, j)]);
    for (dim, sources) in batch.chain(lhs).chain(rhs).enumerate() {
        rule.add(x[sources[0].0].shape[sources[0].1], Pass, sources, [(0, dim)]);
    }
    for &(i, j) in dims.contract.iter() {
        rule.add(x[0].shape[i], Sum, [(0, i), (1, j)], []);
    }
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

pub(super) fn top_k(rule: &mut Rule, x: &[usize]) {
    let last = x.len() - 1;
    rule.align(&x[..last], |_| Pass);
    rule.add(x[last], Merge, [(0, last)], []);
}
