//! Reshapes of split tensors.

use meshloom::nn::Linear;
use meshloom::prelude::*;

use crate::support::*;

#[test]
fn flattening_uneven_rows_moves_them() {
    let mesh = start("x=4");
    let x = iota([6, 10]).mark_sharding(&mesh, spec!["x", _]);
    let flat = |x: &Tensor| x.reshape([60]).mark_sharding(&mesh, spec!["x"]);
    assert_values(&flat(&x), 0..60);
    assert_values(&flat(&x).reshape([6, 10]).mark_sharding(&mesh, spec!["x", _]), 0..60);
    assert_values(&value_and_grad(&x, |x| (flat(x) * iota([60])).sum(..)).1, 0..60);
}

#[test]
fn merging_and_splitting_dimensions_keeps_the_elements() {
    let mesh = start("x=2");
    assert_values(&iota([2, 4, 3]).mark_sharding(&mesh, spec![_, "x", _]).reshape([4, 6]), 0..24);
    let x = iota([2, 8, 3]).mark_sharding(&start("c=2,t=2"), spec![_, ("c", "t"), _]);
    assert_values(&(x.reshape([16, 3]) + 1).reshape([2, 8, 3]), 1..49);
    assert_values(&value_and_grad(&x, |x| (x.reshape([16, 3]) * iota([16, 3])).sum(..)).1, 0..48);
}

#[test]
fn more_devices_than_key_heads_share_them() {
    assert_as_on_one_device("t=4", |mesh| {
        let rng = &mut Rng::new(1);
        let weights =
            [64, 16, 16].map(|rows| rng.normal([rows, 64], 0.1).mark_sharding(mesh, spec!["t", _]));
        let x = rng.normal([2, 5, 64], 1.0);
        value_and_grad(&weights, |weights| {
            let [q, k, v] =
                weights.each_ref().map(|w| x.contract(-1, w, 1).reshape([2, 5, w.dim(0) / 8, 8]));
            q.attention(&k, &v, &(Tensor::arange(5) + 1), 0.35).square().mean(..)
        })
    });
}

#[test]
fn microbatches_of_each_devices_own_rows_need_no_exchange() {
    let x = iota([8, 16]).mark_sharding(&start("d=4"), spec!["d", _]);
    let cut = compile(|x: &Tensor| {
        [0, 1].map(|part| x.reshape([4, 2, 16]).slice(1, part..part + 1).squeeze(1))
    });
    assert_eq!(collectives(&per_device(&cut.computation(&x).unwrap())), []);
    for (part, microbatch) in (0..).zip(cut.call(&x).unwrap()) {
        assert_values(&microbatch.slice(1, 0..1), [0, 32, 64, 96].map(|first| first + 16 * part));
        assert_eq!(microbatch.placement().unwrap().spec(), spec!["d", _]);
    }
}

#[test]
fn a_linear_layer_keeps_batch_and_sequence_splits() {
    let x = Tensor::ones([4, 8, 16]).mark_sharding(&start("d=2,s=2"), spec!["d", "s", _]);
    let input = (Linear::from_weights(Tensor::ones([3, 16]), None), x);
    let forward = compile(|(layer, x): &(Linear, Tensor)| layer.forward(x));
    assert_eq!(collectives(&per_device(&forward.computation(&input).unwrap())), []);
    let y = forward.call(&input).unwrap();
    assert_eq!(y.placement().unwrap().spec(), spec!["d", "s", _]);
    assert_values(&y, [16; 96]);
}

#[test]
fn a_reshard_never_makes_a_whole_copy() {
    let mesh = start("x=4,y=2");
    let x = iota([8, 8, 8]).mark_sharding(&mesh, spec!["y", _, "x"]);
    let reshard = compile(move |x: &Tensor| x.mark_sharding(&mesh, spec![_, ("x", "y"), _]));
    assert!(largest_tensor_bytes(&per_device(&reshard.computation(&x).unwrap())) <= 4 * 256);
    assert_values(&reshard.call(&x).unwrap(), 0..512);
}
