//! `select_and_scatter`, the gradient of max-pooling, along split dimensions.
//!
//! A window on a border may select an element of either neighbour. Rather than send those updates
//! back, each device computes every window that touches its shard, and keeps what lands there.

use std::ops::Range;

use meshloom_ir::FactorKind::Exchange;
use meshloom_ir::{BinaryOp, Builder, DType, Direction, Op, Padding, Value, WindowDim};

use super::device::{dynamic_narrow, lookup};
use super::fetch::{Run, buffer_like, fetch};
use super::local::ShardedOp;

impl ShardedOp<'_> {
    pub(super) fn select_and_scatter(
        self,
        b: &mut Builder,
        windows: &[WindowDim],
        select: Direction,
        shards: &[Value],
    ) -> Value {
        let &[mut pooled, mut source] = shards else { unreachable!("it has two operands") };
        let mut windows = windows.to_vec();
        let selects_greatest = matches!(select, Direction::Ge | Direction::Gt);
        let never_selected = if selects_greatest { f64::NEG_INFINITY } else { f64::INFINITY };
        if self.splits(0, Exchange).any(|split| windows[split.dim].padding != Padding::default()) {
            // Padding becomes that infinity, so no real element may be it.
            let finite = largest(self.operand(0).dtype).copysign(never_selected);
            let clamp = if selects_greatest { BinaryOp::Max } else { BinaryOp::Min };
            pooled = b.with_scalar(clamp, pooled, finite);
        }

        let mut crops = Vec::new();
        for (split, source_split) in self.splits(0, Exchange).zip(self.splits(1, Exchange)) {
            let window = &mut windows[split.dim];
            let grid = Grid::new(window, split.block());
            window.padding = Padding::default();
            let devices = 0..split.axes.size();
            let len = devices.clone().map(|device| grid.places(device)).fold(grid.span, i64::max)
                as usize;

            let buffer = buffer_like(b, source, split.dim, window.count(len), 0.into());
            source = fetch(b, source, &source_split, buffer, |device| {
                [Run { origin: grid.first_window(device), elements: grid.touching(device) }]
            });
            let buffer = buffer_like(b, pooled, split.dim, len, never_selected.into());
            pooled = fetch(b, pooled, &split, buffer, |device| [grid.elements(device)]);
            let insets: Vec<_> = devices.map(|device| grid.inset(device)).collect();
            crops.push(Crop {
                dim: split.dim,
                start: lookup(b, split.axes, &insets),
                len: split.block(),
            });
        }
        let mut result = b.op(Op::SelectAndScatter { window: windows, select }, &[pooled, source]);
        for Crop { dim, start, len } in crops {
            result = dynamic_narrow(b, result, dim, start, len);
        }
        result
    }
}

/// Where a device's own shard is in what it has computed.
struct Crop {
    dim: usize,
    start: Value,
    len: usize,
}

/// The windows and the shards along one dimension. Places count from the start of the padding, so
/// window `w` starts at `w * stride`.
struct Grid {
    block: i64,
    stride: i64,
    span: i64,
    low: i64,
}

impl Grid {
    fn new(window: &WindowDim, block: usize) -> Self {
        Self {
            block: block as i64,
            stride: window.stride as i64,
            span: window.span() as i64,
            low: window.padding.low,
        }
    }

    /// The place at which a device's shard starts.
    fn shard_start(&self, device: usize) -> i64 {
        device as i64 * self.block + self.low
    }

    /// The windows that overlap a device's shard, whether or not they exist.
    fn touching(&self, device: usize) -> Range<i64> {
        let start = self.shard_start(device);
        let first = (start - self.span).div_euclid(self.stride) + 1;
        let last = (start + self.block - 1).div_euclid(self.stride);
        first..last + 1
    }

    /// The window at which a device's buffer starts. Windows that lie apart may leave the start of
    /// the shard uncovered, and then it is the one before.
    fn first_window(&self, device: usize) -> i64 {
        self.touching(device).start.min(self.shard_start(device).div_euclid(self.stride))
    }

    /// Where a device's shard starts in its buffer.
    fn inset(&self, device: usize) -> i64 {
        self.shard_start(device) - self.first_window(device) * self.stride
    }

    /// The length of a buffer that holds a device's windows and its shard.
    fn places(&self, device: usize) -> i64 {
        let last_window = self.touching(device).end - 1 - self.first_window(device);
        (last_window * self.stride + self.span).max(self.inset(device) + self.block)
    }

    /// The elements that a device's windows read.
    fn elements(&self, device: usize) -> Run {
        let windows = self.touching(device);
        let element_at = |window: i64| window * self.stride - self.low;
        Run {
            origin: element_at(self.first_window(device)),
            elements: element_at(windows.start)..element_at(windows.end - 1) + self.span,
        }
    }
}

/// The greatest finite number of a float type.
fn largest(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 65504.0,
        DType::BF16 => f32::from_bits(0x7F7F_0000).into(),
        DType::F32 => f32::MAX.into(),
        _ => f64::MAX,
    }
}
