//! Frozen parameters, buffers and absent gradients.

use meshloom::ir::Op;
use meshloom::models::{Config, ResNet};
use meshloom::nn::{AdamW, Linear, Sgd, clip_by_norm, global_norm};
use meshloom::pipeline::schedule_named;
use meshloom::prelude::*;
use meshloom::tensor::Role;

use crate::support::*;

fn layers() -> Vec<Linear> {
    let rng = &mut Rng::new(0);
    (0..4).map(|_| Linear::new(rng, 6, 6)).collect()
}

fn loss(layers: &[Linear], x: &Tensor) -> (Tensor, Tensor) {
    let y = layers.iter().fold(x.clone(), |x, layer| layer.forward(&x).tanh());
    (y.square().sum(..), Tensor::scalar(x.dim(0) as f32))
}

fn decaying<M: Tree>(model: &M) -> AdamW<M> {
    let mut adam = AdamW::new(model, 0.1);
    adam.weight_decay = 0.5;
    adam
}

/// Takes a clipped step, and gives the norm before clipping.
fn clipped_step<M: Tree>(adam: &mut AdamW<M>, model: &mut M, gradients: &M) -> Tensor {
    let norm = global_norm(gradients);
    adam.update(model, &clip_by_norm(gradients, &norm, 0.1));
    norm
}

#[test]
fn a_frozen_model_trains_as_its_trained_part_would_alone() {
    start("x=1");
    let rows = || Rng::new(1).normal([7, 6], 1.0);
    for trained in [0, 2, 3] {
        let mut expected = layers();
        let mut alone = expected[trained].clone();
        let mut adam = decaying(&alone);
        let mut expected_norms = Vec::new();
        for _ in 0..3 {
            let (_, gradients) = value_and_grad_batched(&alone, &rows(), |layer, x| {
                let mut all = layers();
                all[trained] = layer.clone();
                loss(&all, x)
            });
            expected_norms.push(clipped_step(&mut adam, &mut alone, &gradients));
        }
        expected[trained] = alone;

        for (axes, schedule) in [
            ("stage=1,data=2,tensor=2", "1f1b"),
            ("stage=2,data=2,tensor=1", "1f1b"),
            ("stage=4,data=1,tensor=1", "zero-bubble"),
            ("stage=2,data=1,tensor=2", "zero-bubble-v"),
        ] {
            let mesh = mesh(axes);
            let model = layers().freeze("**").unwrap().unfreeze(&format!("{trained}.*")).unwrap();
            let layout = Layout::new().rule("*.weight", spec!["tensor", _]);
            let model = model.shard(&mesh, &layout).unwrap();
            let mut state = (decaying(&model).zero1(&mesh, "data"), model);
            let schedule = schedule_named(schedule).unwrap();
            let pipeline = Pipeline::new(&mesh, "stage").microbatches(4).schedule(schedule);
            let step =
                compile_mut(move |(adam, model): &mut (AdamW<_>, Vec<Linear>), x: &Tensor| {
                    let (_, gradients) =
                        pipeline.value_and_grad(model, x, |model, x| loss(model, x));
                    clipped_step(adam, model, &gradients)
                });
            let step = step.with(CaptureOptions::new().remat());
            let x = rows().mark_sharding(&mesh, spec!["data", _]);
            let norms: Vec<_> = (0..3).map(|_| step.call(&mut state, &x).unwrap()).collect();

            assert_close(&flat(&norms), &flat(&expected_norms), 1e-5);
            assert_close(&flat(&state.1), &flat(&expected), 1e-5);
            assert_close(&flat(&state.0.second), &flat(&adam.second), 1e-5);
            assert_eq!(step.traces(), 1);
        }
    }
}

