//! Random graphs, meshes and annotations.

use meshloom_spmd::{Freedom, Request};

use crate::generate::Generator;
use crate::harness::{check, mesh};

const MESHES: [&str; 9] = ["2", "3", "4", "5", "2,2", "3,2", "6", "2,1,4", "2,2,2"];

/// `MESHLOOM_SEEDS` asks for a longer run.
fn seeds(default: u64) -> std::ops::Range<u64> {
    0..std::env::var("MESHLOOM_SEEDS").map_or(default, |count| count.parse().unwrap())
}

fn check_seed(seed: u64, ops: usize, prepare: impl Fn(&mut Generator) -> meshloom_ir::Graph) {
    println!("seed {seed}");
    let mut generator = Generator::new(seed, mesh(MESHES[seed as usize % MESHES.len()]));
    (0..ops).for_each(|_| generator.add_op());
    let graph = prepare(&mut generator);
    let mut request = Request::new(&graph, generator.mesh.clone());
    for constraint in request.inputs.iter_mut().chain(&mut request.outputs) {
        *constraint = generator.constraint(constraint.dims.len());
    }
    // A high price on memory makes the search split whatever it can.
    if seed.is_multiple_of(3) {
        request.freedom = Freedom::Search { memory_price: 1.0 };
    }
    // With slow devices and fast links, even these small ops are worth sharing out.
    if seed.is_multiple_of(2) {
        request.target.memory_bandwidth = 1e3;
    }
    check(&graph, &request, &generator.inputs);
}

#[test]
fn single_ops_give_the_one_device_answer() {
    seeds(700).for_each(|seed| check_seed(seed, 1, Generator::forward));
}

#[test]
fn graphs_give_the_one_device_answer() {
    seeds(150).for_each(|seed| check_seed(seed, 7, Generator::forward));
}
