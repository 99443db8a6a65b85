//! Splits that do not divide. Padding holds NaN here.

use meshloom::ir::{Literal, Type};
use meshloom::prelude::*;

use crate::support::*;

#[test]
fn reductions_never_see_padding() {
    let mesh = start("x=2");
    let rows = |tensor: Tensor| tensor.mark_sharding(&mesh, spec!["x", _]);
    assert_values(&rows(iota([5, 2])).mean(..), [4.5]);
    assert_values(&rows(iota([1, 4])).mean(..), [1.5]);
    assert_values(&(-rows(iota([5, 2])) - 1).max(..), [-1]);
    assert_values(&rows(Tensor::ones([5, 2])).softmax(0), [0.2; 10]);
}

#[test]
fn local_pieces_make_a_global_tensor_or_say_what_fits() {
    let mesh = start("x=4");
    let assemble = |sizes: [usize; 4]| {
        let piece = |at: usize| {
            Literal::from_fn(Type::new(DType::F32, [sizes[at]]), |i| {
                sizes[..at].iter().sum::<usize>() + i
            })
        };
        Tensor::from_local_shards(&mesh, spec!["x"], [sizes.iter().sum()], &[0, 1, 2, 3].map(piece))
    };
    let seven = assemble([2, 2, 2, 1]).unwrap();
    assert_eq!(seven.shape(), [7]);
    assert_values(&(seven + 1), 1..8);
    assert_says(assemble([1, 2, 3, 4]), &["[f32[3], f32[3], f32[3], f32[1]]"]);
}

#[test]
fn an_odd_vocabulary_is_really_split() {
    let mesh = start("x=8");
    let given = iota([50257, 8]).mark_sharding(&mesh, spec!["x", _]);
    let make = compile(move |(): &()| {
        Tensor::iota(DType::F32, [50257, 8], 0).mark_sharding(&mesh, spec!["x", _])
    });
    for table in [given, make.call(&()).unwrap()] {
        let rows: Vec<_> =
            table.local_shards().unwrap().iter().map(|shard| shard.indices[0].len()).collect();
        assert_eq!(
            (table.shape(), &rows[..]),
            (&[50257, 8][..], &[6283, 6283, 6283, 6283, 6283, 6283, 6283, 6276][..])
        );
        assert!(
            table.array().unwrap().buffers().iter().all(|buffer| buffer.ty().shape == [6283, 8])
        );
    }
}

#[test]
fn one_dimension_over_two_axes_keeps_its_order() {
    let mesh = start("d=2,t=2");
    let folder = tempfile::tempdir().unwrap();
    let mut checkpoints = meshloom::checkpoint::Checkpoints::new(folder.path());
    for n in 1..=9 {
        let mut moved = iota([n]);
        let mut computed = iota([n]);
        for spec in [
            spec!["t"],
            spec![("t", "d")],
            spec![("d", "t")],
            spec!["t"],
            spec![_],
            spec![("d", "t")],
        ] {
            moved = moved.mark_sharding(&mesh, spec.clone());
            computed = (-(-computed)).mark_sharding(&mesh, spec.clone());
            assert_values(&moved, 0..n as u32);
            assert_values(&computed, 0..n as u32);
            assert_eq!(computed.placement(), moved.placement(), "{n} as {spec}");
        }
        checkpoints
            .save(n as u64, &moved, Default::default())
            .and_then(|()| checkpoints.wait())
            .unwrap();
        let template = Tensor::zeros([n]).mark_sharding(&mesh, spec!["t"]);
        assert_values(
            &checkpoints.latest().unwrap().unwrap().load(&template).unwrap(),
            0..n as u32,
        );
    }
}
