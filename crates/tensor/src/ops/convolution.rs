//! Convolutions over any number of spatial dimensions. Sums are kept in at least `f32`.

use meshloom_ir::{Op, Padding, WindowDim};

use crate::Tensor;

/// How a convolution's window moves; the same in every spatial dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Convolution {
    /// The distance between windows.
    pub stride: usize,
    /// The zeros at each end.
    pub padding: u32,
    /// The distance between a window's elements.
    pub dilation: usize,
    /// The number of groups of channels that do not mix.
    pub groups: usize,
}

impl Convolution {
    /// One group, without dilation.
    pub fn new(stride: usize, padding: u32) -> Self {
        Self { stride, padding, dilation: 1, groups: 1 }
    }
}

/// Convolutions.
impl Tensor {
    /// Convolves `[batch, spatial.., channels]` with a kernel as PyTorch stores it,
    /// `[outputs, channels / groups, window..]`, and gives `[batch, spatial.., outputs]`.
    #[must_use]
    #[track_caller]
    pub fn conv(&self, kernel: &Self, settings: Convolution) -> Self {
        let Convolution { stride, padding, dilation, groups } = settings;
        Self::apply("conv", &[self, kernel], |b, x| {
            let misfit = "it takes [batch, spatial.., channels] and [outputs, channels, window..], of one rank";
            let &[outputs, group_channels, ref window @ ..] = kernel.shape() else {
                return Err(misfit.into());
            };
            if self.rank() != kernel.rank() {
                return Err(misfit.into());
            }
            let (&channels, outer) = self.shape().split_last().ok_or(misfit)?;
            let fits = groups > 0
                && groups.checked_mul(group_channels) == Some(channels)
                && outputs.is_multiple_of(groups);
            if !fits {
                return Err(format!("the channels do not make {groups} groups for this kernel"));
            }

            // The IR takes `[batch, spatial.., groups, channels]` and
            // `[window.., groups, channels, outputs]`, with the channels and outputs of one group.
            let input = b.reshape(x[0], &[outer, &[groups, group_channels]].concat());
            let grouped_shape = [&[groups, outputs / groups, group_channels], window].concat();
            let weights = b.reshape(x[1], &grouped_shape);
            let order = Vec::from_iter((3..grouped_shape.len()).chain([0, 2, 1]));
            let weights = b.transpose(weights, &order);

            let padding = Padding::edges(padding.into(), padding.into());
            let window =
                window.iter().map(|&size| WindowDim { size, stride, dilation, padding }).collect();
            let grouped = b.op(Op::Conv { window, dtype: self.dtype() }, &[input, weights]);
            let mut shape: Vec<_> = b.shape(grouped).iter().copied().take(outer.len()).collect();
            shape.push(outputs);
            Ok(b.reshape(grouped, &shape))
        })
    }
}
