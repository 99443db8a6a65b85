//! Reductions, windows and sorting.

use std::sync::Arc;

use meshloom_ir::{
    BinaryOp, Builder, DType, Graph, Literal, Op, Padding, Reducer, Type, Value, WindowDim,
};

use super::ops::Call;
use super::syntax::Statement;
use super::{Parsed, initial};
use crate::names::{BINARY, meaning, short};

pub(super) fn reduce(call: &mut Call<'_, '_>) -> Parsed<Vec<Value>> {
    let dims = call.op.sizes(&["dimensions"])?;
    reduction(call, |reducer| Op::Reduce { dims, reducer })
}

pub(super) fn reduce_window(call: &mut Call<'_, '_>) -> Parsed<Vec<Value>> {
    let window = window(call.op, &call.op.sizes(&["window_dimensions"])?)?;
    reduction(call, |reducer| Op::ReduceWindow { window, reducer })
}

/// A well-known reducer needs no region. Its initial value is applied once, afterwards, so that the
/// parts of a split reduction do not each count it.
fn reduction(call: &mut Call<'_, '_>, op: impl FnOnce(Reducer) -> Op) -> Parsed<Vec<Value>> {
    let region = match call.op.outer_tokens().windows(2).find(|pair| pair[0].is("applies")) {
        Some(pair) => applied(call, pair[1].word().unwrap_or_default())?,
        None => call.scalar_region(0)?,
    };
    call.require(
        region.inputs().len() == call.x.len(),
        "the region takes two values for each tensor",
    )?;
    let promoted = call
        .x
        .iter()
        .zip(region.inputs())
        .map(|(&x, &like)| call.b.convert(x, region.ty(like).dtype));
    let operands: Vec<_> = promoted.collect();
    let (Some(reducer), &[x, initial]) = (well_known(&region), &operands[..]) else {
        return initial::applied_once(call, op(Reducer::Region), &operands, region);
    };
    let total = call.add(op(reducer), &[x])?;
    Ok(vec![starting_from(call.b, reducer, total, initial)])
}

fn starting_from(b: &mut Builder, reducer: Reducer, total: Value, initial: Value) -> Value {
    let is_identity = b.splat(initial) == Some(reducer.identity(b.ty(total).dtype));
    match reducer.binary() {
        Some(op) if !is_identity => {
            let initial = b.broadcast_like(initial, total, &[]);
            b.binary(op, initial, total)
        }
        _ => total,
    }
}

/// The region that `applies NAME` stands for.
fn applied(call: &Call<'_, '_>, name: &str) -> Parsed<Arc<Graph>> {
    let op = meaning(&BINARY, short(name))
        .ok_or_else(|| call.op.fault(format!("`{name}` is no reducer")))?;
    let mut b = Builder::at(call.b.origin.clone());
    let x = b.inputs(vec![Type::scalar(call.result()?.dtype); 2]);
    let result = b.binary(op, x[0], x[1]);
    b.finish([result]).map(Arc::new).map_err(|error| call.ir_fault(error))
}

/// A region that is one op on its two arguments.
struct OnlyOp<'g> {
    op: &'g Op,
    takes_them_in_order: bool,
}

fn only_op(region: &Graph) -> Option<OnlyOp<'_>> {
    let [node] = region.nodes() else { return None };
    let &[first, second] = region.inputs() else { return None };
    let is_all = node.results[..] == *region.outputs()
        && node.operands.contains(&first)
        && node.operands.contains(&second);
    is_all.then(|| OnlyOp { op: &node.op, takes_them_in_order: node.operands[0] == first })
}

pub(super) fn well_known(region: &Graph) -> Option<Reducer> {
    if region.types(region.inputs()) == vec![Type::scalar(DType::Bool); 2] {
        return by_truth_table(region);
    }
    match only_op(region)?.op {
        Op::Binary(BinaryOp::Max) => Some(Reducer::Max),
        Op::Binary(BinaryOp::Min) => Some(Reducer::Min),
        Op::Binary(BinaryOp::Add) => Some(Reducer::Sum),
        Op::Binary(BinaryOp::Mul) => Some(Reducer::Product),
        _ => None,
    }
}

