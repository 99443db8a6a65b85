//! Convolutions and pooling. PyTorch has the channels first, and the IR's convolution has them last.

use std::sync::Arc;

use meshloom::DType;
use meshloom::ir::{
    BinaryOp, Builder, Direction, Graph, Op, Padding, Reducer, Type, Value, WindowDim,
};

use super::{Call, Lowering, Outputs, one};
use crate::error::Result;
use crate::storage::record;

pub(super) fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "convolution" => convolution,
        "avg_pool2d" => |call| average_pool(call, 2),
        "avg_pool3d" => |call| average_pool(call, 3),
        "max_pool2d_with_indices" => |call| max_pool(call, 2),
        "max_pool3d_with_indices" => |call| max_pool(call, 3),
        _ => return None,
    })
}

/// A setting for each of `count` spatial dimensions. One number stands for all, and none for `default`.
fn per_dim(call: &Call, name: &str, count: usize, default: &[usize]) -> Result<Vec<usize>> {
    let mut sizes = call.sizes(name)?;
    if sizes.is_empty() {
        sizes = default.into();
    }
    call.require(name, sizes.len() == 1 || sizes.len() == count)?;
    Ok(sizes.into_iter().cycle().take(count).collect())
}

fn convolution(call: &Call) -> Outputs {
    let input = call.tensor("input")?;
    let weight = call.tensor("weight")?;
    let bias = call.optional_tensor("bias")?;
    call.require("weight", input.rank() == weight.rank() && input.rank() > 2)?;
    let spatial = input.rank() - 2;
    let strides = per_dim(call, "stride", spatial, &[1])?;
    let paddings = per_dim(call, "padding", spatial, &[0])?;
    let dilations = per_dim(call, "dilation", spatial, &[1])?;
    let extras = per_dim(call, "output_padding", spatial, &[0])?;
    let groups = usize::try_from(call.int("groups")?)?;
    call.require("groups", groups > 0 && !strides.contains(&0))?;
    let is_transposed = call.flag("transposed");

    let taps = &weight.shape()[2..];
    let mut window = Vec::new();
    for dim in 0..spatial {
        let edge = paddings[dim] as i64;
        let mut sliding = WindowDim { dilation: dilations[dim], ..WindowDim::new(taps[dim]) };
        if is_transposed {
            // It is the plain convolution of the input with holes, by the mirrored kernel.
            let low = sliding.span() as i64 - 1 - edge;
            sliding.padding =
                Padding { low, high: low + extras[dim] as i64, interior: strides[dim] - 1 };
        } else {
            sliding.stride = strides[dim];
            sliding.padding = Padding::edges(edge, edge);
        }
        window.push(sliding);
    }

    let operands: Vec<_> = [&input, &weight].into_iter().chain(&bias).collect();
    one(record("convolution", &operands, |b, x| {
        let last = spatial + 1;
        let pixels = b.move_dim(x[0], 1, last);
        let grouped = [&b.shape(pixels)[..last], &[groups, input.shape()[1] / groups]].concat();
        let pixels = b.reshape(pixels, &grouped);

        // The weight is `[outputs, inputs of a group, taps..]`, or with the two exchanged if transposed.
        let per_group = [groups, weight.shape()[0] / groups, weight.shape()[1]];
        let kernel = b.reshape(x[1], &[&per_group, taps].concat());
        let channels = if is_transposed { [0, 1, 2] } else { [0, 2, 1] };
        let mut kernel = b.transpose(kernel, &Vec::from_iter((3..3 + spatial).chain(channels)));
        if is_transposed {
            kernel = b.op(Op::Reverse((0..spatial).collect()), &[kernel]);
        }

        let sums = b.op(Op::Conv { window, dtype: input.dtype() }, &[pixels, kernel]);
        let (places, channels) = b.shape(sums).split_at(last.min(b.ty(sums).rank()));
        let joined = [places, &[channels.iter().product()]].concat();
        let mut sums = b.reshape(sums, &joined);
        if let Some(&bias) = x.get(2) {
            let bias = b.broadcast_like(bias, sums, &[last]);
            sums = b.add(sums, bias);
        }
        b.move_dim(sums, last, 1)
    })?)
}