#[test]
fn no_gradient_is_computed_for_a_frozen_weight_and_freezing_recaptures() {
    start("x=1");
    let step = compile(|(model, x): &(Vec<Linear>, Tensor)| {
        value_and_grad(model, |model| loss(model, x).0).1
    });
    let whole = (layers(), iota([2, 6]));
    let frozen = (layers().freeze("*.weight").unwrap(), iota([2, 6]));
    let products = |input| {
        let program = per_device(&step.computation(input).unwrap());
        program.nodes().iter().filter(|node| matches!(node.op, Op::Dot { .. })).count()
    };
    assert_eq!([products(&whole), products(&frozen)], [11, 7]);

    let all = step.call(&whole).unwrap();
    let some = step.call(&frozen).unwrap();
    assert_eq!(step.misses(), ["`input.0.0.weight` changed from f32[6,6] to f32[6,6] (Frozen)"]);
    assert_eq!(some[1].weight.role(), Role::AbsentGradient);
    assert_values(&some[1].weight, [0; 36]);
    assert_close(&flat(&some[0].bias), &flat(&all[0].bias), 1e-6);
}

#[test]
fn a_weight_that_no_gradient_reaches_is_not_decayed() {
    start("x=1");
    let gradients = compile(|model: &Vec<Tensor>| {
        let loss = |w: &Vec<Tensor>| {
            let recomputed = remat(|| &w[0] * w[1].stop_gradient());
            let (looped, ()) =
                scan(&recomputed, &iota([2]), |x, _| (x * w[2].stop_gradient() + &w[3] * 0.0, ()));
            cond(&w[4].sum(..).gt(0), || looped.sum(..), || w[4].stop_gradient().sum(..))
        };
        value_and_grad(model, loss).1
    });
    let model = vec![floats([1]); 6];
    let scaled = gradients.call(&model).unwrap().map(|gradient| gradient * 4 / 2);

    // The fourth has a gradient, which happens to be zero.
    let mut by_adam = model.clone();
    decaying(&model).update(&mut by_adam, &scaled);
    assert_close(&flat(&by_adam), &[0.85, 1., 1., 0.95, 1., 1.], 1e-6);
    let mut by_sgd = model.clone();
    let mut sgd = Sgd::with_momentum(&model, 0.1, 0.9);
    sgd.weight_decay = 0.5;
    sgd.update(&mut by_sgd, &scaled);
    assert_close(&flat(&by_sgd), &[0.75, 1., 1., 0.95, 1., 1.], 1e-6);
}

#[test]
fn a_sum_of_gradients_is_absent_only_where_all_of_them_are() {
    start("x=1");
    let mut model = vec![floats([1]); 3];
    let [first, second] = [0, 1].map(|task| value_and_grad(&model, |w| w[task].sum(..)).1);
    let sum = first.with_tensors(first.iter().zip(&second).map(|(a, b)| a + b));
    decaying(&model).update(&mut model, &sum);
    assert_close(&flat(&model), &[0.85, 0.85, 1.], 1e-6);
}

#[test]
fn running_statistics_are_buffers() {
    start("x=1");
    let json = r#"{"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "num_labels": 2}"#;
    let config = Config::parse(json, "a test".as_ref()).unwrap();
    let model = ResNet::new(&config, &mut Rng::new(0)).unwrap().unfreeze("**").unwrap();
    let images = Rng::new(1).normal([2, 8, 8, 3], 1.0);
    let ((_, statistics), gradients) = value_and_grad_with(&model, |model| {
        let (logits, statistics) = model.forward_training(&images);
        (logits.square().sum(..), statistics)
    });
    let running = |model: &ResNet| {
        let named = model.named_tensors().into_iter();
        let found = named.filter(|(path, _)| path.contains("running"));
        flat(&Vec::from_iter(found.map(|(_, tensor)| tensor.clone())))
    };

    let mut trained = model.with_statistics(statistics.clone());
    let mut adam = decaying(&model);
    adam.update(&mut trained, &gradients);
    assert_eq!(running(&trained), flat(&statistics));
    assert_eq!(running(&adam.first), [0.0; 0]);
    assert_says(model.with_statistics(Vec::new()).eval(), &["running statistics", "given 0"]);
}

#[test]
fn freezing_nothing_or_everything_is_an_error() {
    start("x=1");
    assert_says(layers().freeze("*.wieght"), &["`*.wieght` matches no tensor", "`*.weight`"]);
    let frozen = layers().freeze("**").unwrap();
    let (value, _) = value_and_grad(&frozen, |model| loss(model, &iota([1, 6])).0);
    assert_says(value.check(), &["nothing to train"]);
}
