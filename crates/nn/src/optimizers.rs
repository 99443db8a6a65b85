//! Optimizers with PyTorch's formulas, and clipping.
//!
//! Rates and step counts are tensors, so changing them never recompiles.

use meshloom_ir::DType;
use meshloom_mesh::Mesh;
use meshloom_sharding::{Entry, Spec};
use meshloom_tensor::{Tensor, Tree};

/// Stochastic gradient descent.
#[derive(Clone, Debug, Tree)]
#[non_exhaustive]
pub struct Sgd<M> {
    /// The learning rate, an `f32` scalar.
    pub rate: Tensor,
    /// This much of each weight is added to its gradient; 0 by default.
    pub weight_decay: f64,
    momentum: f64,
    velocity: Option<M>,
}

impl<M: Tree> Sgd<M> {
    /// Descent without momentum.
    pub fn new(rate: f64) -> Self {
        Self { rate: Tensor::scalar(rate as f32), weight_decay: 0.0, momentum: 0.0, velocity: None }
    }

    /// Descent with momentum, whose state lies as `model` does.
    pub fn with_momentum(model: &M, rate: f64, momentum: f64) -> Self {
        Self { momentum, velocity: Some(model.map(Tensor::zeros_like)), ..Self::new(rate) }
    }

    /// Splits the state over `axis` as well; see [`AdamW::zero1`].
    #[must_use]
    pub fn zero1(self, mesh: &Mesh, axis: &str) -> Self {
        Self {
            velocity: self.velocity.map(|velocity| split_further(&velocity, mesh, axis)),
            ..self
        }
    }

    /// Takes one step.
    #[track_caller]
    pub fn update(&mut self, model: &mut M, gradients: &M) {
        let (mut weights, mut velocities) = (Vec::new(), Vec::new());
        let earlier = self.velocity.tensors();
        for (index, (weight, gradient)) in
            model.tensors().into_iter().zip(gradients.tensors()).enumerate()
        {
            let mut step = gradient.clone();
            if self.weight_decay != 0.0 && is_learned(weight) {
                step = step + weight * self.weight_decay;
            }
            if let Some(&velocity) = earlier.get(index).filter(|_| is_learned(weight)) {
                step = velocity * self.momentum + step;
            }
            weights.push(if is_learned(weight) {
                weight - &step * self.rate.cast(step.dtype())
            } else {
                weight.clone()
            });
            velocities.push(step);
        }
        (*model, self.velocity) =
            (model.with_tensors(weights), self.velocity.with_tensors(velocities));
    }
}

/// Adam with decoupled weight decay.
#[derive(Clone, Debug, Tree)]
#[non_exhaustive]
pub struct AdamW<M> {
    /// The learning rate, an `f32` scalar.
    pub rate: Tensor,
    /// How much of each moment stays; 0.9 and 0.999 by default.
    pub betas: (f64, f64),
    /// What is added to the denominator; 1e-8 by default.
    pub epsilon: f64,
    /// Each step takes `rate * weight_decay` of each weight away; 0.01 by default.
    pub weight_decay: f64,
    /// The number of steps so far, an `i32` scalar.
    pub steps: Tensor,
    /// The moving average of the gradients.
    pub first: M,
    /// The moving average of their squares.
    pub second: M,
}

impl<M: Tree> AdamW<M> {
    /// An optimizer whose state lies as `model` does.
    pub fn new(model: &M, rate: f64) -> Self {
        let [first, second] = [(); 2].map(|()| model.map(Tensor::zeros_like));
        let (rate, steps) = (Tensor::scalar(rate as f32), Tensor::scalar(0));
        Self { rate, betas: (0.9, 0.999), epsilon: 1e-8, weight_decay: 0.01, steps, first, second }
    }

    /// Splits the moments over `axis` as well (ZeRO-1): each replica of a weight then keeps and
    /// updates only its share, and the compiler gathers the new weight.
    #[must_use]
    pub fn zero1(self, mesh: &Mesh, axis: &str) -> Self {
        let [first, second] =
            [&self.first, &self.second].map(|moments| split_further(moments, mesh, axis));
        Self { first, second, ..self }
    }

    /// Takes one step.
    #[track_caller]
    pub fn update(&mut self, model: &mut M, gradients: &M) {
        let (beta1, beta2) = self.betas;
        self.steps = &self.steps + 1;
        // `1 - beta^steps`, without losing its digits while it is small.
        let warmed = |beta: f64| -(self.steps.cast(DType::F32) * beta.ln()).expm1();
        let (size, spread) = (&self.rate / warmed(beta1), warmed(beta2).rsqrt());
        let kept = 1.0 - &self.rate * self.weight_decay;

        let [mut weights, mut first, mut second] = [&*model, &self.first, &self.second]
            .map(|tree| Vec::from_iter(tree.tensors().into_iter().cloned()));
        let each =
            weights.iter_mut().zip(gradients.tensors()).zip(first.iter_mut().zip(&mut second));
        for ((weight, gradient), (first, second)) in
            each.filter(|((weight, _), _)| is_learned(weight))
        {
            let dtype = weight.dtype();
            *first = &*first * beta1 + gradient * (1.0 - beta1);
            *second = &*second * beta2 + gradient.square() * (1.0 - beta2);
            let step =
                &*first * size.cast(dtype) / (second.sqrt() * spread.cast(dtype) + self.epsilon);
            *weight = &*weight * kept.cast(dtype) - step;
        }
        *model = model.with_tensors(weights);
        (self.first, self.second) =
            (self.first.with_tensors(first), self.second.with_tensors(second));
    }
}

/// The Euclidean norm of all of a tree's elements, in `f32`.
#[track_caller]
pub fn global_norm(tree: &impl Tree) -> Tensor {
    let mut total = Tensor::zeros([]);
    for tensor in tree.tensors() {
        total = total + tensor.cast(DType::F32).square().sum(..);
    }
    total.sqrt()
}

/// The largest magnitude among a tree's elements, in `f32`.
#[track_caller]
pub fn global_max_norm(tree: &impl Tree) -> Tensor {
    let mut largest = Tensor::zeros([]);
    for tensor in tree.tensors() {
        largest = largest.maximum(tensor.cast(DType::F32).abs().max(..));
    }
    largest
}

/// Scales `gradients`, whose norm is `norm`, down so that it is at most `limit`.
#[track_caller]
pub fn clip_by_norm<M: Tree>(gradients: &M, norm: &Tensor, limit: f64) -> M {
    let scale = (limit / (norm + 1e-6)).minimum(1);
    gradients.map(|gradient| gradient * scale.cast(gradient.dtype()))
}

fn is_learned(tensor: &Tensor) -> bool {
    tensor.dtype().is_float()
}

/// Adds `axis` to the split of the dimension whose shards are longest.
fn split_further<M: Tree>(tree: &M, mesh: &Mesh, axis: &str) -> M {
    tree.map(|tensor| {
        let sharding = tensor.placement().and_then(|placement| placement.on(mesh));
        let sharding =
            sharding.unwrap_or_else(|| meshloom_sharding::Sharding::replicated(tensor.rank()));
        let shard = sharding.padded_shape(tensor.shape());
        let mut names: Vec<_> = sharding.dims.iter().map(|axes| mesh.axis_names(axes)).collect();
        let is_free = !names.iter().flatten().any(|name| name == axis);
        if let Some(dim) = (0..shard.len()).rev().max_by_key(|&dim| shard[dim]).filter(|_| is_free)
        {
            names[dim].push(axis.into());
        }
        tensor.mark_sharding(mesh, Spec::new(names.into_iter().map(Entry::Axes)))
    })
}
