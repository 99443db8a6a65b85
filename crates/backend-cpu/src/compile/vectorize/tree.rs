//! A reduction as a tree of combinations, each level of which is one loop.
//!
//! Only neighbours are combined, so the function need not be commutative: an argmax still finds
//! the first NaN. What is left over at the end of a level waits, and is combined last.
//!
//! ```text
//! a b c d e f g h i j
//! abcd    efgh    ij      one level, and two left over
//! abcdefghij
//! ```

use meshloom_ir::{Builder, Op, Value};

use super::{Combiner, each, sliced};

/// The elements that one level combines. More would save stores, but would not fit in one loop.
const FAN_IN: usize = 4;

pub(super) fn reduce(
    b: &mut Builder,
    combiner: &Combiner,
    tensors: &[Value],
    dims: &[usize],
) -> Vec<Value> {
    let mut shape = b.shape(tensors[0]).to_vec();
    let mut totals = tensors.to_vec();
    // The last dimension goes first, which keeps the elements in row-major order.
    for dim in (0..shape.len()).rev().filter(|dim| dims.contains(dim)) {
        totals = reduce_dim(b, combiner, totals, dim);
        shape.remove(dim);
    }
    let totals = each(b, &Op::Reshape(shape.clone()), &totals);
    let start = combiner.start(b, &shape);
    combiner.combine(b, &start, &totals)
}

/// Reduces `dim` to size 1.
fn reduce_dim(
    b: &mut Builder,
    combiner: &Combiner,
    mut level: Vec<Value>,
    dim: usize,
) -> Vec<Value> {
    // Single elements, the last of the dimension first.
    let mut left_over = Vec::new();
    loop {
        let size = b.shape(level[0])[dim];
        let groups = size / FAN_IN;
        for at in (groups * FAN_IN..size).rev() {
            left_over.push(sliced(b, &level, dim, at, 1, 1));
        }
        if groups == 0 {
            break;
        }
        let mut members = Vec::new();
        for member in 0..FAN_IN {
            // Where the order is free, whole blocks are combined, since they are faster to read.
            members.push(if combiner.is_well_known {
                sliced(b, &level, dim, member * groups, groups, 1)
            } else {
                sliced(b, &level, dim, member, groups, FAN_IN)
            });
        }
        level = fold(b, combiner, members);
    }
    left_over.reverse();
    fold(b, combiner, left_over)
}

fn fold(b: &mut Builder, combiner: &Combiner, parts: Vec<Vec<Value>>) -> Vec<Value> {
    let total = parts.into_iter().reduce(|total, part| combiner.combine(b, &total, &part));
    total.expect("an empty reduction is not rewritten")
}
