//! Runs a partitioned program on shards, and compares every replica with one device.

use meshloom_ir::{Graph, Literal, Scalar};
use meshloom_mesh::{Device, Mesh, MeshShape};
use meshloom_sharding::Sharding;
use meshloom_spmd::{Partitioned, Request, partition};

pub(crate) fn mesh(shape: &str) -> Mesh {
    let shape: MeshShape = shape.parse().unwrap();
    Mesh::with_shape((0..shape.size()).map(|id| Device::new("test", id)), shape).unwrap()
}

/// Returns the program, and the outputs of one device.
#[track_caller]
pub(crate) fn check(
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
    let shards =
        |position| inputs.iter().zip(&program.inputs).map(|(x, s)| shard(x, s, position)).collect();
    let got = meshloom_eval::run_on_devices(
        &program.graph,
        (0..request.mesh.size()).map(shards).collect(),
    )
    .unwrap();
    let expected = meshloom_eval::run(graph, inputs).unwrap();
    for (position, outputs) in got.iter().enumerate() {
        for (index, (got, whole)) in outputs.iter().zip(&expected).enumerate() {
            let scale = whole
                .to_f64s()
                .iter()
                .filter(|x| x.is_finite())
                .fold(1.0, |most, x| x.abs().max(most));
            let slack = scale * if whole.ty().dtype.bytes() == 8 { 1e-9 } else { 1e-5 };
            for (got, place) in got.scalars().zip(places(whole, &program.outputs[index], position))
            {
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
