//! Recognises the windows that exporters write for `cumsum`, `cummax` and their like.
//!
//! ```text
//! x = [a b c], size 3, padding (2, 0)   windows: [_ _ a] [_ a b] [a b c]
//! x = [a b c], size 3, padding (0, 2)   windows: [a b c] [b c _] [c _ _]   in reverse
//! x = [a b c], size 3, padding (3, -1)  windows: [_ _ _] [_ _ a] [_ a b]   exclusive
//! ```

use meshloom_ir::{Padding, WindowDim};

/// Windows that all reach one end of a dimension, so that each has one element more than the last.
pub(super) struct Cumulative {
    pub dim: usize,
    /// Whether totals run from the last element to the first.
    pub reverse: bool,
    /// What turns the running totals into the result, with the identity as its fill.
    pub padding: Vec<Padding>,
}

impl Cumulative {
    /// For a window over a tensor of `shape`.
    pub(super) fn of(window: &[WindowDim], shape: &[usize]) -> Option<Self> {
        let mut sliding = (0..window.len()).filter(|&dim| !window[dim].is_trivial());
        let (Some(dim), None) = (sliding.next(), sliding.next()) else { return None };
        let WindowDim { size, stride: 1, dilation: 1, padding: edges } = window[dim] else {
            return None;
        };
        if size == 0 || edges.interior != 0 || window[dim].count(shape[dim]) < 2 {
            return None;
        }
        let size = size as i64;
        // Whether the window at this edge stays within the tensor, and reaches its other end.
        let spans_all = |edge: i64| edge <= 0 && shape[dim] as i64 + edge <= size;
        let reverse = !spans_all(edges.high);
        let mut padding = vec![Padding::default(); shape.len()];
        padding[dim] = if reverse {
            Padding::edges(edges.low, edges.high - (size - 1))
        } else {
            Padding::edges(edges.low - (size - 1), edges.high)
        };
        (!reverse || spans_all(edges.low)).then_some(Self { dim, reverse, padding })
    }
}
