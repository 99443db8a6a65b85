//! Walks a graph, for all devices in step.

use std::sync::Arc;

use meshloom_ir::{CustomOp, DType, Graph, Literal, Node, Op, Source, Type, Value, infer};

use crate::{
    Error, Result, collective, contraction, elementwise, indexing, movement, ordering, reduction,
};

/// Runs a graph on one device.
pub fn run(graph: &Graph, inputs: &[Literal]) -> Result<Vec<Literal>> {
    Ok(run_on_devices(graph, vec![inputs.to_vec()])?.remove(0))
}

/// Runs a per-device program. Inputs and outputs are lists by the device's position.
pub fn run_on_devices(graph: &Graph, inputs: Vec<Vec<Literal>>) -> Result<Vec<Vec<Literal>>> {
    let wanted = graph.types(graph.inputs());
    for own in &inputs {
        let given: Vec<_> = own.iter().map(|input| input.ty().clone()).collect();
        if given != wanted {
            return Err(Error::Inputs {
                wanted: format!("{wanted:?}"),
                given: format!("{given:?}"),
            });
        }
    }
    in_step(graph, &(0..inputs.len()).collect::<Vec<_>>(), inputs)
}

/// Computes one op on one device.
pub fn op(op: &Op, regions: &[Arc<Graph>], operands: &[Literal]) -> Result<Vec<Literal>> {
    let types: Vec<_> = operands.iter().map(Literal::ty).collect();
    let results = infer(op, &types, regions, &Source::default())?;
    Ok(step(op, regions, &results, &[0], vec![operands.to_vec()])?.remove(0))
}

/// For each of some devices, a list of tensors.
pub(crate) type Lists = Vec<Vec<Literal>>;

fn in_step(graph: &Graph, positions: &[usize], inputs: Lists) -> Result<Lists> {
    let mut uses = graph.use_counts();
    let mut values = vec![vec![None; graph.value_count()]; positions.len()];
    let store = |values: &mut [Vec<Option<Literal>>], names: &[Value], lists: Lists| {
        for (own, list) in values.iter_mut().zip(lists) {
            names.iter().zip(list).for_each(|(name, data)| own[name.index()] = Some(data));
        }
    };
    let load = |values: &[Vec<Option<Literal>>], names: &[Value]| -> Lists {
        let list =
            |own: &Vec<Option<_>>| names.iter().flat_map(|n| own[n.index()].clone()).collect();
        values.iter().map(list).collect()
    };
    store(&mut values, graph.inputs(), inputs);
    for Node { op, operands, results, regions, .. } in graph.nodes() {
        let lists = step(op, regions, &graph.types(results), positions, load(&values, operands))?;
        store(&mut values, results, lists);
        for operand in operands {
            uses[operand.index()] -= 1;
            if uses[operand.index()] == 0 {
                values.iter_mut().for_each(|own| own[operand.index()] = None);
            }
        }
    }
    Ok(load(&values, graph.outputs()))
}

fn step(
    op: &Op,
    regions: &[Arc<Graph>],
    results: &[Type],
    positions: &[usize],
    mut lists: Lists,
) -> Result<Lists> {
    // Devices that disagree on a predicate go on alone, and can no longer use collectives.
    let apart = |lists: Lists| {
        let alone = |(&at, own)| Ok(step(op, regions, results, &[at], vec![own])?.remove(0));
        positions.iter().zip(lists).map(alone).collect()
    };
    match op {
        Op::Collective { axes, kind } => collective::exchange(kind, axes, positions, &lists),
        Op::AxisIndex(axes) => Ok(positions
            .iter()
            .map(|&at| vec![Literal::scalar(DType::I32, axes.index(at))])
            .collect()),
        Op::Remat => in_step(&regions[0], positions, lists),
        Op::While => loop {
            match agreed(&in_step(&regions[0], positions, lists.clone())?) {
                Some(0) => return Ok(lists),
                Some(_) => lists = in_step(&regions[1], positions, lists)?,
                None => return apart(lists),
            }
        },
        Op::Case => {
            let Some(index) = agreed(&lists) else { return apart(lists) };
            let last = regions.len() - 1;
            let branch = usize::try_from(index).map_or(last, |index| index.min(last));
            in_step(
                &regions[branch],
                positions,
                lists.iter().map(|own| own[1..].to_vec()).collect(),
            )
        }
        _ => lists.iter().map(|own| local(op, regions, results, own)).collect(),
    }
}

