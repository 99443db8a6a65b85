//! What the tensor methods compute, and that sharding does not change it.

use meshloom::nn::{BatchNorm, Conv, Embedding, LayerNorm, Linear, RmsNorm};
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
fn reductions_keep_their_dimensions_when_asked() {
    start("x=1");
    let x = iota([2, 3]);
    assert_values(&(&x - x.mean_keepdim(1)), [-1, 0, 1, -1, 0, 1]);
    assert_values(&(&x - x.max_keepdim(-1)), [-2, -1, 0, -2, -1, 0]);
    assert_values(&(x.sum_keepdim(1) + x.min_keepdim(0)), [3, 4, 5, 12, 13, 14]);
    assert_values(&x.take_along(1, &x.argmax_keepdim(1)), [2, 5]);
    assert_eq!((&x + 1).product_keepdim(..).to_string(), "f32[1,1]\n[[720.0]]");
}

#[test]
fn the_variance_survives_a_large_mean() {
    start("x=1");
    let x = floats([1, 2, 6, 0, 0, 3]).reshape([2, 3]) + 10_000;
    assert_values(&x.var(1, 1), [7, 3]);
    assert_values(&(x.var_keepdim(1, 0) * floats([3, 6])), [14, 28, 6, 12]);
    assert_values(&x.var(.., 0), [26.0 / 6.0]);
    assert_values(&value_and_grad(&x, |x| x.var(1, 1).sum(0)).1, [-2, -1, 3, -1, -1, 2]);
}

#[test]
fn tensors_split_fill_and_infer_a_size() {
    start("x=1");
    let x = iota([2, 4]);
    let [left, right] = x.chunk(-1);
    assert_eq!(flat(&[left, right]), [0., 1., 4., 5., 2., 3., 6., 7.]);
    assert_eq!(flat(&x.split(1, &[1, 0, 3])), [0., 4., 1., 2., 3., 5., 6., 7.]);
    assert_values(&x.reshape([Tensor::INFER, 2]).sum(1), [1, 5, 9, 13]);
    assert_values(&Tensor::stack(&[iota([2]), floats([7, 8])], -1), [0, 7, 1, 8]);

    let mask = ints([0, 1, 0, 1]).ne(0);
    assert_values(&x.masked_fill(&mask, -1), [0, -1, 2, -1, 4, -1, 6, -1]);
    let (_, gradient) = value_and_grad(&x, |x| x.masked_fill(&mask, 9).sum(..));
    assert_values(&gradient, [1, 0, 1, 0, 1, 0, 1, 0]);
}

#[test]
fn a_literal_on_the_left_needs_no_type() {
    start("x=1");
    assert_values(&(1 - ints([0, 1, 5])).abs(), [1, 0, 4]);
    assert_values(&(6 / &floats([4])).square(), [2.25]);
    assert_values(&(0.5 * floats([4])).square(), [4]);
}

#[test]
fn an_ellipsis_stands_for_dimensions_that_broadcast() {
    start("x=1");
    let x = iota([2, 1, 2, 3]);
    let y = iota([4, 3, 2]);
    assert_eq!(values(&x.einsum("...ij,...jk->...ik", &y)), values(&x.matmul(&y)));
    assert_values(&iota([3, 2]).einsum("i...,i->...", &iota([3])), [10, 13]);
    assert_values(&iota([2, 2]).einsum("...i,j->j...i", &floats([1, 2])), [0, 1, 2, 3, 0, 2, 4, 6]);
    assert_values(&iota([3]).einsum("...i,...i->...", &iota([3])), [5]);
    assert_values(&iota([2, 2]).einsum("...,...->", &iota([2, 2])), [14]);
}

#[test]
fn layers_compute_with_given_weights() {
    start("x=1");
    let conv = Conv::from_weights(iota([2, 1, 2]), Some(floats([10, 20])), Convolution::new(1, 0));
    assert_values(&conv.forward(&iota([1, 3, 1])), [11, 23, 12, 28]);
    let conv = Conv::square(&mut Rng::new(0), 1, 2, 1, 1).with_bias();
    let (_, gradients) = value_and_grad(&conv, |conv| conv.forward(&iota([1, 2, 3, 1])).sum(..));
    assert_values(&gradients.bias.unwrap(), [6, 6]);

    assert_values(&Embedding::from_weights(iota([3, 2])).forward(&ints([2])), [4, 5]);
    let scale = floats([2, 3]);
    let shift = floats([10, 20]);
    let norm = LayerNorm::from_weights(scale.clone(), shift.clone(), 0.0);
    assert_values(&norm.forward(&floats([0, 4])), [8, 23]);
    assert_values(&RmsNorm::from_weights(scale.clone(), 0.0).forward(&floats([-5, 5])), [-2, 3]);
    assert_values(
        &BatchNorm::from_weights(scale, shift).forward(&floats([1, 1])),
        [11.99999, 22.999985],
    );
}

