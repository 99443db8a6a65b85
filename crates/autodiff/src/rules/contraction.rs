use meshloom_ir::{Builder, DType, DotDims, Op, Padding, Value, WindowDim};

use super::Step;
use super::movement::untranspose;
use crate::tape::Cotangents;

pub(super) fn dot(b: &mut Builder, dims: &DotDims, step: &Step) -> Cotangents {
    let dy = step.dy(b);
    let dy = b.convert(dy, b.ty(step.x[0]).dtype);
    let free = [dims.free_lhs(b.ty(step.x[0]).rank()), dims.free_rhs(b.ty(step.x[1]).rank())];
    step.each(|i| {
        let own_first = |&(lhs, rhs): &(usize, usize)| if i == 0 { (lhs, rhs) } else { (rhs, lhs) };
        // Pairs of a dimension of `dy` and one of the other operand.
        let batch = (0..).zip(dims.batch.iter().map(|pair| own_first(pair).1));
        let others_start = dims.batch.len() + if i == 0 { free[0].len() } else { 0 };
        let contract = (others_start..).zip(free[1 - i].iter().copied());
        let mut summed: Vec<_> = dims.contract.iter().map(own_first).collect();
        summed.sort_by_key(|pair| pair.1);
        let summed: Vec<_> = summed.into_iter().map(|pair| pair.0).collect();

        // The order of the factors decides that of the result's dimensions: spare the transpose.
        let mut back = DotDims { batch: batch.collect(), contract: contract.collect() };
        let (mut factors, mut rest) = ([dy, step.x[1 - i]], [&free[i][..], &summed]);
        if summed.first() < free[i].first() {
            back.batch.iter_mut().chain(&mut back.contract).for_each(|p| *p = (p.1, p.0));
            factors.reverse();
            rest.reverse();
        }
        let dtype = gradient_type(b, step.x[i]);
        let product = b.op(Op::Dot { dims: back, dtype }, &factors);
        let labels: Vec<_> =
            dims.batch.iter().map(|pair| own_first(pair).0).chain(rest.concat()).collect();
        untranspose(b, product, &labels)
    })
}

pub(super) fn conv(b: &mut Builder, window: &[WindowDim], step: &Step) -> Cotangents {
    let (x, kernel, n, dy) = (step.x[0], step.x[1], window.len(), step.dy(b));
    let dy = b.convert(dy, b.ty(x).dtype);
    let (sizes, counts) = (b.shape(x)[1..=n].to_vec(), b.shape(dy)[1..=n].to_vec());
    let each = |rule: fn(&WindowDim, usize, usize) -> WindowDim| {
        (0..n).map(|d| rule(&window[d], sizes[d], counts[d])).collect()
    };
    step.each(|i| {
        let dtype = gradient_type(b, step.x[i]);
        if i == 0 {
            let flipped = b.op(Op::Reverse((0..n).collect()), &[kernel]);
            let flipped = b.move_dim(flipped, n + 2, n + 1);
            return b.op(Op::Conv { window: each(transposed), dtype }, &[dy, flipped]);
        }
        // The batch takes the part of the channels, and `dy` that of the kernel.
        let mut swapped = Vec::from_iter(0..n + 3);
        swapped.swap(0, n + 2);
        let operands = [b.transpose(x, &swapped), b.move_dim(dy, 0, n + 1)];
        let by_channel = b.op(Op::Conv { window: each(over_taps), dtype }, &operands);
        b.move_dim(by_channel, 0, n + 1)
    })
}

/// The window over `count` results that reaches, for each of `size` inputs, those that read it.
pub(super) fn transposed(window: &WindowDim, size: usize, count: usize) -> WindowDim {
    let low = window.span() as i64 - 1 - window.padding.low;
    let high = slack(window, size, count) + window.span() as i64 - 1 - low;
    let padding = Padding { low, high, interior: window.stride - 1 };
    WindowDim { stride: window.padding.interior + 1, padding, ..*window }
}

/// The window over `size` inputs that reaches, for each tap, the `count` inputs that it meets.
fn over_taps(window: &WindowDim, size: usize, count: usize) -> WindowDim {
    let high = window.span() as i64 - 1 - window.padding.low - slack(window, size, count);
    let padding = Padding { high, ..window.padding };
    WindowDim { size: count, stride: window.dilation, dilation: window.stride, padding }
}

/// How much further the dilated inputs reach than the windows' starts.
fn slack(window: &WindowDim, size: usize, count: usize) -> i64 {
    let reach = |n: usize, step: usize| if n == 0 { 0 } else { ((n - 1) * step + 1) as i64 };
    reach(size, window.padding.interior + 1) - reach(count, window.stride)
}

/// An operand that was cast down from its accumulator type gets its gradient unrounded.
fn gradient_type(b: &Builder, x: Value) -> DType {
    let dtype = b.ty(x).dtype;
    let cast = b.producer(x).filter(|node| matches!(node.op, Op::Convert(_)));
    let source = cast.map(|cast| b.ty(cast.operands[0]).dtype);
    source.filter(|&source| source == dtype.accumulator()).unwrap_or(dtype)
}
