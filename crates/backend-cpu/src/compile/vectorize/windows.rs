//! A reduction of small windows as one combination for each place in a window, in row-major order.
//! Max-pooling with indices is the usual case.

use meshloom_ir::{Builder, DType, Op, Padding, Type, Value, WindowDim};

use super::{Combiner, each};

/// The graph gets a copy of the function for each element of a window. This allows 16 by 16.
const MOST_TAPS: f64 = 256.0;
/// A padded copy may have this many times the elements that the op must visit anyway.
const MOST_WASTE: f64 = 4.0;

/// None if the windows are large, or lie far apart.
pub(super) fn reduce(
    b: &mut Builder,
    combiner: &Combiner,
    tensors: &[Value],
    window: &[WindowDim],
) -> Option<Vec<Value>> {
    let shape = b.shape(tensors[0]).to_vec();
    if !is_compact(window, &shape) {
        return None;
    }
    let padding: Vec<_> = window.iter().map(|dim| dim.padding).collect();
    let padded: Vec<_> = tensors.iter().map(|&tensor| b.pad(tensor, &padding, 0)).collect();
    // Padding is skipped, so it must be told from the elements.
    let is_element = padding.iter().any(|pad| *pad != Padding::default()).then(|| {
        let everywhere = b.full(Type::new(DType::Bool, shape.clone()), 1);
        b.pad(everywhere, &padding, 0)
    });

    let counts: Vec<_> = window.iter().zip(&shape).map(|(dim, &size)| dim.count(size)).collect();
    let strides: Vec<_> = window.iter().map(|dim| dim.stride).collect();
    let mut totals = combiner.start(b, &counts);
    for tap in 0..window.iter().map(|dim| dim.size).product() {
        let start = place_of_tap(window, tap);
        let slice = Op::Slice { start, shape: counts.clone(), strides: strides.clone() };
        let elements = each(b, &slice, &padded);
        let combined = combiner.combine(b, &totals, &elements);
        let is_counted = is_element.map(|mask| b.op(slice, &[mask]));
        for (total, next) in totals.iter_mut().zip(combined) {
            *total = is_counted.map_or(next, |is_counted| b.select(is_counted, next, *total));
        }
    }
    Some(totals)
}

/// The sizes are multiplied as floats, since their products can overflow any integer.
fn is_compact(window: &[WindowDim], shape: &[usize]) -> bool {
    let [mut taps, mut windows, mut plain, mut padded] = [1.0; 4];
    for (dim, &size) in window.iter().zip(shape) {
        if dim.padding.padded(size) > Type::MAX_DIM as i128 {
            return false;
        }
        taps *= dim.size as f64;
        windows *= dim.count(size) as f64;
        plain *= size as f64;
        padded *= dim.padding.padded(size) as f64;
    }
    let most_padded = (MOST_WASTE * (plain + windows * taps)).min(Type::MAX_ELEMENTS as f64);
    taps <= MOST_TAPS && padded <= most_padded
}

/// Where the first window has its element `tap`, counted in row-major order.
fn place_of_tap(window: &[WindowDim], mut tap: usize) -> Vec<usize> {
    let mut place = vec![0; window.len()];
    for (index, dim) in place.iter_mut().zip(window).rev() {
        *index = tap % dim.size * dim.dilation;
        tap /= dim.size;
    }
    place
}