#[test]
fn a_tensor_prints_its_values() {
    let mesh = start("x=2");
    assert_eq!(Tensor::scalar(0.1f32).to_string(), "f32[] 0.1");
    assert_eq!(ints([0, 2]).gt(1).to_string(), "bool[2] [false, true]");
    assert_eq!(Tensor::zeros([0, 2]).to_string(), "f32[0,2]\n[]");
    let x = iota([2, 2, 1]).mark_sharding(&mesh, spec!["x", _, _]) / 3;
    assert_eq!(format!("{x:.2}"), "f32[2,2,1]\n[[[0.00],\n  [0.33]],\n\n [[0.67],\n  [1.00]]]");
    assert_eq!(
        Tensor::arange(1200).reshape([2, 600]).to_string(),
        "i32[2,600]\n[[0, 1, 2, ..., 597, 598, 599],\n [600, 601, 602, ..., 1197, 1198, 1199]]"
    );
    assert!(x.sum(3).to_string().contains("sum of (f32[2,2,1]): there is no dimension 3"));

    let negate = compile(|x: &Tensor| {
        assert_eq!(x.to_string(), "f32[1] (being traced)");
        -x
    });
    assert_values(
        &negate.with(CaptureOptions::new().full_graph()).call(&floats([1])).unwrap(),
        [-1],
    );
}

#[test]
fn an_error_names_the_op_that_was_written() {
    start("x=1");
    let x = iota([2, 3]);
    let ids = ints([0]);
    let bools = ids.eq(0);
    let cases = [
        (x.cumsum(2), "cumsum of (f32[2,3]): there is no dimension 2"),
        (x.attention(&x, &x, &ids, 1.0), "attention of (f32[2,3], f32[2,3], f32[2,3], i32[1])"),
        (ids.exp(), "exp of (i32[1]): it is not defined on i32"),
        (!&x, "not of (f32[2,3])"),
        (&ids * 0.5, "mul of (i32[1]): i32 cannot hold 0.5"),
        (0.5 - &ids, "sub of (i32[1]): i32 cannot hold 0.5"),
        (x.clamp(0, iota([4])), "clamp of (f32[2,3], f32[], f32[4]): the sizes 3 and 4"),
        (bools.select(&ids, 0.5), "select of (i32[1])"),
        (ids.one_hot(1 << 40), "one_hot of (i32[1])"),
        (iota([1, 4, 1]).max_pool(2, 0, 0), "max_pool of (f32[1,4,1])"),
        (iota([1, 4, 1]).mean_pool(2, 0, 0), "mean_pool of (f32[1,4,1])"),
        (Tensor::stack(&[&x, &ids], 0), "stack of (f32[2,3], i32[1]): they must have one shape"),
        (Tensor::arange(1 << 40), "arange: "),
        (x.squeeze(0), "squeeze of (f32[2,3]): the size of dimension 0 is not 1"),
        (x.slice_by(0, 0..1, 0), "slice_by of (f32[2,3])"),
        (x.conv(&iota([1, 3, 2]), Convolution::new(1, 0)), "of one rank"),
        (x.matmul(&iota([5, 4, 2])), "matmul of (f32[2,3], f32[5,4,2]): dimensions 1 and 1"),
        (x.chunk::<2>(1)[0].clone(), "chunk of (f32[2,3]): 3 does not make 2 equal parts"),
        (x.split(1, &[usize::MAX, 4]).remove(1), "do not add up to 3"),
        (x.reshape([Tensor::INFER, 4]), "no one size beside [4] gives 6 elements"),
        (x.reshape([Tensor::INFER, 0]), "no one size beside [0]"),
        (x.reshape([Tensor::INFER; 2]), "only one size can be inferred"),
        (x.var(0, 2), "var of (f32[2,3]): a correction of 2 needs more than 2 elements"),
        (x.var_keepdim([1, 1], 0), "dimension 1 is named twice"),
        (ids.var(0, 0), "it takes floats"),
        (x.masked_fill(&ids, 0), "the mask must hold bools"),
        (iota([3]).masked_fill(&x.gt(0), 0), "[2, 3] does not broadcast to [3]"),
        (x.einsum("...ijk,ij->k", &x), "`...ijk` names 3 dimensions of a tensor that has 2"),
        (x.einsum("ij,ji->", &x), "`i` has two sizes"),
        (x.einsum("...j,kj->k", &x), "`...` is neither in both operands nor in the result"),
        (x.einsum("ii,ij->j", &x), "`i` is twice in `ii`"),
        (x.einsum("ij,ij->z", &x), "`z` is in neither operand"),
        (
            Linear::from_weights(iota([4, 5]), None).forward(&x),
            "Linear::forward of (f32[2,3], f32[4,5])",
        ),
        // No name outlives its op.
        (&x + iota([4]), "add of (f32[2,3], f32[4])"),
    ];
    for (tensor, words) in cases {
        let message = tensor.check().map_or_else(|error| error.to_string(), |()| "no error".into());
        assert!(message.contains("it/ops.rs:") && message.contains(words), "{words}: {message}");
    }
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
    let families: [fn(&Tensor) -> Tensor; 12] = [
        |x| x.var_keepdim([0, 1], 1) * x.masked_fill(&x.max_keepdim(1).gt(1), 2),
        |x| {
            let [left, right] = x.chunk(-1);
            left.einsum("...c,...c->...", &right.split(0, &[1, 2])[0]).reshape([Tensor::INFER])
        },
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
