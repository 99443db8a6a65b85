//! Running totals by a region, with Ladner and Fischer's scan: about two combinations an element.
//!
//! ```text
//! a  b   c    d     e
//!    ab       cd            neighbours are combined,
//!    ab       abcd          those are scanned in the same way,
//! a  ab  abc  abcd  abcde   and each other element is added to the total before it
//! ```

use meshloom_ir::{Builder, Op, Value};

use super::{Combiner, each, sliced};
use crate::compile::cumulative::Cumulative;

pub(super) fn accumulate(
    b: &mut Builder,
    combiner: &Combiner,
    tensors: &[Value],
    cumulative: &Cumulative,
) -> Vec<Value> {
    let dim = cumulative.dim;
    let totals = if cumulative.reverse {
        // Reversing the tensors must not exchange the function's arguments.
        let reverse = Op::Reverse(vec![dim]);
        let reversed = each(b, &reverse, tensors);
        let totals =
            scan(b, &|b, later, earlier| combiner.combine(b, earlier, later), &reversed, dim);
        each(b, &reverse, &totals)
    } else {
        scan(b, &|b, earlier, later| combiner.combine(b, earlier, later), tensors, dim)
    };
    let shape = b.shape(tensors[0]).to_vec();
    let start = combiner.start(b, &shape);
    let mut results = combiner.combine(b, &start, &totals);
    for (result, &identity) in results.iter_mut().zip(&combiner.identities) {
        *result = b.op(Op::Pad(cumulative.padding.clone()), &[*result, identity]);
    }
    results
}

type Combine<'a> = &'a dyn Fn(&mut Builder, &[Value], &[Value]) -> Vec<Value>;

fn scan(b: &mut Builder, combine: Combine<'_>, x: &[Value], dim: usize) -> Vec<Value> {
    let size = b.shape(x[0])[dim];
    if size == 1 {
        return x.to_vec();
    }
    let evens = sliced(b, x, dim, 0, size / 2, 2);
    let odds = sliced(b, x, dim, 1, size / 2, 2);
    let pairs = combine(b, &evens, &odds);
    let odd_totals = scan(b, combine, &pairs, dim);

    let mut even_totals = sliced(b, x, dim, 0, 1, 1);
    if size > 2 {
        let count = (size - 1) / 2;
        let before = sliced(b, &odd_totals, dim, 0, count, 1);
        let later_evens = sliced(b, x, dim, 2, count, 2);
        for (total, rest) in even_totals.iter_mut().zip(combine(b, &before, &later_evens)) {
            *total = b.concat(&[*total, rest], dim);
        }
    }
    let halves = even_totals.into_iter().zip(odd_totals);
    halves.map(|(evens, odds)| interleave(b, evens, odds, dim)).collect()
}

/// Takes elements from the two in turn. `evens` may have one more.
fn interleave(b: &mut Builder, evens: Value, odds: Value, dim: usize) -> Value {
    let mut shape = b.shape(odds).to_vec();
    let pairs = shape[dim];
    let mut column = shape.clone();
    column.insert(dim + 1, 1);
    let paired = b.narrow(evens, dim, 0, pairs);
    let columns = [paired, odds].map(|half| b.reshape(half, &column));
    let side_by_side = b.concat(&columns, dim + 1);
    shape[dim] = 2 * pairs;
    let whole = b.reshape(side_by_side, &shape);
    if b.shape(evens)[dim] == pairs {
        return whole;
    }
    let last = b.narrow(evens, dim, pairs, 1);
    b.concat(&[whole, last], dim)
}
