//! Random numbers under layouts, compilation and recomputation.

use meshloom::nn::{Pass, dropout};
use meshloom::prelude::*;

use crate::support::*;

#[test]
fn every_layout_draws_the_same_bits() {
    let draw = |mesh: &Mesh, spec: Spec| {
        let key = Key::new(7);
        let ones = Tensor::ones([6, 10]);
        let drawn =
            [Rng::new(7).normal([6, 10], 1.0), key.normal([6, 10]), dropout(&ones, 0.5, &key)];
        drawn.map(|tensor| values(&tensor.mark_sharding(mesh, spec.clone())))
    };
    let expected = draw(&start("x=1"), spec![_, _]);
    for axes in ["x=2", "x=4", "x=8"] {
        for spec in [spec!["x", _], spec![_, "x"], spec![_, _]] {
            assert_eq!(draw(&mesh(axes), spec), expected);
        }
    }
}

#[test]
fn layers_differ_from_each_other_and_not_by_stage() {
    let layers = |axes| {
        let mesh = start(axes);
        let mut rng = Rng::new(3);
        let stage = |layer: usize| mesh.sub_mesh(0, layer * mesh.axis(0).size() / 4);
        [0, 1, 2, 3].map(|layer| {
            values(&rng.normal([3, 3], 1.0).mark_sharding(&stage(layer), spec!["x", _]))
        })
    };
    let expected = layers("stage=1,x=2");
    assert!((1..4).all(|layer| !expected[..layer].contains(&expected[layer])));
    assert_eq!([layers("stage=2,x=2"), layers("stage=4,x=1")], [expected.clone(), expected]);
}

#[test]
fn draws_have_the_right_moments() {
    start("x=1");
    let shape = [50, 20, 40];
    let third = 1.0 / 3.0;
    let key = Key::new(1);
    let mut rng = Rng::new(1);
    let drawn = [
        (key.normal(shape), 1.0),
        (key.uniform(shape) * 2 - 1, third),
        (rng.normal(shape, 0.5), 0.25),
        (rng.uniform(shape, 1.0), third),
    ];
    for (x, variance) in drawn {
        assert_close(
            &values(&Tensor::stack(&[x.mean(..), x.square().mean(..)], 0)),
            &[0.0, variance],
            0.02,
        );
    }
}

#[test]
fn a_compiled_step_draws_new_masks_and_recomputation_replays_them() {
    let ones = Tensor::ones([1024]).mark_sharding(&start("x=2"), spec!["x"]);
    let step = compile_mut(|key: &mut Key, x: &Tensor| {
        let key = key.split();
        let ((_, output), gradient) = value_and_grad_with(x, |x| {
            let output = remat(|| dropout(x, 0.5, &key));
            (output.sum(..), output)
        });
        [output, gradient]
    });
    let masks = |mut key| {
        [(); 3].map(|()| step.call(&mut key, &ones).unwrap().map(|tensor| values(&tensor)))
    };
    let first = masks(Key::new(0));
    assert!(first[0] != first[1] && first[1] != first[2] && first[0] != first[2]);
    assert!(first.iter().all(|[output, gradient]| output == gradient
        && output.contains(&0.0)
        && output.contains(&2.0)));
    assert_eq!(masks(Key::new(0)), first);
    assert_ne!(masks(Key::new(1)), first);
    assert_eq!((step.traces(), count(Metric::UncachedCompile)), (1, 1));
}

#[track_caller]
fn assert_all_differ(draws: &Tensor, length: usize) {
    let draws = values(draws);
    let draws: Vec<_> = draws.chunks(length).collect();
    assert!(draws.len() > 1);
    for (place, draw) in draws.iter().enumerate() {
        assert!(!draws[..place].contains(draw), "draw {place} repeats an earlier one");
    }
}

#[test]
fn each_iteration_of_a_loop_draws_anew_and_alike_on_every_layout() {
    let draws = |mesh: &Mesh| {
        let dropout_key = Key::new(1);
        let mut pass = Pass::training(DType::F32, &dropout_key);
        let mut key = Key::new(2);
        let mut rng = Rng::new(3);
        let ones = Tensor::ones([4, 16]).mark_sharding(mesh, spec!["x", "y"]);
        let mut draw = || {
            let drawn = [
                pass.dropout(ones.clone(), 0.5),
                pass.dropout(ones.clone(), 0.5),
                key.split().uniform([4, 16]),
                key.split().uniform([4, 16]),
                rng.normal([4, 16], 1.0),
                rng.uniform([4, 16], 1.0),
            ];
            Tensor::concat(&drawn, 0)
        };
        let ((), nested) =
            scan(&(), &iota([2]), |(), _| scan(&(), &iota([3]), |(), _| ((), draw())));
        Tensor::concat(&[nested.reshape([144, 16]), draw()], 0)
    };
    assert_all_differ(&draws(&start("x=1,y=1")), 64);
    assert_as_on_one_device("x=3,y=2", draws);
}

#[test]
fn a_key_that_a_loop_carries_draws_what_it_would_unrolled() {
    start("x=1");
    let step = |key: &Key| {
        let mut key = key.clone();
        let drawn = key.split();
        (key, Pass::training(DType::F32, &drawn).dropout(Tensor::ones([32]), 0.5))
    };
    let (_, scanned) = scan(&Key::new(5), &iota([2]), |key, _| step(key));
    let (key, first) = step(&Key::new(5));
    assert_eq!(values(&scanned), flat(&[first, step(&key).1]));
}

#[test]
fn the_backward_pass_of_a_loop_replays_each_iterations_mask() {
    /// The sum of each iteration's weights under its mask, whose gradient is the masks.
    fn loss(weights: &Tensor, rows: &Tensor, recomputes: bool) -> (Tensor, Tensor) {
        let key = Key::new(9);
        let mut pass = Pass::training(DType::F32, &key);
        let (total, ()) = scan(&rows.zeros_like(), weights, |total, weight| {
            let mut layer = || pass.dropout(rows * weight, 0.5);
            (total + if recomputes { remat(layer) } else { layer() }, ())
        });
        (total.sum(..), Tensor::scalar(1f32))
    }

    let mesh = start("x=2");
    let key = Key::new(9);
    let mut pass = Pass::training(DType::F32, &key);
    let ((), masks) = scan(&(), &iota([3]), |(), _| ((), pass.dropout(Tensor::ones([6, 8]), 0.5)));
    assert_all_differ(&masks, 48);
    for (recomputes, microbatches) in [(false, 1), (true, 1), (true, 4)] {
        let pipeline = Pipeline::accumulating(&mesh).microbatches(microbatches);
        let step = compile(move |(weights, rows): &(Tensor, Tensor)| {
            pipeline.value_and_grad(weights, rows, |weights, rows| loss(weights, rows, recomputes))
        });
        let rows = Tensor::ones([6, 8]).mark_sharding(&mesh, spec!["x", _]);
        let (total, gradient) = step.call(&(Tensor::ones([3, 8]), rows)).unwrap();
        assert_eq!(values(&total), values(&masks.sum(..)));
        assert_eq!(values(&gradient), values(&masks.sum(1)));
    }
}
