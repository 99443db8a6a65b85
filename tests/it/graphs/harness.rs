//! Runs a partitioned program on shards, and compares every replica with one device.

use std::collections::BTreeMap;

use meshloom::backend::{Program, connect};
use meshloom::ir::{DType, Graph, Literal, Op, Scalar, Type};
use meshloom::mesh::{Device, Mesh, MeshShape};
use meshloom::sharding::Sharding;
use meshloom::spmd::{Partitioned, Request, partition};

pub(super) fn mesh(shape: &str) -> Mesh {
    let shape: MeshShape = shape.parse().unwrap();
    Mesh::with_shape((0..shape.size()).map(|id| Device::new("test", id)), shape).unwrap()
}

/// Returns the program, and the outputs of one device.
#[track_caller]
pub(super) fn check(
    backend: &str,
    graph: &Graph,
    request: &Request,
    inputs: &[Literal],
) -> (Partitioned, Vec<Literal>) {
    let context = || {
        format!(
            "{graph}on {}\ninputs {:?}\noutputs {:?}",
            request.mesh, request.inputs, request.outputs
        )
    };
    let program =
        partition(graph, request).unwrap_or_else(|error| panic!("{error}\n{}", context()));
    let demands = request
        .inputs
        .iter()
        .zip(&program.inputs)
        .chain(request.outputs.iter().zip(&program.outputs));
    for (demand, sharding) in demands {
        let met = demand
            .dims
            .iter()
            .zip(&sharding.dims)
            .all(|(pin, axes)| pin.as_ref().is_none_or(|pin| pin == axes));
        assert!(met && sharding.pending.is_empty(), "{sharding:?} does not meet {demand:?}");
    }
    let client = connect(backend, &Default::default()).unwrap();
    let devices = client.devices(request.mesh.size()).unwrap();
    let put = |at: usize, x, sharding| client.put(devices[at], &shard(x, sharding, at)).unwrap();
    let shards =
        |at| inputs.iter().zip(&program.inputs).map(|(x, sharding)| put(at, x, sharding)).collect();
    let got = client
        .compile(&Program::new(program.graph.clone(), devices.clone()))
        .unwrap()
        .run((0..devices.len()).map(shards).collect())
        .unwrap();
    let expected = one_device_answer(graph, inputs, devices.len());
    for (position, outputs) in got.iter().enumerate() {
        for (index, (got, whole)) in outputs.iter().zip(&expected).enumerate() {
            let slack = slack(whole);
            for (got, place) in client.get(got).unwrap().scalars().zip(places(
                whole,
                &program.outputs[index],
                position,
            )) {
                let Some(want) = place.map(|place| whole.get(place)) else { continue };
                let same = got == want
                    || (got.float() - want.float()).abs() < slack
                    || (got.float().is_nan() && want.float().is_nan());
                assert!(
                    same,
                    "output {index} on device {position} has {got}, not {want}\n{}\n{}",
                    context(),
                    program.graph
                );
            }
        }
    }
    (program, expected)
}

/// How far an element may be off, because sums are taken in another order.
fn slack(expected: &Literal) -> f64 {
    let relative = match expected.ty().dtype {
        DType::F64 => 1e-9,
        DType::F32 => 1e-4,
        // Two units in the last place: a sum is rounded once, and may fall on either side.
        DType::F16 => 2f64.powi(-9),
        DType::BF16 => 2f64.powi(-6),
        _ => 0.0,
    };
    let finite = expected.to_f64s().into_iter().filter(|x| x.is_finite());
    relative * finite.fold(1.0, |most, x| x.abs().max(most))
}

/// Interprets `graph`. A manual region is run by its definition, on the shards of `devices`.
fn one_device_answer(graph: &Graph, inputs: &[Literal], devices: usize) -> Vec<Literal> {
    let mut values: BTreeMap<_, _> = graph.inputs().iter().copied().zip(inputs.to_vec()).collect();
    for node in graph.nodes() {
        let operands: Vec<_> = node.operands.iter().map(|value| values[value].clone()).collect();
        let results = match &node.op {
            Op::Manual { inputs, outputs } => {
                let shards_of = |position| {
                    let pairs = operands.iter().zip(inputs);
                    pairs.map(|(x, sharding)| shard(x, sharding, position)).collect()
                };
                let shards = (0..devices).map(shards_of).collect();
                let shards = meshloom_eval::run_on_devices(&node.regions[0], shards).unwrap();
                let assembled = |(index, &result)| {
                    let parts = shards.iter().map(|results: &Vec<Literal>| &results[index]);
                    assemble(graph.ty(result), &outputs[index], parts)
                };
                node.results.iter().enumerate().map(assembled).collect()
            }
            op => meshloom_eval::op(op, &node.regions, &operands).unwrap(),
        };
        values.extend(node.results.iter().copied().zip(results));
    }
    graph.outputs().iter().map(|value| values[value].clone()).collect()
}

/// The tensor whose shards are `parts`, by position.
fn assemble<'a>(
    ty: &Type,
    sharding: &Sharding,
    parts: impl Iterator<Item = &'a Literal>,
) -> Literal {
    let blank = Literal::zeros(ty.clone());
    let mut elements = vec![Scalar::Int(0); ty.elements()];
    for (position, part) in parts.enumerate() {
        for (place, element) in places(&blank, sharding, position).into_iter().zip(part.scalars()) {
            elements[place.expect("a manual region has no padding")] = element;
        }
    }
    Literal::from_fn(ty.clone(), |place| elements[place])
}

/// Padding holds NaN, or a large integer.
fn shard(whole: &Literal, sharding: &Sharding, position: usize) -> Literal {
    let ty = whole.ty().with_shape(sharding.padded_shape(&whole.ty().shape));
    let poison = if ty.dtype.is_float() { Scalar::Float(f64::NAN) } else { Scalar::Int(99_999) };
    let places = places(whole, sharding, position);
    Literal::from_fn(ty, |at| places[at].map_or(poison, |place| whole.get(place)))
}

/// For each element of a padded shard, its place in the whole tensor.
fn places(whole: &Literal, sharding: &Sharding, position: usize) -> Vec<Option<usize>> {
    let shape = &whole.ty().shape;
    let dims =
        sharding.region(shape, position).into_iter().zip(sharding.padded_shape(shape)).zip(shape);
    dims.fold(vec![Some(0)], |outer, ((range, block), size)| {
        let inner = (range.start..range.start + block).map(|at| range.contains(&at).then_some(at));
        outer
            .iter()
            .flat_map(|&outer| inner.clone().map(move |at| Some(outer? * size + at?)))
            .collect()
    })
}
