use meshloom_ir::{Builder, DType, DotDims, Op, Padding, Value, WindowDim};

use super::Visit;
use super::movement::untranspose;
use crate::tape::Cotangents;

pub(super) fn dot(b: &mut Builder, dims: &DotDims, visit: &Visit) -> Cotangents {
    let dy = visit.dy(b);
    let dy = b.convert(dy, b.ty(visit.x[0]).dtype);
    // The result has the batch dimensions, then the free ones of each operand in turn.
    let lhs_free = dims.free_lhs(b.ty(visit.x[0]).rank());
    let rhs_free = dims.free_rhs(b.ty(visit.x[1]).rank());
    let lhs = Side {
        value: visit.x[0],
        batch: dims.batch.iter().map(|&(lhs, _)| lhs).collect(),
        contracted: dims.contract.iter().map(|&(lhs, _)| lhs).collect(),
        free_in_result: dims.batch.len(),
        free: lhs_free,
    };
    let rhs = Side {
        value: visit.x[1],
        batch: dims.batch.iter().map(|&(_, rhs)| rhs).collect(),
        contracted: dims.contract.iter().map(|&(_, rhs)| rhs).collect(),
        free_in_result: dims.batch.len() + lhs.free.len(),
        free: rhs_free,
    };
    visit.each(|i| if i == 0 { dot_by(b, dy, &lhs, &rhs) } else { dot_by(b, dy, &rhs, &lhs) })
}

/// One operand of a product, with its dimensions by their part in it.
struct Side {
    value: Value,
    batch: Vec<usize>,
    contracted: Vec<usize>,
    free: Vec<usize>,
    /// Where the free dimensions start in the result.
    free_in_result: usize,
}

/// The gradient of `this`: `dy` contracted with `other`, over the latter's free dimensions.
fn dot_by(b: &mut Builder, dy: Value, this: &Side, other: &Side) -> Value {
    let mut dims = DotDims {
        batch: (0..).zip(other.batch.iter().copied()).collect(),
        contract: (other.free_in_result..).zip(other.free.iter().copied()).collect(),
    };
    // What is left of `other` are its contracted dimensions, in its order. Each stands for its
    // partner in `this`.
    let mut partners: Vec<_> = other.contracted.iter().zip(&this.contracted).collect();
    partners.sort_unstable();
    let contracted: Vec<_> = partners.into_iter().map(|(_, &dim)| dim).collect();

    // The order of the factors decides that of the result's dimensions, which can spare a transpose.
    let mut factors = [dy, other.value];
    let mut unbatched = [&this.free[..], &contracted];
    if contracted.first() < this.free.first() {
        for (of_dy, of_other) in dims.batch.iter_mut().chain(&mut dims.contract) {
            std::mem::swap(of_dy, of_other);
        }
        factors.reverse();
        unbatched.reverse();
    }
    let dtype = gradient_type(b, this.value);
    let product = b.op(Op::Dot { dims, dtype }, &factors);
    untranspose(b, product, &[&this.batch[..], unbatched[0], unbatched[1]].concat())
}

pub(super) fn conv(b: &mut Builder, window: &[WindowDim], visit: &Visit) -> Cotangents {
    let x = visit.x[0];
    let kernel = visit.x[1];
    let n = window.len();
    let dy = visit.dy(b);
    let dy = b.convert(dy, b.ty(x).dtype);
    let sizes = b.shape(x)[1..=n].to_vec();
    let counts = b.shape(dy)[1..=n].to_vec();
    let each = |rule: fn(&WindowDim, usize, usize) -> WindowDim| {
        (0..n).map(|d| rule(&window[d], sizes[d], counts[d])).collect()
    };
    visit.each(|i| {
        let dtype = gradient_type(b, visit.x[i]);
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
