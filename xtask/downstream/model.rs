//! The facade, with a model of one's own: a small recurrent network that learns to sum.

use meshloom::nn::{AdamW, Linear};
use meshloom::prelude::*;

#[derive(Clone, Tree)]
struct Recurrent {
    input: Linear,
    hidden: Linear,
    output: Linear,
}

impl Recurrent {
    fn loss(&self, x: &Tensor) -> Tensor {
        let start = Tensor::zeros([x.dim(1), 16]);
        let (last, ()) =
            scan(&start, x, |h, x| ((self.input.forward(x) + self.hidden.forward(h)).tanh(), ()));
        (self.output.forward(&last) - x.sum(0)).square().mean(..)
    }
}

fn main() -> meshloom::Result<()> {
    let (mesh, rng) = (Runtime::current()?.mesh("data=2,tensor=2")?, &mut Rng::new(0));
    let [input, hidden, output] =
        [(1, 16), (16, 16), (16, 1)].map(|(from, to)| Linear::new(rng, from, to));
    let model = Recurrent { input, hidden, output }.shard(&mesh, &Layout::new().fsdp("tensor"))?;
    let mut state = (AdamW::new(&model, 1e-2), model);
    let step = compile_mut(|(optimizer, model): &mut (AdamW<Recurrent>, Recurrent), x: &Tensor| {
        let (loss, gradients) = value_and_grad(model, |model| model.loss(x));
        optimizer.update(model, &gradients);
        loss
    });
    let mut losses = Vec::<f32>::new();
    for _ in 0..100 {
        let x = rng.normal([4, 32, 1], 0.5).mark_sharding(&mesh, spec![_, "data", _]);
        losses.push(step.call(&mut state, &x)?.item()?);
    }
    assert!(losses[99] < 0.2 * losses[0]);
    println!("the loss falls from {} to {}", losses[0], losses[99]);
    Ok(())
}