/// Recognises "any" and "all" however they are spelled. PyTorch/XLA, for one, follows the `or` with
/// a `select` between true and false.
fn by_truth_table(region: &Graph) -> Option<Reducer> {
    if !is_straight_line(region) || region.types(region.outputs()) != [Type::scalar(DType::Bool)] {
        return None;
    }
    let mut table = Vec::new();
    for pair in [[0, 0], [0, 1], [1, 0], [1, 1]] {
        let arguments = pair.map(|truth| Literal::scalar(DType::Bool, truth));
        table.push(meshloom_eval::run(region, &arguments).ok()?[0].get(0).int());
    }
    match table[..] {
        [0, 1, 1, 1] => Some(Reducer::Max),
        [0, 0, 0, 1] => Some(Reducer::Min),
        _ => None,
    }
}

/// Whether a region has only scalars and no loops, so that running it takes no time to speak of.
fn is_straight_line(region: &Graph) -> bool {
    let is_scalar = |&value: &Value| region.ty(value).elements() == 1;
    region.nodes().iter().all(|node| node.regions.is_empty() && node.results.iter().all(is_scalar))
}

/// The window attributes of a reduction or a convolution.
pub(super) fn window(op: &Statement<'_>, sizes: &[usize]) -> Parsed<Vec<WindowDim>> {
    let n = sizes.len();
    let strides = op.integers_or(&["stride", "window_strides"], n, 1)?;
    let dilations = op.integers_or(&["rhs_dilate", "rhs_dilation", "window_dilations"], n, 1)?;
    let spacings = op.integers_or(&["lhs_dilate", "lhs_dilation", "base_dilations"], n, 1)?;
    let edges = op.integers_or(&["pad", "padding"], 2 * n, 0)?;
    if strides.iter().chain(&dilations).chain(&spacings).any(|&step| step < 1) {
        return Err(op.fault("strides and dilations must be positive"));
    }
    let dim = |d: usize| WindowDim {
        size: sizes[d],
        stride: strides[d] as usize,
        dilation: dilations[d] as usize,
        padding: Padding {
            low: edges[2 * d],
            high: edges[2 * d + 1],
            interior: spacings[d] as usize - 1,
        },
    };
    Ok((0..n).map(dim).collect())
}

pub(super) fn select_and_scatter(call: &mut Call<'_, '_>) -> Parsed<Value> {
    let [x, source, initial] = call.operands()?;
    let select = call.scalar_region(0)?;
    let scatter = call.scalar_region(1)?;
    let sum = if call.b.ty(source).dtype == DType::Bool { Reducer::Max } else { Reducer::Sum };
    let unsupported = "only selecting by one comparison, and scattering by addition, is supported";
    let Some(OnlyOp { op: &Op::Compare(select), takes_them_in_order: true }) = only_op(&select)
    else {
        return Err(call.op.fault(unsupported));
    };
    call.require(well_known(&scatter) == Some(sum), unsupported)?;
    let window = window(call.op, &call.op.sizes(&["window_dimensions"])?)?;
    let spread = call.add(Op::SelectAndScatter { window, select }, &[x, source])?;
    Ok(starting_from(call.b, sum, spread, initial))
}

pub(super) fn sort(call: &mut Call<'_, '_>) -> Parsed<Vec<Value>> {
    let rank = call.types.first().map_or(0, Type::rank) as i64;
    let dim = call.op.integers_or(&["dimension"], 1, -1)?[0];
    let dim = if dim < 0 { dim + rank } else { dim };
    let comparator = call.scalar_region(0)?;
    call.node(Op::Sort(dim as usize), &call.x.clone(), vec![comparator])
}
