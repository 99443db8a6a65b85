//! Sums that devices hold in parts.

use meshloom::nn::{Linear, clip_by_norm, global_max_norm, global_norm};
use meshloom::prelude::*;

use crate::support::*;

#[test]
fn ops_apply_to_the_total_and_not_to_each_addend() {
    assert_values(&(iota([8]).mark_sharding(&start("x=4"), spec!["x"]).sum(..) + 3), [31]);
    let mesh = start("x=2");
    let rows = floats([5, -1, -5, 2]).reshape([2, 2]).mark_sharding(&mesh, spec!["x", _]);
    assert_values(&rows.sum(0).max(0), [1]);
    assert_values(&rows.sum(0).relu(), [0, 1]);
    assert_values(&rows.sum(0).abs(), [0, 1]);
    assert_values(&(&rows * 0.9).sum(0).cast(DType::I32), [0, 0]);
    let layer = Linear::transposed(rows, Some(floats([10, 20])));
    assert_values(&layer.forward(&floats([1, 1]).mark_sharding(&mesh, spec!["x"])), [10, 21]);
}

#[test]
fn a_sum_over_two_axes_is_reduced_over_both() {
    let mesh = start("d=2,f=2");
    let rows = |tensor: Tensor| tensor.mark_sharding(&mesh, spec![("d", "f"), _]);
    let x = rows(Tensor::iota(DType::F32, [8, 4], 0) + 1);
    let g = rows(Tensor::ones([8, 4]));
    assert_values(&x.contract(0, &g, 0).mark_sharding(&mesh, spec!["f", _]), [36; 16]);
}

#[test]
fn partial_results_are_not_rounded_to_bf16() {
    let mesh = start("x=2");
    let [a, b] = [[256, 1, -256, 0], [1; 4]]
        .map(|x| floats(x).mark_sharding(&mesh, spec!["x"]).cast(DType::BF16));
    assert_values(&a.matmul(&b), [1]);
}

#[test]
fn a_norm_counts_replicas_once_on_any_mesh() {
    let split = floats([2; 4]).mark_sharding(&start("t=4"), spec!["t"]);
    for other in [mesh("t=4"), line(&[5, 4])] {
        let gradients = (split.clone(), floats([3]).mark_sharding(&other, spec![_]));
        assert_values(&global_norm(&gradients), [5]);
        assert_values(&clip_by_norm(&gradients, &global_norm(&gradients), 1.0).1, [0.6]);
        assert_values(&clip_by_norm(&gradients, &global_max_norm(&gradients), 1.5).0, [1; 4]);
        assert_values(&clip_by_norm(&gradients, &global_norm(&gradients), 9.0).1, [3]);
    }
}

#[test]
fn a_weighted_mean_divides_global_sums() {
    let batch = floats([1, 1, 3, 3]).mark_sharding(&start("d=2"), spec!["d"]);
    let weighted =
        |scale: &Tensor, batch: &Tensor| ((scale * batch * batch).sum(..), batch.sum(..));
    let (loss, gradient) = value_and_grad_batched(&Tensor::scalar(1f32), &batch, weighted);
    assert_values(&loss, [2.5]);
    assert_values(&gradient, [2.5]);
}
