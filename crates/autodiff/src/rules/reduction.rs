use meshloom_ir::{Builder, Direction, Op, Reducer, Value, WindowDim};

use super::Visit;
use super::contraction::transposed;
use crate::Result;

pub(super) fn reduce(
    b: &mut Builder,
    dims: &[usize],
    reducer: Reducer,
    visit: &Visit,
) -> Result<Value> {
    let x = visit.x[0];
    let dy = visit.dy(b);
    let kept: Vec<_> = (0..b.ty(x).rank()).filter(|dim| !dims.contains(dim)).collect();
    let spread = |b: &mut Builder, reduced| b.broadcast_like(reduced, x, &kept);
    let count = |b: &mut Builder, flags| {
        let ones = b.convert(flags, b.ty(x).dtype);
        b.sum(ones, dims)
    };
    Ok(match reducer {
        Reducer::Sum => spread(b, dy),
        // Ties share the gradient equally.
        Reducer::Max | Reducer::Min => {
            let best = spread(b, visit.y[0]);
            let wins = b.compare(Direction::Eq, x, best);
            let winners = count(b, wins);
            let share = b.div(dy, winners);
            let share = spread(b, share);
            b.mask(wins, share, 0)
        }
        // The product of the others, with zeros counted apart so that nothing divides by one.
        Reducer::Product => {
            let is_zero = b.compare_scalar(Direction::Eq, x, 0);
            let ones = b.full_like(x, 1);
            let factors = b.select(is_zero, ones, x);
            let product = b.reduce(Reducer::Product, factors, dims);
            let scaled = b.mul(dy, product);
            let zeros = count(b, is_zero);
            let scaled = spread(b, scaled);
            let zeros = spread(b, zeros);
            let this_is_zero = b.convert(is_zero, b.ty(x).dtype);
            let others = b.div(scaled, factors);
            let no_other_zero = b.compare(Direction::Eq, zeros, this_is_zero);
            b.mask(no_other_zero, others, 0)
        }
        Reducer::Region => return visit.no_derivative("a reduction by a custom function"),
    })
}

pub(super) fn window(
    b: &mut Builder,
    window: &[WindowDim],
    reducer: Reducer,
    visit: &Visit,
) -> Result<Value> {
    let x = visit.x[0];
    let dy = visit.dy(b);
    let select = match reducer {
        Reducer::Max => Direction::Ge,
        Reducer::Min => Direction::Le,
        Reducer::Sum => {
            let back = |d: usize| transposed(&window[d], b.shape(x)[d], b.shape(dy)[d]);
            let window = (0..window.len()).map(back).collect();
            return Ok(b.op(Op::ReduceWindow { window, reducer }, &[dy]));
        }
        Reducer::Product | Reducer::Region => {
            return visit.no_derivative("a window reduced by a product or a custom function");
        }
    };
    Ok(b.op(Op::SelectAndScatter { window: window.into(), select }, &[x, dy]))
}
