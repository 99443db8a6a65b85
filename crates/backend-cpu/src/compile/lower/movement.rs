//! Ops that only move elements: views where possible, and copies elsewhere.

use meshloom_ir::{DType, Op, Padding, Scalar, Type, WindowDim};

use super::Lowering;
use crate::compile::int64::{Join, Word};
use crate::plan::Place;
use crate::view::View;

impl Lowering<'_> {
    pub(super) fn movement(&mut self, op: &Op, x: &[View], ty: &Type) -> Option<View> {
        Some(match op {
            Op::Constant(data) => self.placed(ty, Some(Place::Constant(data.clone()))),
            Op::Iota { dim, .. } => {
                let counter =
                    self.placed(&Type::new(DType::I32, [ty.shape[*dim]]), Some(Place::Counter));
                let indices = match ty.dtype {
                    DType::I32 | DType::U32 => View { dtype: ty.dtype, ..counter },
                    dtype => self.converted(&counter, dtype)?,
                };
                indices.broadcast(&ty.shape, &[*dim])
            }
            Op::Bitcast(dtype) => View { dtype: *dtype, ..x[0].clone() },
            Op::Broadcast { shape, dims } => x[0].broadcast(shape, dims),
            Op::Transpose(order) => x[0].permuted(order),
            Op::Reshape(shape) => self.reshaped(&x[0], shape),
            Op::Slice { start, shape, strides } => (0..shape.len())
                .fold(x[0].clone(), |view, dim| {
                    view.sliced(dim, start[dim], shape[dim], strides[dim] as isize)
                }),
            Op::Reverse(dims) => dims.iter().fold(x[0].clone(), |view, &dim| {
                view.sliced(dim, ty.shape[dim] - 1, ty.shape[dim], -1)
            }),
            Op::Pad(padding) => self.pad(&x[0], &x[1], padding),
            Op::Concat(dim) => {
                let whole = self.fresh(ty);
                let mut start = 0;
                for part in x {
                    self.copy(part, &whole.sliced(*dim, start, part.shape[*dim], 1));
                    start += part.shape[*dim];
                }
                whole
            }
            op if let Some(word) = Word::of(op) => word_of(&x[0], word),
            op if Join::is(op) => {
                let whole = self.fresh(ty);
                self.copy(&x[0], &word_of(&whole, Word::Low));
                self.copy(&x[1], &word_of(&whole, Word::High));
                whole
            }
            _ => return None,
        })
    }

    pub(super) fn reshaped(&mut self, view: &View, shape: &[usize]) -> View {
        view.reshaped(shape)
            .unwrap_or_else(|| View::dense(self.copied(view).slot, view.dtype, shape))
    }

    /// `x` with a window along the dimensions from `first` on: those count the windows, and one
    /// more dimension for each, at the end, goes over a window's elements. None if that is too large.
    pub(super) fn windows(
        &mut self,
        x: &View,
        first: usize,
        window: &[WindowDim],
        fill: Scalar,
    ) -> Option<View> {
        let mut padding = vec![Padding::default(); x.rank()];
        let mut padded_shape = x.shape.to_vec();
        let mut shape = x.shape.to_vec();
        for (dim, window) in (first..).zip(window) {
            padding[dim] = window.padding;
            padded_shape[dim] = window.padding.padded(x.shape[dim]).max(0) as usize;
            shape[dim] = window.count(x.shape[dim]);
            shape.push(window.size);
        }
        if !self.fits(&Type::new(x.dtype, padded_shape)) || !self.fits(&Type::new(x.dtype, &*shape))
        {
            return None;
        }
        let fill = self.scalar(x.dtype, fill);
        let padded = self.pad(x, &fill, &padding);
        let mut strides = padded.strides.clone();
        for (dim, window) in (first..).zip(window) {
            // A step that is never taken may be any length. Its dimension has size 1, and stride 0.
            strides[dim] = padded.strides[dim].saturating_mul(window.stride as isize);
            strides.push(padded.strides[dim].saturating_mul(window.dilation as isize));
        }
        Some(padded.with_dims(shape.into_iter().zip(strides)))
    }

    pub(super) fn pad(&mut self, x: &View, fill: &View, padding: &[Padding]) -> View {
        let size = |(pad, &size): (&Padding, _)| pad.padded(size).max(0) as usize;
        let shape: Vec<_> = padding.iter().zip(&x.shape).map(size).collect();
        let only_cuts = |pad: &Padding| pad.low <= 0 && pad.high <= 0 && pad.interior == 0;
        if padding.iter().all(only_cuts) && !shape.contains(&0) {
            let mut rest = x.clone();
            for (dim, pad) in padding.iter().enumerate() {
                rest = rest.sliced(dim, pad.low.unsigned_abs() as usize, shape[dim], 1);
            }
            return rest;
        }
        let whole = self.fresh_for(&Type::new(x.dtype, shape), Some(&x.memory_order()));
        let mut from = x.clone();
        let mut to = whole.clone();
        for (dim, pad) in padding.iter().enumerate() {
            // Element `i` lands on `low + i * step`, if that is inside.
            let step = pad.interior + 1;
            let size = whole.shape[dim];
            let landing_from =
                |at: i64| ((at - pad.low).max(0) as usize).div_ceil(step).min(x.shape[dim]);
            let first = landing_from(0);
            let end = landing_from(size as i64);
            let start = (pad.low + (first * step) as i64).clamp(0, size as i64) as usize;
            let kept = end - first;
            let gaps = if step == 1 { [0..start, start + kept..size] } else { [0..size, 0..0] };
            for gap in gaps {
                let gap = to.sliced(dim, gap.start, gap.len(), 1);
                self.copy(&fill.broadcast(&gap.shape, &[]), &gap);
            }
            from = from.sliced(dim, first, kept, 1);
            to = to.sliced(dim, start, kept, step as isize);
        }
        self.copy(&from, &to);
        whole
    }
}

/// One word of each element of an `i64` tensor, in a little-endian memory.
fn word_of(wide: &View, word: Word) -> View {
    let strides = wide.strides.iter().map(|stride| 2 * stride).collect();
    View { dtype: DType::U32, offset: 2 * wide.offset + word as isize, strides, ..wide.clone() }
}
