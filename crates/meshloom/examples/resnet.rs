//! Trains a small ResNet to tell horizontal stripes from vertical ones, with the images split by
//! batch and by height. The compiler exchanges the halos and sums the batch norms' statistics.
//!
//! `cargo run --release -p meshloom --example resnet`

use meshloom::models::{Config, ResNet};
use meshloom::nn::Sgd;
use meshloom::prelude::*;

const CONFIG: &str =
    r#"{"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 2}"#;
const IMAGES: [usize; 4] = [16, 32, 32, 3];

#[derive(Clone, Tree)]
struct State {
    model: ResNet,
    optimizer: Sgd<ResNet>,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mesh = Runtime::current()?.mesh("batch=2,height=2")?;
    let rng = &mut Rng::new(0);
    let model = ResNet::new(&Config::parse(CONFIG, "CONFIG".as_ref())?, rng)?;
    let mut state = State { optimizer: Sgd::with_momentum(&model, 0.02, 0.9), model };

    let step = compile_mut(|state: &mut State, (images, labels): &(Tensor, Tensor)| {
        let ((loss, statistics), gradients) = value_and_grad_with(&state.model, |model| {
            let (logits, statistics) = model.forward_training(images);
            (logits.cross_entropy(labels).mean(..), statistics)
        });
        state.optimizer.update(&mut state.model, &gradients);
        state.model = state.model.with_statistics(statistics);
        loss
    });
    for index in 1..=40 {
        let loss: f32 = step.call(&mut state, &stripes(rng, &mesh))?.item()?;
        if index % 10 == 0 {
            println!("step {index}: loss {loss:.4}");
        }
    }

    let (images, labels) = stripes(rng, &mesh);
    let right: f32 =
        state.model.forward(&images).argmax(-1).eq(labels).cast(DType::F32).mean(..).item()?;
    println!("{:.0}% of new images are classified correctly", 100.0 * right);
    assert!(right > 0.9, "the network should have learned the stripes");
    Ok(())
}

/// Noisy images whose label says along which dimension they change.
fn stripes(rng: &mut Rng, mesh: &Mesh) -> (Tensor, Tensor) {
    let vertical = rng.uniform([IMAGES[0]], 1.0).gt(0);
    let [rows, columns] = [1, 2].map(|dim| Tensor::iota(DType::F32, IMAGES, dim));
    let images = vertical.reshape([IMAGES[0], 1, 1, 1]).select(columns, rows).sin()
        + rng.normal(IMAGES, 1.0);
    let labels = vertical.cast(DType::I32).mark_sharding(mesh, spec!["batch"]);
    (images.mark_sharding(mesh, spec!["batch", "height", _, _]), labels)
}

#[test]
fn learns_the_stripes() {
    main().unwrap();
}
