//! Halo exchange, for ops that slide a window along a split dimension: convolutions and pooling,
//! and slices, pads and reversals, whose windows have one element.
//!
//! The result is split evenly, and each device fetches the elements that its windows cover. The op
//! then runs with no padding at the ends, since what lies beyond them has been filled in.
//!
//! ```text
//! a window of 3, padding (1, 1)      device 0: a b c      device 1: d e f
//! after the exchange                         _ a b c d            c d e f _
//! ```

use meshloom_ir::FactorKind::{Exchange, Sum};
use meshloom_ir::{Builder, Op, Padding, Reducer, Value, Values, WindowDim};

use super::device::{dynamic_narrow, lookup};
use super::fetch::{Run, fetch};
use super::local::{ShardedOp, Split};
use crate::access::Access;

impl ShardedOp<'_> {
    pub(super) fn sliding(self, b: &mut Builder, mut shards: Values) -> Values {
        let mut op = self.node.op.resized(&self.local_shape());
        // The op slides over one operand for each result. Any others are fills or weights.
        let sliding_operands = self.node.results.len();
        for operand in 0..sliding_operands {
            let dtype = self.operand(operand).dtype;
            let fill = match self.node.op {
                Op::Pad(_) | Op::ReduceWindow { reducer: Reducer::Region, .. } => {
                    shards[sliding_operands + operand]
                }
                Op::ReduceWindow { reducer, .. } => b.scalar(dtype, reducer.identity(dtype)),
                _ => b.scalar(dtype, 0),
            };
            // A convolution whose kernel is split sums over that factor, and slides along it too.
            for split in self.splits(operand, Exchange).chain(self.splits(operand, Sum)) {
                let Some(access) = self.access(operand, split.dim) else { continue };
                let Halo { elements, padding } =
                    Halo::fetch(b, shards[operand], &split, &access, fill);
                shards[operand] = elements;
                match &mut op {
                    Op::Slice { start, .. } => start[split.dim] = 0,
                    Op::Pad(paddings) => paddings[split.dim] = padding,
                    Op::ReduceWindow { window, .. } => window[split.dim].padding = padding,
                    Op::Conv { window, .. } => {
                        // The window and the kernel have no batch dimension.
                        let spatial = split.dim - 1;
                        let size = b.shape(shards[1])[spatial];
                        window[spatial] = WindowDim { size, padding, ..window[spatial] };
                    }
                    // A reversal reads just what was fetched.
                    _ => {}
                }
            }
        }
        b.node(op, &shards, self.node.regions.clone())
    }

    fn access(self, operand: usize, dim: usize) -> Option<Access> {
        let operands: Vec<_> = (0..self.node.operands.len()).map(|i| self.operand(i)).collect();
        Access::of(&self.node.op, &operands, self.result(), operand, dim)
    }
}

/// What one device's windows cover.
struct Halo {
    elements: Value,
    /// Lines the elements up with the first window.
    padding: Padding,
}

impl Halo {
    /// Places are counted as the windows see them, with the holes of base dilation.
    fn fetch(
        b: &mut Builder,
        shard: Value,
        split: &Split<'_>,
        access: &Access,
        fill: Value,
    ) -> Self {
        let devices = split.axes.size();
        let interior = access.window.padding.interior;
        let step = interior as i64 + 1;
        let places = access.reach(access.count.div_ceil(devices));
        let first_element = |device| access.element_from(access.start(device, devices));
        // For each device, the holes before the first element that it covers.
        let leading_holes: Vec<_> = (0..devices)
            .map(|device| first_element(device) * step - access.start(device, devices))
            .collect();
        // All devices run one program, so each makes room for the most elements that any covers.
        let most_elements =
            leading_holes.iter().map(|holes| access.element_from(places - holes)).fold(1, i64::max);

        let mut shape = b.shape(shard).to_vec();
        shape[split.dim] = most_elements as usize;
        let buffer = b.broadcast(fill, &shape, &[]);
        let elements = fetch(b, shard, split, buffer, |device| {
            [Run { origin: first_element(device), elements: access.needed(device, devices) }]
        });
        let dilated = (most_elements - 1) * step + 1;
        let low = leading_holes[0];
        if leading_holes.iter().all(|&holes| holes == low) {
            return Self {
                elements,
                padding: Padding { low, high: places - low - dilated, interior },
            };
        }

        // An op's padding is the same on every device. So the holes are made here, with the most
        // leading ones that there can be, and each device cuts off those that it should not have.
        let mut paddings = vec![Padding::default(); shape.len()];
        paddings[split.dim] = Padding { low: step - 1, high: (places - dilated).max(0), interior };
        let with_holes = b.op(Op::Pad(paddings), &[elements, fill]);
        let surplus: Vec<_> = leading_holes.iter().map(|holes| step - 1 - holes).collect();
        let start = lookup(b, split.axes, &surplus);
        let elements = dynamic_narrow(b, with_holes, split.dim, start, places as usize);
        Self { elements, padding: Padding::default() }
    }
}