/// A pooling window for each dimension of `shape`, of which the last `spatial` slide.
fn pooling_window(call: &Call, shape: &[usize], spatial: usize) -> Result<Vec<WindowDim>> {
    call.require("self", shape.len() > spatial)?;
    let sizes = per_dim(call, "kernel_size", spatial, &[])?;
    let strides = per_dim(call, "stride", spatial, &sizes)?;
    let paddings = per_dim(call, "padding", spatial, &[0])?;
    let dilations = per_dim(call, "dilation", spatial, &[1])?;
    call.require("stride", !strides.contains(&0))?;

    let mut window = vec![WindowDim::new(1); shape.len() - spatial];
    for (dim, &length) in shape[shape.len() - spatial..].iter().enumerate() {
        let edge = paddings[dim];
        let padding = Padding::edges(edge as i64, edge as i64);
        let mut sliding =
            WindowDim { size: sizes[dim], stride: strides[dim], dilation: dilations[dim], padding };
        if call.flag("ceil_mode") {
            // A last window may hang over the end, if it starts before the padding there.
            let room = (length + 2 * edge + sliding.stride - 1).saturating_sub(sliding.span());
            let last_start = room / sliding.stride * sliding.stride;
            if last_start < length + edge {
                let overhang = (last_start + sliding.span()).saturating_sub(length + 2 * edge);
                sliding.padding.high += overhang as i64;
            }
        }
        call.require("kernel_size", sliding.count(length) > 0)?;
        window.push(sliding);
    }
    Ok(window)
}

fn average_pool(call: &Call, spatial: usize) -> Outputs {
    let input = call.tensor("self")?;
    let window = pooling_window(call, input.shape(), spatial)?;
    let divisor = call.number("divisor_override").ok();
    let first = input.rank() - spatial;
    let sum = |b: &mut Builder, x, window: &[WindowDim]| {
        b.op(Op::ReduceWindow { window: window.into(), reducer: Reducer::Sum }, &[x])
    };
    one(record("avg_pool", &[&input], |b, x| {
        let sums = sum(b, x[0], &window);
        if let Some(divisor) = divisor {
            return b.with_scalar(BinaryOp::Div, sums, divisor);
        }
        // Each window's count is the same pooling of ones. An overhang never counts.
        let mut shape = input.shape()[first..].to_vec();
        let mut counting = window[first..].to_vec();
        if call.flag("count_include_pad") {
            for (size, sliding) in shape.iter_mut().zip(&mut counting) {
                let Padding { low, high, .. } = sliding.padding;
                *size += 2 * low as usize;
                sliding.padding = Padding::edges(0, high - low);
            }
        }
        let ones = b.full(input.ty().with_shape(shape), 1);
        let counts = sum(b, ones, &counting);
        let counts = b.broadcast_like(counts, sums, &Vec::from_iter(first..input.rank()));
        b.div(sums, counts)
    })?)
}

/// Also gives each maximum's index in its flattened image. That is computed only if it is read.
fn max_pool(call: &Call, spatial: usize) -> Outputs {
    let input = call.tensor("self")?;
    let window = pooling_window(call, input.shape(), spatial)?;
    let maxima = record("max_pool", &[&input], |b, x| {
        b.op(Op::ReduceWindow { window: window.clone(), reducer: Reducer::Max }, x)
    })?;
    let region = Arc::new(first_maximum(input.dtype())?);
    let places = record("max_pool", &[&input.stop_gradient()], |b, x| {
        let first = input.rank() - spatial;
        let image = &input.shape()[first..];
        let places = b.iota(&[image.iter().product()], 0);
        let places = b.reshape(places, image);
        let places = b.broadcast_like(places, x[0], &Vec::from_iter(first..input.rank()));
        let lowest = b.scalar(input.dtype(), f64::NEG_INFINITY);
        let nowhere = b.scalar(DType::I32, i32::MAX);
        let op = Op::ReduceWindow { window, reducer: Reducer::Region };
        let best = b.node(op, &[x[0], places, lowest, nowhere], vec![region]);
        b.convert(best[1], DType::I64)
    })?;
    Ok(vec![maxima.into(), places.into()])
}

/// Of two elements with their indices, the larger, or the NaN, or else the earlier.
fn first_maximum(dtype: DType) -> Result<Graph> {
    let types = [dtype, DType::I32, dtype, DType::I32].map(Type::scalar);
    Ok(Graph::build(&types, |b, x| {
        let &[best, best_place, next, next_place]: &[Value; 4] =
            x.first_chunk().expect("it has four");
        let is_larger = b.compare(Direction::Gt, next, best);
        let is_nan = b.compare(Direction::Ne, next, next);
        let is_equal = b.compare(Direction::Eq, next, best);
        let is_earlier = b.compare(Direction::Lt, next_place, best_place);
        let wins_tie = b.and(is_equal, is_earlier);
        let wins = b.or(is_larger, is_nan);
        let wins = b.or(wins, wins_tie);
        vec![b.select(wins, next, best), b.select(wins, next_place, best_place)]
    })?)
}
