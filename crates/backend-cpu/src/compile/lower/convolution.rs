//! Convolutions, as products that read their windows where they lie.
//!
//! Both gradients of a convolution are convolutions too. That of a strided one's input slides over
//! an operand with holes, where most taps would meet a zero. It is split into phases: the results
//! that are a period apart use the same few taps, and make a plain convolution of their own.
//!
//! ```text
//! operand  a _ b _ c      results 0 and 2:  k0 a + k2 b,  k0 b + k2 c
//! kernel   k0 k1 k2       result 1:         k1 b
//! ```

use meshloom_ir::{DotDims, Padding, Scalar, Type, WindowDim};

use super::Lowering;
use crate::view::View;

/// Each phase is a task, so there must not be one for each result.
const MOST_PHASES: usize = 256;

impl Lowering<'_> {
    /// `x` is `[N, S.., G, C]`, the kernel `[K.., G, C, O]`, and the result `[N, S'.., G, O]`.
    pub(super) fn conv(
        &mut self,
        x: &View,
        kernel: &View,
        window: &[WindowDim],
        ty: &Type,
    ) -> Option<View> {
        if let Some(result) = self.depthwise_conv(x, kernel, window, ty) {
            return Some(result);
        }
        // The result's places are in the order of the operand's, so that the rows of the product
        // are read in runs.
        let places = window.len() + 1;
        let mut order = x.permuted(&Vec::from_iter(0..places)).memory_order();
        order.extend([places, places + 1]);
        let out = self.fresh_for(ty, Some(&order));

        let periods: Vec<_> = window.iter().map(period).collect();
        let phases = periods.iter().fold(1, |count: usize, &period| count.saturating_mul(period));
        if phases > MOST_PHASES {
            self.conv_into(x, kernel, window, &out)?;
            return Some(out);
        }
        for phase in 0..phases {
            self.conv_phase(x, kernel, window, &out, phase)?;
        }
        Some(out)
    }

    /// Computes one phase, by its index among those of all dimensions.
    fn conv_phase(
        &mut self,
        x: &View,
        kernel: &View,
        window: &[WindowDim],
        out: &View,
        mut index: usize,
    ) -> Option<()> {
        let mut out = out.clone();
        let mut kernel = kernel.clone();
        let mut plain = Vec::new();
        for (dim, window) in window.iter().enumerate() {
            let period = period(window);
            let first = index % period;
            index /= period;
            let count = out.shape[dim + 1].saturating_sub(first).div_ceil(period);
            if count == 0 {
                return Some(());
            }
            out = out.sliced(dim + 1, first, count, period as isize);
            if let Some(phase) = Phase::new(window, x.shape[dim + 1], first, count) {
                let Phase { first_tap, tap_step, window } = phase;
                kernel = kernel.sliced(dim, first_tap, window.size, tap_step as isize);
                plain.push(window);
            }
        }
        if plain.len() == window.len() {
            return self.conv_into(x, &kernel, &plain, &out);
        }
        let zero = self.scalar(out.dtype, Scalar::Int(0));
        self.copy(&zero.broadcast(&out.shape, &[]), &out);
        Some(())
    }

    fn conv_into(
        &mut self,
        x: &View,
        kernel: &View,
        window: &[WindowDim],
        out: &View,
    ) -> Option<()> {
        let spatial = window.len();
        let group = spatial + 1;
        let channel = spatial + 2;
        // `[N, S'.., G, C, K..]`
        let patches = self.windows(x, 1, window, Scalar::Int(0))?;
        let places = out.permuted(&Vec::from_iter(0..group)).memory_order();
        let patches =
            patches.permuted(&Vec::from_iter(places.iter().copied().chain(group..patches.rank())));
        let taps = (0..spatial).map(|tap| (channel + 1 + tap, tap));
        let dims = DotDims {
            batch: vec![(group, spatial)],
            contract: taps.chain([(channel, spatial + 1)]).collect(),
        };
        let groups_first = [&[group], &places[..], &[channel]].concat();
        self.dot(&patches, kernel, &dims, None, &out.permuted(&groups_first));
        Some(())
    }
}

/// How far apart the results are that use the same taps.
fn period(window: &WindowDim) -> usize {
    let step = window.padding.interior + 1;
    step / gcd(step, window.stride)
}

/// Along one dimension, the results of a phase as a convolution without holes.
struct Phase {
    first_tap: usize,
    tap_step: usize,
    window: WindowDim,
}

impl Phase {
    /// For `count` results from `first` on, over an operand of `size`. None if they meet only holes.
    fn new(window: &WindowDim, size: usize, first: usize, count: usize) -> Option<Self> {
        let step = window.padding.interior + 1;
        let tap_step = step / gcd(step, window.dilation);
        let place = |tap: usize| {
            (first * window.stride + tap * window.dilation) as i64 - window.padding.low
        };
        let first_tap =
            (0..window.size.min(tap_step)).find(|&tap| place(tap) % step as i64 == 0)?;
        let mut plain = WindowDim {
            size: (window.size - first_tap).div_ceil(tap_step),
            stride: window.stride / gcd(step, window.stride),
            dilation: window.dilation / gcd(step, window.dilation),
            padding: Padding::default(),
        };
        let low = -place(first_tap) / step as i64;
        let reach = ((count - 1) * plain.stride + plain.span()) as i64;
        plain.padding = Padding::edges(low, reach - low - size as i64);
        Some(Self { first_tap, tap_step, window: plain })
    }
}

pub(crate) fn gcd(mut a: usize, mut b: usize) -> usize {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}
