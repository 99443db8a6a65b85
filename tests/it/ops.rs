//! What the tensor methods compute, and that sharding does not change it.

use meshloom::prelude::*;
use meshloom::tensor::Convolution;

use crate::support::*;

#[test]
fn methods_follow_numpy() {
    start("x=1");
    let x = iota([2, 3]);
    assert_values(&(1.0 - &x * iota([2, 1]) + iota([3])), [1, 2, 3, -2, -2, -2]);
    assert_values(&x.transpose(0, -1).flip(0), [2, 5, 1, 4, 0, 3]);
    assert_values(&iota([7]).slice_by(0, 1..7, 4), [1, 5]);
    assert_values(&x.cumsum(1), [0, 1, 3, 3, 7, 12]);
    assert_values(&x.take(1, &ints([2, 0])), [2, 0, 5, 3]);
    assert_values(&x.take_along(1, &ints([2, 0]).unsqueeze(1)), [2, 3]);
    assert_values(&x.put_add(1, &ints([0, 0, 9]), &x), [1, 1, 2, 10, 4, 5]);
    assert_values(&x.slice_at(1, &Tensor::scalar(1i64 << 32), 2), [1, 2, 4, 5]);
    assert_values(&ints([1, 0]).one_hot(2), [0, 1, 1, 0]);
    assert_values(&floats([3.0, f64::NAN, 1.0, 3.0]).sort(0).1, [2, 0, 3, 1]);
    assert_values(&floats([3, 9, 1, 4]).top_k(2).1, [1, 3]);
    assert_values(&x.einsum("ij,ik->kj", &iota([2, 2])), [6, 8, 10, 9, 13, 17]);
    assert_values(&iota([2, 1, 2]).matmul(&iota([1, 2, 2])), [2, 3, 6, 11]);
    assert_values(&floats([1, 1]).matmul(&iota([2, 2, 1])), [1, 5]);
    assert_values(&x.clamp(1, 4).pow(2), [1, 1, 4, 9, 16, 16]);
    assert_values(&Tensor::zeros([2, 4]).cross_entropy(&ints([3, -100])), [4f64.ln(), 0.0]);
    assert_values(&Tensor::zeros([4]).log_softmax(0), [-(4f64.ln()); 4]);
    let image = iota([1, 3, 3, 1]);
    assert_values(&image.max_pool(2, 2, 1), [0, 2, 6, 8]);
    assert_values(&image.mean_pool(2, 1, 0), [2, 3, 5, 6]);
    assert_values(&image.conv(&iota([1, 1, 2, 2]), Convolution::new(1, 0)), [19, 25, 37, 43]);
}

#[test]
fn wrong_arguments_are_errors_at_the_callers_line() {
    let mesh = start("x=2");
    let x = iota([2, 3]);
    let scalar = Tensor::ones([]);
    let ids = ints([0]);
    let wrong = [
        x.sum(2),
        x.sum([0, 0]),
        x.squeeze(0),
        x.permute([0]),
        x.slice(1, 2..4),
        x.slice_by(0, 0..1, 0),
        x.broadcast_to([3]),
        x.matmul(&x),
        scalar.matmul(&x),
        x.einsum("ij,jk", &x),
        x.einsum("ab,cd->é", &x),
        x.contract(0, &x, [0, 1]),
        x.take(0, &x),
        scalar.take(0, &ids),
        x.take_along(1, &ids),
        x.put(0, &ids, &iota([5])),
        x.update_at(0, &ids, &x),
        x.top_k(4).0,
        scalar.top_k(1).0,
        scalar.sort(0).0,
        x.conv(&scalar, Convolution::new(1, 0)),
        x.conv(&iota([1, 3, 2]), Convolution::new(0, 0)),
        iota([1, 4, 1]).max_pool(2, 0, 0),
        x.cross_entropy(&ids),
        scalar.cross_entropy(&ids),
        x.attention(&x, &x, &ids, 1.0),
        x.rms_norm(&x, 0.1),
        ids.exp(),
        &ids * 0.5,
        &ids + &scalar,
        ids.mean(0),
        ids.softmax(0),
        x.bitcast(DType::F64),
        Tensor::concat(&[&x, &scalar], 0),
        Tensor::concat(&[] as &[Tensor], 0),
        Tensor::new([2], &[1]),
        Tensor::zeros([1 << 40]),
        x.mark_sharding(&mesh, spec!["x"]),
        x.mark_sharding(&mesh, spec!["y", _]),
        x.select(&x, 0),
        x.reshape([usize::MAX, 9]),
    ];
    for (index, tensor) in wrong.iter().enumerate() {
        let message = tensor
            .relu()
            .sum(..)
            .item::<f32>()
            .map_or_else(|error| error.to_string(), |_| "no error".into());
        assert!(message.contains("it/ops.rs:"), "case {index}: {message}");
    }
    assert_says(x.item::<f32>(), &["f32[2,3] is not a single element"]);
    assert_says(ids.to_vec::<f32>(), &["cannot read i32[1] as f32"]);
}

#[test]
fn every_family_and_its_gradient_survive_uneven_splits_beside_an_idle_axis() {
    let families: [fn(&Tensor) -> Tensor; 10] = [
        |x| x.softmax(1) * x.log_softmax(0).cumsum(1),
        |x| x.einsum("abc,adc->bda", &x.gelu()),
        |x| x.pad(1, 2, 1, 3).flip([0, 1]).slice_by(1, 1..9, 2),
        |x| {
            x.take(1, &ints([6, 0, 0, 3])).put_add(
                0,
                &ints([2, 2]),
                &x.slice(1, 0..4).slice(0, 0..2),
            )
        },
        |x| x.sort(1).0 + x.transpose(1, 2).top_k(7).0.transpose(1, 2),
        |x| x.max_pool(3, 2, 1) + x.mean_pool(3, 2, 1),
        |x| x.max(1) + x.product(1) + x.min([0, 1]),
        |x| x.layer_norm(&x.mean([0, 1]), &iota([4]), 1e-3).cross_entropy(&x.argmax(-1)),
        |x| x.update_at(1, &Tensor::scalar(3), &x.slice_at(1, &Tensor::scalar(1), 3).square()),
        |x| {
            let mut settings = Convolution::new(2, 2);
            (settings.dilation, settings.groups) = (2, 2);
            x.conv(&x.reshape([14, 2, 3]), settings)
        },
    ];
    for family in families {
        assert_as_on_one_device("a=2,idle=2,b=3", |mesh| {
            let x = Rng::new(5).normal([3, 7, 4], 0.7).mark_sharding(mesh, spec!["a", "b", _]);
            value_and_grad(&x, |x| (family(x) + 0.3).sin().mean(..))
        });
    }
}

#[test]
fn a_pool_with_a_huge_stride_and_padding_needs_no_memory_for_them() {
    // The windows are at -(2^30 - 1) and at 2^30, so both hold only padding.
    let pooled = Tensor::ones([1, 2, 2, 1]).max_pool(1, i32::MAX as usize, (1 << 30) - 1);
    assert_eq!(pooled.shape(), [1, 2, 2, 1]);
    assert_eq!(pooled.to_literal().unwrap().to_f64s(), [f64::NEG_INFINITY; 4]);
}
