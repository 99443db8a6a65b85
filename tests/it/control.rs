//! Loops, branches and per-device code.

use meshloom::prelude::*;

use crate::support::*;

#[test]
fn a_scan_over_layers_equals_the_unrolled_loop() {
    let mesh = start("data=2,tensor=3");
    let rng = &mut Rng::new(0);
    let weights = rng.normal([4, 5, 5], 0.5).mark_sharding(&mesh, spec![_, _, "tensor"]);
    let model = (
        weights,
        rng.normal([3, 5], 1.0).mark_sharding(&mesh, spec!["data", _]),
        rng.normal([5], 1.0),
    );
    let layer = |x: &Tensor, weight: &Tensor, bias: &Tensor| (x.matmul(weight) + bias).tanh();
    let scanned = value_and_grad(&model, |(weights, x, bias)| {
        let (last, means) =
            scan(x, weights, |x, weight| (remat(|| layer(x, weight, bias)), x.mean(..)));
        last.sum(..) + (means * iota([4])).sum(..)
    });
    let unrolled = value_and_grad(&model, |(weights, x, bias)| {
        let step = |(x, total): (Tensor, Tensor), i| {
            (layer(&x, &weights.slice(0, i..i + 1).squeeze(0), bias), total + x.mean(..) * i)
        };
        let (last, total) = (0..4).fold((x.clone(), Tensor::zeros([])), step);
        last.sum(..) + total
    });
    for (found, expected) in scanned.tensors().into_iter().zip(unrolled.tensors()) {
        assert_close(&values(found), &values(expected), 1e-5);
    }
    assert_says(
        scan(&iota([2]), &iota([3]), |x, _| (x.sum(..), ())).0.check(),
        &["must keep its types"],
    );
}

#[test]
fn one_program_takes_either_branch_with_its_gradient() {
    let mesh = start("x=2");
    let function = compile(|x: &Tensor| {
        value_and_grad(x, |x| {
            cond(&x.sum(..).gt(0), || x.square().sum(..), || (x * x.stop_gradient()).sum(..))
        })
    });
    for (sign, slope) in [(1, 2), (-1, -1)] {
        let (value, gradient) = function
            .call(&floats([sign, 2 * sign, 3 * sign]).mark_sharding(&mesh, spec!["x"]))
            .unwrap();
        assert_values(&value, [14]);
        assert_values(&gradient, [slope, 2 * slope, 3 * slope]);
    }
    assert_eq!(function.traces(), 1);
}

#[test]
fn manual_regions_see_shards_and_exchange_them() {
    let mesh = start("x=2,y=2");
    let x = iota([4, 2]).mark_sharding(&mesh, spec!["x", _]);
    let joins = [
        spec![_, _],
        spec!["x", _],
        spec![_, _],
        spec![_, "x"],
        spec!["x", _],
        spec![("x", "y")],
        spec![_, _],
    ];
    let results = shard_map(&mesh, &x, &[spec!["x", _]], &joins, |peers, own| {
        assert_eq!(own.shape(), [2, 2]);
        let swapped = peers.permute(own, "x", &[(0, 1), (1, 0)]);
        let index = peers.index("x,y").unsqueeze(0);
        let gathered = peers.all_gather(own, "x", 0);
        let crossed = peers.all_to_all(own, "x", 1, 0);
        [
            peers.sum(own, "x"),
            swapped,
            gathered,
            crossed,
            peers.reduce_scatter(own, "x", 0),
            index,
            peers.max(own, "x"),
        ]
    });
    let all = vec![0, 1, 2, 3, 4, 5, 6, 7];
    let expected = [
        vec![4, 6, 8, 10],
        vec![4, 5, 6, 7, 0, 1, 2, 3],
        all.clone(),
        all,
        vec![4, 6, 8, 10],
        vec![0, 1, 2, 3],
        vec![4, 5, 6, 7],
    ];
    results.iter().zip(expected).for_each(|(found, expected)| assert_values(found, expected));
    assert_says(
        shard_map(&mesh, &iota([3]), &[spec!["x"]], &[spec!["x"]], |_, own| -own).check(),
        &["evenly"],
    );
}

#[test]
fn gradients_pass_through_manual_regions() {
    let mesh = start("x=2,y=2");
    let model = [iota([4, 4]) / 10, iota([4, 2]) / 7, floats([1, 2])];
    let by_hand = value_and_grad(&model, |[x, w, scale]| {
        let y = shard_map(
            &mesh,
            &[x.clone(), w.clone()],
            &[spec!["x", "y"], spec!["y", _]],
            &[spec!["x", _]],
            |peers, [x, w]| {
                let parts = peers.reduce_scatter(&x.matmul(w), "y", 1);
                peers.all_gather(&parts, "y", 1) * scale + peers.sum(&x.sum(..), "x,y")
            },
        );
        y.sin().sum(..)
    });
    let plain =
        value_and_grad(&model, |[x, w, scale]| (x.matmul(w) * scale + x.sum(..)).sin().sum(..));
    for (found, expected) in by_hand.tensors().into_iter().zip(plain.tensors()) {
        assert_close(&values(found), &values(expected), 1e-4);
    }
}
