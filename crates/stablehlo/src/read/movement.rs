//! Ops that move elements.

use meshloom_ir::{DType, Op, Padding, Value};

use super::Parsed;
use super::data::integers;
use super::ops::Call;
use super::tokens::items;

/// Lowers the op if it is of this family.
pub(super) fn lower(call: &mut Call<'_, '_>, name: &str) -> Parsed<Option<Value>> {
    let text = call.op;
    let op = match name {
        "iota" => Op::Iota { ty: call.result()?, dim: text.size(&["dim", "iota_dimension"])? },
        "reshape" => Op::Reshape(call.result()?.shape),
        "transpose" => Op::Transpose(text.sizes(&["dims", "permutation"])?),
        "reverse" => Op::Reverse(text.sizes(&["dims", "dimensions"])?),
        "concatenate" => Op::Concat(text.size(&["dim", "dimension"])?),
        "broadcast_in_dim" => Op::Broadcast {
            shape: call.result()?.shape,
            dims: text.sizes(&["dims", "broadcast_dimensions"])?,
        },
        "broadcast" => {
            let shape = call.result()?.shape;
            let added = text.sizes(&["sizes", "broadcast_sizes"])?.len();
            Op::Broadcast { dims: (added..shape.len()).collect(), shape }
        }
        "slice" => slice(call)?,
        "pad" => {
            let rank = call.result()?.rank();
            let low = text.integers_or(&["low", "edge_padding_low"], rank, 0)?;
            let high = text.integers_or(&["high", "edge_padding_high"], rank, 0)?;
            let interior = text.integers_or(&["interior", "interior_padding"], rank, 0)?;
            Op::Pad(
                (0..rank)
                    .map(|d| Padding { low: low[d], high: high[d], interior: interior[d] as usize })
                    .collect(),
            )
        }
        "get_dimension_size" => {
            let [x] = call.operands()?;
            let size = call.b.shape(x)[text.dim(&["dim", "dimension"], call.b.ty(x).rank())?];
            return Ok(Some(call.b.scalar(DType::I32, size)));
        }
        _ => return Ok(None),
    };
    call.add(op, &call.x.clone()).map(Some)
}

fn slice(call: &Call<'_, '_>) -> Parsed<Op> {
    let text = call.op;
    let rank = call.result()?.rank();
    let ranges: Vec<Vec<i64>> = match text.outer_tokens().iter().find_map(|token| token.group(b'['))
    {
        Some(list) => items(list).map(integers).collect::<Parsed<_>>()?,
        None => {
            let starts = text.integers_or(&["start_indices"], rank, 0)?;
            let limits = text.integers_or(&["limit_indices"], rank, 0)?;
            let strides = text.integers_or(&["strides"], rank, 1)?;
            (0..rank).map(|dim| vec![starts[dim], limits[dim], strides[dim]]).collect()
        }
    };
    let mut start = Vec::new();
    let mut shape = Vec::new();
    let mut strides = Vec::new();
    for range in ranges {
        let (from, to, stride) = match range[..] {
            [from, to] => (from, to, 1),
            [from, to, stride] => (from, to, stride),
            _ => return Err(text.fault("expected `start:limit` or `start:limit:stride`")),
        };
        call.require(0 <= from && from <= to && stride > 0, "a range runs backwards")?;
        start.push(from as usize);
        shape.push(((to - from) as usize).div_ceil(stride as usize));
        strides.push(stride as usize);
    }
    Ok(Op::Slice { start, shape, strides })
}

/// The permutation that undoes `order`.
pub(super) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    for (from, &to) in order.iter().enumerate() {
        inverse[to] = from;
    }
    inverse
}
