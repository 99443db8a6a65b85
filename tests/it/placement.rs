//! Putting tensors on devices, and the order of those.

use meshloom::nn::{AdamW, Linear};
use meshloom::prelude::*;
use meshloom::train::data::Prefetch;

use crate::support::*;

#[test]
fn the_same_devices_in_another_order_go_together() {
    start("x=4");
    let plain = line(&[0, 1, 2, 3]);
    let mixed = line(&[2, 0, 3, 1]);
    let [a, b] = [&plain, &mixed].map(|mesh| iota([8]).mark_sharding(mesh, spec![_]));
    (a.clone(), b.clone()).wait().unwrap();
    let moves = || [Metric::TransferToDeviceTime, Metric::TransferBetweenDevicesTime].map(count);
    let before = moves();
    assert_values(&(a + b), (0..16).step_by(2));
    assert_eq!(moves(), before);

    let [a, b] = [&plain, &mixed].map(|mesh| iota([8]).mark_sharding(mesh, spec!["x"]));
    let held: Vec<_> = b.local_shards().unwrap().iter().map(|shard| shard.data.to_f64s()).collect();
    assert_eq!(held, [[2., 3.], [6., 7.], [0., 1.], [4., 5.]]);
    assert_values(&(&a + &b), (0..16).step_by(2));
    assert_values(&(&b + &a), (0..16).step_by(2));
    let lazily =
        (&a * 2).mark_sharding(&plain, spec!["x"]) + (&a * 3).mark_sharding(&mixed, spec!["x"]);
    assert_values(&lazily, (0..40).step_by(5));
}

#[test]
fn marking_and_clearing_leave_the_original() {
    let mesh = start("x=2,y=2");
    let rows = iota([3, 4]).mark_sharding(&mesh, spec!["x", _]);
    rows.wait().unwrap();
    let columns = rows.mark_sharding(&mesh, spec![_, ("y", "x")]);
    let whole = rows.clear_sharding();
    let back = columns.reshard(&rows.placement().unwrap());
    for (tensor, spec) in [
        (rows, spec!["x", _]),
        (columns, spec![_, ("y", "x")]),
        (whole, spec![_, _]),
        (back, spec!["x", _]),
    ] {
        assert_values(&tensor, 0..12);
        assert_eq!(tensor.placement().unwrap().spec(), spec);
    }
}

#[test]
fn a_layout_names_what_does_not_fit() {
    let mesh = start("fsdp=2,tensor=2");
    let layers = vec![Linear::new(&mut Rng::new(0), 6, 4)];
    let sharded =
        layers.shard(&mesh, &Layout::new().fsdp("fsdp").rule("*.bias", spec!["tensor"])).unwrap();
    let specs: Vec<_> =
        sharded.tensors().iter().map(|tensor| tensor.placement().unwrap().spec()).collect();
    assert_eq!(specs, [spec![_, "fsdp"], spec!["tensor"]]);
    assert_eq!(count(Metric::TransferToDeviceTime), 0);

    let with = |pattern, spec| layers.shard(&mesh, &Layout::new().rule(pattern, spec));
    assert_says(with("*.wieght", spec![_, _]), &["matches no tensor", "`*.weight`"]);
    assert_says(with("*.weight", spec!["tensor"]), &["`0.weight` is f32[4,6]", "rank 2"]);
    assert_says(with("**weight", spec!["tensr", _]), &["`0.weight`", "did you mean `tensor`"]);
    let tied = [layers[0].weight.clone(), layers[0].weight.clone()];
    assert_says(
        tied.shard(&mesh, &Layout::new().rule("1", spec!["tensor", _])),
        &["`0` and `1` are one tensor"],
    );
}

#[test]
fn state_keeps_its_layout_through_steps() {
    let mesh = start("f=2,t=2");
    let weight = iota([4, 4]).mark_sharding(&mesh, spec!["f", "t"]);
    let cache = Tensor::zeros([3, 4]).mark_sharding(&mesh, spec![_, "t"]);
    let mut state = (AdamW::new(&weight, 0.1), weight, cache);
    let step =
        compile_mut(|(adam, weight, cache): &mut (AdamW<Tensor>, Tensor, Tensor), x: &Tensor| {
            let (_, gradient) = value_and_grad(weight, |weight| x.matmul(weight).sum(..));
            *cache = cache.update_at(0, &adam.steps, &x.slice(0, 0..1));
            adam.update(weight, &gradient);
            gradient
        });
    for _ in 0..3 {
        let gradient = step.call(&mut state, &Tensor::ones([2, 4])).unwrap();
        assert_values(&gradient, [2; 16]);
        for tensor in [&gradient, &state.0.first, &state.0.second, &state.1] {
            assert_eq!(tensor.placement().unwrap().spec(), spec!["f", "t"]);
        }
    }
    assert_eq!((state.2.placement().unwrap().spec(), step.traces()), (spec![_, "t"], 1));
    assert_values(&state.2, [1; 12]);
}

#[test]
fn zero1_halves_the_moments_and_changes_no_value() {
    let mesh = start("data=2");
    let run = |zero1: bool| {
        let layer = Linear::new(&mut Rng::new(0), 6, 8).shard(&mesh, &Layout::new()).unwrap();
        let adam = AdamW::new(&layer, 0.1);
        let mut state = (if zero1 { adam.zero1(&mesh, "data") } else { adam }, layer);
        let step = compile_mut(|(adam, layer): &mut (AdamW<Linear>, Linear), x: &Tensor| {
            let (_, gradients) = value_and_grad(layer, |layer| layer.forward(x).square().mean(..));
            adam.update(layer, &gradients);
        });
        (0..3).for_each(|_| {
            step.call(&mut state, &iota([4, 6]).mark_sharding(&mesh, spec!["data", _])).unwrap()
        });
        let moments = [state.0.first.tensors(), state.0.second.tensors()].concat();
        let bytes = [0, 1].map(|device| {
            moments.iter().map(|t| t.array().unwrap().buffers()[device].ty().bytes()).sum::<usize>()
        });
        assert!(state.1.weight.placement().unwrap().sharding().is_replicated());
        (bytes, values(&state.1.weight))
    };
    let plain = run(false);
    let split = run(true);
    assert_eq!((plain.0, split.0), ([2 * 56 * 4; 2], [56 * 4; 2]));
    assert_close(&split.1, &plain.1, 1e-5);
}

#[test]
fn the_loader_hands_over_batches_that_are_already_placed() {
    let mesh = start("data=2");
    let loader = |spec| {
        Prefetch::new((0..5).map(|n| floats([n; 4])), &mesh, Layout::new().rule("**", spec), 2)
            .unwrap()
    };
    let batches: Vec<_> = loader(spec!["data"]).map(Result::unwrap).collect();
    assert_eq!((batches.len(), count(Metric::TransferToDeviceTime)), (5, 10));
    for (n, batch) in (0..).zip(&batches) {
        assert_values(batch, [n; 4]);
        assert_eq!(batch.placement().unwrap().spec(), spec!["data"]);
    }
    assert_eq!(count(Metric::TransferToDeviceTime), 10);
    assert_says(loader(spec!["data", _]).next().unwrap(), &["rank 2"]);
}