/// The scalar at the head of every list, if all have the same.
fn agreed(lists: &Lists) -> Option<i128> {
    let first = lists.first().map_or(0, |own| own[0].get(0).int());
    lists.iter().all(|own| own[0].get(0).int() == first).then_some(first)
}

fn local(op: &Op, regions: &[Arc<Graph>], results: &[Type], x: &[Literal]) -> Result<Vec<Literal>> {
    let Some(ty) = results.first().cloned() else { return Ok(Vec::new()) };
    let region = regions.first().map(Arc::as_ref);
    let one = match op {
        Op::Constant(data) => data.clone(),
        Op::Iota { dim, .. } => movement::iota(ty, *dim)?,
        Op::Unary(op) => {
            Literal::try_from_fn(ty, |i| elementwise::unary(*op, x[0].ty().dtype, x[0].get(i)))?
        }
        Op::Binary(op) => elementwise::zip(*op, &x[0], &x[1])?,
        Op::Compare(direction) => {
            Literal::try_from_fn(ty, |i| direction.holds(x[0].get(i), x[1].get(i)))?
        }
        Op::Select => movement::select(&x[0], &x[1], &x[2])?,
        Op::Convert(_) => Literal::try_from_fn(ty, |i| x[0].get(i))?,
        Op::Bitcast(_) | Op::Reshape(_) => x[0].reinterpret(ty)?,
        Op::Broadcast { dims, .. } => movement::broadcast(ty, &x[0], dims)?,
        Op::Transpose(order) => movement::transpose(&x[0], order)?,
        Op::Slice { start, strides, .. } => movement::slice(ty, &x[0], start, strides)?,
        Op::Pad(padding) => movement::pad(ty, &x[0], &x[1], padding)?,
        Op::Concat(dim) => movement::concat(x, *dim)?,
        Op::Reverse(dims) => movement::reverse(&x[0], dims)?,
        Op::DynamicSlice(_) => indexing::dynamic_slice(ty, &x[0], &x[1..])?,
        Op::DynamicUpdate => indexing::dynamic_update(&x[0], &x[1], &x[2..])?,
        Op::Gather(dims) => indexing::gather(ty, dims, &x[0], &x[1..])?,
        Op::Scatter { dims, combine } => indexing::scatter(dims, *combine, region, x)?,
        Op::Dot { dims, .. } => contraction::dot(ty, dims, &x[0], &x[1])?,
        Op::Conv { window, .. } => contraction::conv(ty, window, &x[0], &x[1])?,
        Op::SelectAndScatter { window, select } => {
            reduction::select_and_scatter(window, *select, &x[0], &x[1])?
        }
        Op::Reduce { dims, reducer } => {
            return reduction::reduce(results, dims, *reducer, region, x);
        }
        Op::ReduceWindow { window, reducer } => {
            return reduction::windows(results, window, *reducer, region, x);
        }
        Op::Sort(dim) => return ordering::sort(*dim, &regions[0], x),
        Op::TopK(_) => return ordering::top_k(ty, &x[0]),
        Op::Barrier | Op::Constrain(_) | Op::StopGradient | Op::Boundary => return Ok(x.to_vec()),
        Op::Composite(composite) => return by_decomposition(&*composite.definition(), x),
        Op::Custom(custom) => return by_decomposition(&*custom.0, x),
        Op::Manual { .. } | Op::Gradient { .. } | Op::Batched { .. } | Op::Accumulate => {
            return Err(Error::NotLowered(op.name()));
        }
        Op::Collective { .. } | Op::AxisIndex(_) | Op::Remat | Op::While | Op::Case => {
            unreachable!("`step` runs the ops that involve several devices")
        }
    };
    Ok(vec![one])
}

fn by_decomposition(op: &dyn CustomOp, operands: &[Literal]) -> Result<Vec<Literal>> {
    let types: Vec<_> = operands.iter().map(|x| x.ty().clone()).collect();
    run(&op.decompose(&types)?, operands)
}
