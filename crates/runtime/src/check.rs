//! Comparing a program's results with the interpreter's.

use meshloom_ir::{DType, Graph, Literal, Op, Value};

use crate::{Array, Computation, DataSource, Debugging, Error, Result, Runtime, indices};

/// Fails if an index is out of range, or if any replica of an output differs, and then names the
/// first op that does.
pub(crate) fn against_reference(
    runtime: &Runtime,
    computation: &Computation,
    inputs: &[Array],
    outputs: &[Array],
) -> Result<()> {
    let graph = meshloom_ir::simplify(&meshloom_autodiff::expand(&computation.graph)?)?;
    let data = inputs.iter().map(Array::to_literal).collect::<Result<Vec<_>>>()?;
    indices::check(&computation.graph, &data)?;
    // Per-device code has no meaning on one device.
    if graph.any(&|node| matches!(node.op, Op::Manual { .. })) {
        tracing::warn!("a program with a manual region is not checked against the reference");
        return Ok(());
    }
    let Some(of_output) = first_difference(&graph, &data, outputs)? else { return Ok(()) };

    // Returning every value changes what is fused, so this run may not show the fault.
    let all =
        graph.with_outputs(graph.nodes().iter().flat_map(|node| node.results.iter().copied()));
    let mut probe = Computation::new(all.clone(), computation.mesh.clone());
    probe.inputs.clone_from(&computation.inputs);
    let runtime = runtime.with_debugging(Debugging::default());
    let probe = runtime.compile(probe)?;
    let moved =
        inputs.iter().zip(probe.input_placements()).map(|(array, at)| array.to(&runtime, at));
    let values = runtime.run(&probe, moved.collect::<Result<_>>()?)?;
    let (value, difference) = first_difference(&all, &data, &values)?.unwrap_or(of_output);
    let node = graph.producer(value);
    let place = node.map(|node| node.origin.source.clone()).unwrap_or_default();
    Err(Error::Differs {
        place,
        op: node.map_or("an input".into(), |node| node.op.name()),
        difference,
    })
}

fn first_difference(
    graph: &Graph,
    inputs: &[Literal],
    found: &[Array],
) -> Result<Option<(Value, String)>> {
    let expected =
        meshloom_eval::run(graph, inputs).map_err(|error| Error::Argument(error.to_string()))?;
    for ((&value, whole), array) in graph.outputs().iter().zip(&expected).zip(found) {
        let finite = whole.to_f64s().into_iter().filter(|x| x.is_finite());
        let slack = tolerance(whole.ty().dtype) * finite.fold(1.0, |most, x| x.abs().max(most));
        for shard in array.local_shards()? {
            let mut wanted = Literal::zeros(shard.data.ty().clone());
            whole.read(&shard.indices, wanted.bytes_mut())?;
            for (given, right) in shard.data.scalars().zip(wanted.scalars()) {
                let a = given.float();
                let b = right.float();
                if given != right && !((a - b).abs() < slack || a.is_nan() && b.is_nan()) {
                    return Ok(Some((value, format!("{} has {given} for {right}", shard.device))));
                }
            }
        }
    }
    Ok(None)
}

/// Relative to a tensor's largest element, since sums may be taken in any order.
fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-9,
        DType::F32 => 1e-3,
        DType::F16 | DType::BF16 => 5e-2,
        _ => 0.0,
    }
}
