//! Parameter groups, 16-bit weights, and optimizers' state in checkpoints.

use meshloom::checkpoint::{Checkpoint, Checkpoints, Notes};
use meshloom::nn::{AdamW, BatchNorm, ParameterGroup, Sgd};
use meshloom::prelude::*;
use tempfile::TempDir;

use crate::support::*;

#[test]
fn groups_set_the_rate_and_the_decay_and_the_last_decides() {
    start("x=1");
    let groups = [
        ParameterGroup::new("1.*").rate_scale(0.5).weight_decay(1.0),
        ParameterGroup::new("**.1").weight_decay(0.0),
    ];
    let model = || [[floats([1]), floats([1])], [floats([1]), floats([1])]];
    let gradients = model().map(|pair| pair.map(|one| one * 2));

    let mut adam = AdamW::new(&model(), 0.1).group(groups[0].clone()).group(groups[1].clone());
    adam.weight_decay = 0.2;
    let mut by_adam = model();
    adam.update(&mut by_adam, &gradients);
    assert_close(&flat(&by_adam), &[0.88, 0.9, 0.9, 0.95], 1e-6);

    let mut sgd = Sgd::new(0.1).group(groups[0].clone()).group(groups[1].clone());
    sgd.weight_decay = 0.2;
    let mut by_sgd = model();
    sgd.update(&mut by_sgd, &gradients);
    assert_close(&flat(&by_sgd), &[0.78, 0.8, 0.85, 0.9], 1e-6);

    let refused = |group| {
        let mut model = model();
        Sgd::new(0.1).group(group).update(&mut model, &gradients);
        model.eval()
    };
    assert_says(refused(ParameterGroup::new("2.*")), &["`2.*` matches no tensor"]);
    assert_says(refused(ParameterGroup::new("**").rate_scale(f64::NAN)), &["rate scale", "NaN"]);
}

/// Weights around 1 after 100 steps of 2e-4, each of which is too small to change a 16-bit one.
fn after_small_steps<O: Tree + 'static>(
    weights: Tensor,
    optimizer: O,
    update: fn(&mut O, &mut Tensor, &Tensor),
) -> Vec<f64> {
    let step = compile_mut(move |(optimizer, weights): &mut (O, Tensor), (): &()| {
        let (_, gradient) = value_and_grad(weights, |w| w.cast(DType::F32).sum(..));
        update(optimizer, weights, &gradient);
    });
    let mut state = (optimizer, weights);
    for _ in 0..100 {
        step.call(&mut state, &()).unwrap();
    }
    values(&state.1)
}

#[test]
fn steps_too_small_for_a_16_bit_weight_add_up() {
    let mesh = start("data=2");
    // The nearest values to 0.98 and 1.48.
    for (dtype, expected) in
        [(DType::BF16, [251. / 256., 189. / 128.]), (DType::F16, [2007. / 2048., 1516. / 1024.])]
    {
        let weights = floats([1.0, 1.5]).cast(dtype).mark_sharding(&mesh, spec![_]);
        weights.eval().unwrap();
        let mut adam = AdamW::new(&weights, 2e-4).zero1(&mesh, "data");
        adam.weight_decay = 0.0;
        assert_eq!(adam.second.dtype(), DType::F32);
        assert_eq!(after_small_steps(weights.clone(), adam, AdamW::update), expected);
        for sgd in [
            Sgd::new(2e-4),
            Sgd::for_model(&weights, 2e-4).zero1(&mesh, "data"),
            Sgd::with_momentum(&weights, 2e-4, 0.0),
        ] {
            assert_eq!(after_small_steps(weights.clone(), sgd, Sgd::update), expected);
        }
    }
}

#[test]
fn a_master_copy_does_not_undo_a_change_to_its_weight() {
    start("x=1");
    let bf16 = |value: f64| Tensor::full(DType::BF16, [1], value);
    let mut weight = bf16(1.0);
    let mut sgd = Sgd::for_model(&weight, 0.25);
    sgd.update(&mut weight, &bf16(1.0));
    weight = bf16(3.0);
    sgd.update(&mut weight, &bf16(1.0));
    assert_values(&weight, [2.75]);
}

fn saved(tree: &impl Tree) -> (TempDir, Checkpoint) {
    let folder = tempfile::tempdir().unwrap();
    let mut checkpoints = Checkpoints::new(folder.path());
    checkpoints.save(1, tree, Notes::new()).unwrap();
    checkpoints.wait().unwrap();
    let checkpoint = checkpoints.latest().unwrap().unwrap();
    (folder, checkpoint)
}

#[test]
fn a_run_with_frozen_and_16_bit_weights_resumes_exactly() {
    let fresh = |mesh: &Mesh| {
        let model = vec![Tensor::full(DType::BF16, [3], 1); 2].freeze("0").unwrap();
        let model = model.shard(mesh, &Layout::new().fsdp("x")).unwrap();
        (AdamW::new(&model, 1e-3), model)
    };
    let step = compile_mut(|(adam, model): &mut (AdamW<_>, Vec<Tensor>), (): &()| {
        let (_, gradients) = value_and_grad(model, |w| (&w[0] * &w[1]).cast(DType::F32).sum(..));
        adam.update(model, &gradients);
    });
    let mut unbroken = fresh(&start("x=2"));
    step.call(&mut unbroken, &()).unwrap();
    let (_folder, checkpoint) = saved(&unbroken);
    let mut resumed = checkpoint.load(&fresh(&mesh("x=3"))).unwrap();
    for state in [&mut unbroken, &mut resumed] {
        step.call(state, &()).unwrap();
    }
    assert_eq!(flat(&resumed), flat(&unbroken));
    assert_eq!(resumed.1.trainable(), [false, true]);
    assert_eq!(flat(&resumed.1), [1., 1., 1., 255. / 256., 255. / 256., 255. / 256.]);

    let thawed = unbroken.1.unfreeze("0").unwrap();
    let template = (AdamW::new(&thawed, 1e-3), thawed);
    assert_says(checkpoint.load(&template), &["`0.first.0` was f32[0]"]);
}

#[test]
fn stored_state_with_16_bit_moments_and_moments_of_buffers_loads_and_goes_on() {
    let mesh = start("x=2");
    let model = (BatchNorm::new(3), Tensor::full(DType::BF16, [3], 0), ints([0]));
    let model = model.shard(&mesh, &Layout::new().fsdp("x")).unwrap();
    let template = (AdamW::new(&model, 0.0), Sgd::with_momentum(&model, 0.0, 0.5), model);
    let checkpoint = Checkpoint::open(&fixture("optimizers-format-1")).unwrap();
    let (mut adam, mut sgd, mut model) = checkpoint.load(&template).unwrap();
    assert_eq!(adam.first.1.dtype(), DType::F32);
    assert_eq!(flat(&adam.first), [0.5; 9]);

    // The state of both is steady under this gradient, so each takes a step of its rate, 0.125.
    let gradients = model.map(|like| Tensor::full(like.dtype(), like.shape(), 0.5));
    adam.weight_decay = 0.0;
    adam.update(&mut model, &gradients);
    sgd.update(&mut model, &gradients);
    assert_values(&model.1, [0.75; 3]);
    assert_values(&model.0.weight, [0.75; 3]);
    assert_values(&model.0.running_var, [1; 3]);
    assert_values(&model.2, [7]);
}
