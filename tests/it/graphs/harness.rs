//! Runs a partitioned program on shards, and compares every replica with one device.

use meshloom::backend::{Program, connect};
use meshloom::ir::{Graph, Literal, Scalar};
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
    let expected = meshloom_eval::run(graph, inputs).unwrap();
    for (position, outputs) in got.iter().enumerate() {
        for (index, (got, whole)) in outputs.iter().zip(&expected).enumerate() {
            let scale = whole
                .to_f64s()
                .iter()
                .filter(|x| x.is_finite())
                .fold(1.0, |most, x| x.abs().max(most));
            let slack = scale * if whole.ty().dtype.bytes() == 8 { 1e-9 } else { 1e-4 };
            for (got, place) in client.get(got).unwrap().scalars().zip(places(
                whole,
                &program.outputs[index],
                position,
            )) {
                let Some(want) = place.map(|place| whole.get(place)) else { continue };
                let same = got == want
                    || (got.float() - want.float()).abs() <= slack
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
