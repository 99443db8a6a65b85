//! Ops that slide a window over each channel by itself: pooling, its gradient, and depthwise
//! convolutions. Their kernel skips the padding, so nothing is padded.

use meshloom_ir::{DType, Direction, Reducer, Type, WindowDim};

use super::Lowering;
use crate::plan::{Kernel, WindowWork};
use crate::view::{Dims, View};

/// With fewer channels, vectors would be mostly empty.
const FEWEST_CHANNELS: usize = 8;

impl Lowering<'_> {
    /// None unless `x` has its channels last in memory. Otherwise a loop along its rows is faster.
    pub(super) fn pool(
        &mut self,
        x: &View,
        window: &[WindowDim],
        reducer: Reducer,
        ty: &Type,
    ) -> Option<View> {
        let work = match reducer {
            Reducer::Sum => WindowWork::Sum,
            Reducer::Max => WindowWork::Max,
            Reducer::Min => WindowWork::Min,
            Reducer::Product | Reducer::Region => return None,
        };
        let mut order = x.memory_order();
        let channels = order.remove(order.iter().rposition(|&dim| x.shape[dim] > 1)?);
        order.push(channels);
        let has_channels = window[channels].is_trivial()
            && x.strides[channels] == 1
            && x.shape[channels] >= FEWEST_CHANNELS;
        if !has_channels || x.dtype.accumulator() != DType::F32 {
            return None;
        }
        let x = self.dense_f32(&x.permuted(&order));
        let out = self.fresh_for(&ty.with_dtype(DType::F32), Some(&order));
        let window = order[..order.len() - 1].iter().map(|&dim| window[dim]).collect();
        self.push(Kernel::Window { window, work }, vec![x], vec![out.permuted(&order)]);
        Some(self.as_float(&out, ty.dtype))
    }

    pub(super) fn select_and_scatter(
        &mut self,
        x: &View,
        source: &View,
        window: &[WindowDim],
        select: Direction,
    ) -> Option<View> {
        if [x, source].iter().any(|view| view.dtype.accumulator() != DType::F32) {
            return None;
        }
        // The dimensions that slide keep their order, since it breaks ties. The finest of the others
        // serves as the channels, and the rest as a batch.
        let mut order: Dims = x.memory_order();
        order.retain(|dim| window[*dim].is_trivial());
        let channels = order.iter().rposition(|&dim| x.shape[dim] > 1).map(|at| order.remove(at));
        order.extend((0..x.rank()).filter(|&dim| !window[dim].is_trivial()));
        let window = order.iter().map(|&dim| window[dim]).collect();
        order.extend(channels);
        let arranged = |view: &View| {
            let dims = order.iter().map(|&dim| view.dim(dim));
            view.with_dims(dims.chain(channels.is_none().then_some((1, 0))))
        };

        let reads = vec![self.dense_f32(&arranged(x)), self.dense_f32(&arranged(source))];
        let out = self.fresh_for(&x.ty().with_dtype(DType::F32), Some(&order));
        let kernel = Kernel::Window { window, work: WindowWork::SelectAndScatter(select) };
        self.push(kernel, reads, vec![arranged(&out)]);
        Some(self.as_float(&out, source.dtype))
    }

    /// A convolution of many groups with one result each. As products, those would have one column.
    ///
    /// Here the groups are the channels. A group's own channels, which are the batch in the gradient
    /// of the kernel, become one more dimension of the window.
    pub(super) fn depthwise_conv(
        &mut self,
        x: &View,
        kernel: &View,
        window: &[WindowDim],
        ty: &Type,
    ) -> Option<View> {
        let group = window.len() + 1;
        let channel = group + 1;
        if ty.shape[channel] != 1 || ty.shape[group] < FEWEST_CHANNELS {
            return None;
        }
        // `[C, N, S.., G]`, and the kernel as `[C, 1, K.., G]`.
        let x = x.permuted(&Vec::from_iter([channel].into_iter().chain(0..channel)));
        let kernel = kernel.permuted(&Vec::from_iter([group, channel].into_iter().chain(0..group)));
        let window = [&[WindowDim::new(x.shape[0]), WindowDim::new(1)], window].concat();

        let reads = vec![self.dense_f32(&x), self.dense_f32(&kernel)];
        let out = self.fresh(ty);
        let arranged = out.permuted(&Vec::from_iter([channel].into_iter().chain(0..channel)));
        self.push(Kernel::Window { window, work: WindowWork::Dot }, reads, vec![arranged]);
        Some(out)
    }

    fn dense_f32(&mut self, view: &View) -> View {
        let wide = self.as_float(view, DType::F32);
        self.dense(&wide)
    }

    /// A tensor of floats in another type that loops can hold.
    pub(super) fn as_float(&mut self, view: &View, dtype: DType) -> View {
        self.converted(view, dtype).expect("loops convert between their floats")
    }
}
