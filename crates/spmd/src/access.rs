//! Which elements of an operand each part of an op reads, along a dimension that needs neighbours.

use std::ops::Range;

use meshloom_ir::{Op, Padding, Type, WindowDim};

/// A window that slides along an operand's dimension, and whose positions are shared out.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub(crate) window: WindowDim,
    /// The number of positions.
    pub(crate) count: usize,
    /// Whether the first part reads the last elements.
    pub(crate) reversed: bool,
}

impl Access {
    /// How `op` reads dimension `dim` of an operand, if it is an op that slides.
    pub(crate) fn of(
        op: &Op,
        operands: &[&Type],
        result: &Type,
        operand: usize,
        dim: usize,
    ) -> Option<Self> {
        let shifted = |low: i64| WindowDim { padding: Padding::edges(low, 0), ..WindowDim::new(1) };
        let mut count = *result.shape.get(dim)?;
        let window = match op {
            Op::Slice { start, strides, .. } => {
                WindowDim { stride: strides[dim], ..shifted(-(start[dim] as i64)) }
            }
            Op::Pad(padding) => WindowDim { padding: padding[dim], ..WindowDim::new(1) },
            Op::Concat(along) if *along == dim => {
                shifted(operands[..operand].iter().map(|ty| ty.shape[dim] as i64).sum())
            }
            Op::Reverse(dims) if dims.contains(&dim) => WindowDim::new(1),
            Op::ReduceWindow { window, .. } => window[dim],
            Op::SelectAndScatter { window, .. } if operand == 0 => {
                count = operands[1].shape[dim];
                window[dim]
            }
            Op::Conv { window, .. } if operand == 0 => {
                let spatial = *window.get(dim.checked_sub(1)?)?;
                if spatial.size <= count {
                    spatial
                } else {
                    // The kernel is shared out, so it and the result trade roles.
                    let size = std::mem::replace(&mut count, spatial.size);
                    let WindowDim { stride, dilation, padding, .. } = spatial;
                    WindowDim { size, stride: dilation, dilation: stride, padding }
                }
            }
            _ => return None,
        };
        Some(Self { window, count, reversed: matches!(op, Op::Reverse(_)) })
    }

    /// Where part `index` of `parts` begins to read, counted with the holes of base dilation.
    pub(crate) fn start(&self, index: usize, parts: usize) -> i64 {
        let block = self.count.div_ceil(parts) as i64;
        match self.reversed {
            true => self.count as i64 - (index as i64 + 1) * block,
            false => index as i64 * block * self.window.stride as i64 - self.window.padding.low,
        }
    }

    /// How far `positions` windows reach, counted likewise.
    pub(crate) fn reach(&self, positions: usize) -> i64 {
        positions.checked_sub(1).map_or(0, |gaps| gaps * self.window.stride + self.window.span())
            as i64
    }

    /// The first element at or after a place that is counted with holes.
    pub(crate) fn element_from(&self, place: i64) -> i64 {
        -(-place).div_euclid(self.window.padding.interior as i64 + 1)
    }

    /// The elements that part `index` of `parts` reads. They may lie beyond the operand's ends.
    pub(crate) fn needed(&self, index: usize, parts: usize) -> Range<i64> {
        let block = self.count.div_ceil(parts);
        let real =
            if self.reversed { block } else { self.count.saturating_sub(index * block).min(block) };
        let start = self.start(index, parts);
        self.element_from(start)..self.element_from(start + self.reach(real))
    }
}

/// The indices that both ranges hold.
pub(crate) fn overlap(a: &Range<i64>, b: &Range<i64>) -> Range<i64> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// About the most elements that any of `parts` devices lacks of those that it needs, when each
/// holds a `block` of `size`. The ends and the middle stand for all.
pub(crate) fn foreign(
    size: usize,
    block: usize,
    parts: usize,
    needed: impl Fn(usize) -> Range<i64>,
) -> usize {
    let lacking = |index: usize| {
        let needed = overlap(&needed(index), &(0..size as i64));
        let held = overlap(&needed, &((index * block) as i64..((index + 1) * block) as i64));
        needed.count() - held.count()
    };
    [0, 1, parts / 2, parts.saturating_sub(2), parts - 1]
        .map(lacking)
        .into_iter()
        .max()
        .unwrap_or(0)
}
