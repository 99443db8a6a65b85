//! Keeps a window op from building a padded operand that is far larger than its work.
//!
//! Lowering pads the operand of a convolution or a pooling, and views the windows in that copy.
//! With a stride and a padding of a billion, two windows of one element would need a billion
//! places. Such a dimension is gathered instead: each window's elements are laid side by side, and
//! the op slides over them without padding.
//!
//! ```text
//! x = [a b c], size 2, stride 1000, padding (1, 1000)   windows: [_ a] [_ _]
//! x = [_ a _ _], size 2, stride 2                       windows: [_ a] [_ _]
//! ```

use meshloom_ir::{
    Builder, DType, Direction, Graph, Literal, Op, Reducer, Result, Scalar, Type, Value, WindowDim,
};

/// A padded copy may have this many times the elements that the op must visit anyway.
const MOST_WASTE: f64 = 4.0;

pub(super) fn gather_sparse_windows(graph: &Graph) -> Result<Graph> {
    if !graph.any(&|node| matches!(node.op, Op::Conv { .. } | Op::ReduceWindow { .. })) {
        return Ok(graph.clone());
    }
    graph.rewrite(|b, node, operands| {
        let mut op = node.op.clone();
        let mut operands = operands.to_vec();
        let is_empty = |&value: &Value| graph.ty(value).elements() == 0;
        if !node.operands.iter().chain(&node.results).any(is_empty) {
            match &mut op {
                Op::Conv { window, .. } => {
                    operands[0] = gather(b, operands[0], window, Sliding::Convolution)?;
                }
                Op::ReduceWindow { window, reducer } if *reducer != Reducer::Region => {
                    operands[0] = gather(b, operands[0], window, Sliding::Pooling(*reducer))?;
                }
                _ => {}
            }
        }
        // A recomputed region is inlined later, so its windows are this graph's.
        let mut regions = node.regions.clone();
        if op == Op::Remat {
            regions[0] = gather_sparse_windows(&regions[0])?.into();
        }
        b.try_node(op, &operands, regions)
    })
}

/// The kind of op whose windows are gathered.
#[derive(Clone, Copy)]
enum Sliding {
    /// Each element must keep its place in the window, where its weight is.
    Convolution,
    /// Only the elements matter, so a window need not be longer than the dimension.
    Pooling(Reducer),
}

impl Sliding {
    /// The dimension along which the first entry of the window slides.
    fn first_dim(self) -> usize {
        match self {
            Self::Convolution => 1,
            Self::Pooling(_) => 0,
        }
    }

    /// The length of a gathered window, over a dimension of `size`.
    fn taps(self, window: &WindowDim, size: usize) -> usize {
        match self {
            Self::Convolution => window.size,
            Self::Pooling(_) => window.size.min(size),
        }
    }

    /// What stands for padding.
    fn fill(self, dtype: DType) -> Scalar {
        match self {
            Self::Convolution => Scalar::Int(0),
            Self::Pooling(reducer) => reducer.identity(dtype),
        }
    }
}

/// The length of one dimension in each form. Products of these can overflow any integer.
struct Lengths {
    dim: usize,
    plain: f64,
    padded: f64,
    gathered: f64,
}

/// If padding `x` would be wasteful, gathers each dimension that is shorter that way, and changes
/// `window` to match.
fn gather(b: &mut Builder, mut x: Value, window: &mut [WindowDim], op: Sliding) -> Result<Value> {
    let mut dims = Vec::new();
    for (dim, window) in (op.first_dim()..).zip(&*window) {
        let size = b.shape(x)[dim];
        dims.push(Lengths {
            dim,
            plain: size as f64,
            padded: window.padding.padded(size) as f64,
            gathered: window.count(size) as f64 * op.taps(window, size) as f64,
        });
    }
    let elements = |length: fn(&Lengths) -> f64| dims.iter().map(length).product::<f64>();
    let work = elements(|dim| dim.plain) + elements(|dim| dim.gathered);
    if elements(|dim| dim.padded) <= MOST_WASTE * work {
        return Ok(x);
    }
    dims.retain(|dim| dim.gathered < dim.padded);
    // Shrinking before growing keeps each step within the size of the first or the last.
    dims.sort_by_key(|dim| dim.gathered > dim.plain);
    for Lengths { dim, .. } in dims {
        x = gather_dim(b, x, dim, &mut window[dim - op.first_dim()], op)?;
    }
    Ok(x)
}

fn gather_dim(
    b: &mut Builder,
    x: Value,
    dim: usize,
    window: &mut WindowDim,
    op: Sliding,
) -> Result<Value> {
    const PADDING: i32 = -1;
    let size = b.shape(x)[dim];
    let taps = op.taps(window, size);
    let table = Type::new(DType::I32, [window.count(size).saturating_mul(taps)]);
    let mut table = Literal::try_from_fn(table, |_| PADDING)?;
    let rows = bytemuck::cast_slice_mut::<u8, i32>(table.bytes_mut()).chunks_mut(taps);
    for (at, row) in rows.enumerate() {
        if taps == window.size {
            for (tap, entry) in row.iter_mut().enumerate() {
                *entry = window.source(at, tap, size).map_or(PADDING, |index| index as i32);
            }
        } else {
            for (entry, index) in row.iter_mut().zip(window.members(at, size)) {
                *entry = index as i32;
            }
        }
    }
    *window = WindowDim { stride: taps, ..WindowDim::new(taps) };

    let indices = b.constant(table);
    let taken = b.take(x, dim, indices);
    let is_real = b.compare_scalar(Direction::Ne, indices, PADDING);
    let is_real = b.broadcast_like(is_real, taken, &[0]);
    let filled = b.mask(is_real, taken, op.fill(b.ty(x).dtype));
    Ok(b.move_dim(filled, 0, dim))
}
