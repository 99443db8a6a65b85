//! Ten blocks in two pipeline stages, each stage on 32 devices, and then pipelined inference.
//!
//! `cargo run --release -p meshloom --example pipeline`

use meshloom::Result;
use meshloom::nn::{Linear, Sgd};
use meshloom::prelude::*;

const BATCH: usize = 4;

#[derive(Clone, Tree)]
struct Model {
    layers: Vec<Block>,
    // Nothing uses these two, which no stage minds.
    spare_in: Linear,
    spare_out: Linear,
}

#[derive(Clone, Tree)]
struct Block {
    fc1: Linear,
    fc2: Linear,
}

impl Model {
    fn new(rng: &mut Rng, width: usize) -> Self {
        let mut linear = |inputs: usize, outputs, gain: f64| {
            Linear::from_weights(rng.normal([outputs, inputs], (gain / inputs as f64).sqrt()), None)
        };
        let block =
            |_| Block { fc1: linear(width, 4 * width, 1.6), fc2: linear(4 * width, width, 1.0) };
        let layers = (0..10).map(block).collect();
        Self { layers, spare_in: linear(width, width, 1.0), spare_out: linear(width, width, 1.0) }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        self.layers
            .iter()
            .fold(x.clone(), |x, block| block.fc2.forward(&block.fc1.forward(&x).relu()))
    }
}

fn main() -> Result<()> {
    train(256, 50).map(drop)
}

/// Gives the losses, and the largest difference between pipelined and plain inference.
fn train(width: usize, steps: usize) -> Result<(Vec<f32>, f32)> {
    let mesh = Runtime::current()?.mesh("stage=2,x=1,y=32")?;
    let layout = Layout::new()
        .rule("layers.*.fc1.weight", spec!["y", "x"])
        .rule("layers.*.fc2.weight", spec!["x", "y"]);
    let rng = &mut Rng::new(0);
    let model = Model::new(rng, width).shard(&mesh, &layout)?;
    let mut state = (Sgd::new(0.1).zero1(&mesh, "x"), model);

    let pipeline = Pipeline::new(&mesh, "stage").cut_after(["layers.4"]).microbatches(BATCH);
    let inference = pipeline.clone();
    let step =
        compile_mut(move |(optimizer, model): &mut (Sgd<Model>, Model), batch: &[Tensor; 2]| {
            let (loss, gradients) = pipeline.value_and_grad(model, batch, |model, [x, target]| {
                let errors = (model.forward(x) - target).square().mean([1, 2]);
                (errors.sum(..), errors.ge(0).cast(DType::F32).sum(..))
            });
            optimizer.update(model, &gradients);
            loss
        });
    let (batch, mut losses) = ([(); 2].map(|()| rng.normal([BATCH, 2, width], 1.0)), Vec::new());
    for index in 0..steps {
        losses.push(step.call(&mut state, &batch)?.item()?);
        if index % 10 == 0 {
            println!("step {index}: loss {:.4}", losses[index]);
        }
    }

    let infer =
        compile(move |(model, x): &(Model, Tensor)| inference.forward(model, x, Model::forward));
    let input = (state.1, rng.normal([10, width], 1.0));
    let output = infer.call(&input)?;
    let alone = input.map(|tensor| tensor.to_device(mesh.devices()[0]));
    let difference = (&output - alone.0.forward(&alone.1)).abs().max(..).item()?;
    println!("inference gives {output:?}, within {difference:.1e} of one device");
    Ok((losses, difference))
}

#[test]
fn learns_and_infers_as_one_device_would() {
    let (losses, difference) = train(16, 11).unwrap();
    assert!(losses[10] < losses[0] && difference < 1e-4, "{losses:?}, {difference}");
}
