//! Stochastic gradient descent.

use meshloom_mesh::Mesh;
use meshloom_tensor::{Result, Tensor, Tree};

use super::ParameterGroup;
use super::parameters::{check_fit, cloned_tensors, fail, parameters};
use super::state::{MasterWeights, OTHER_MODEL, split_further, zero_moments};

/// Stochastic gradient descent. It treats frozen weights, buffers and 16-bit weights as
/// [`AdamW`](super::AdamW) does.
#[derive(Clone, Debug, Tree)]
#[non_exhaustive]
pub struct Sgd<M> {
    /// The learning rate, an `f32` scalar.
    pub rate: Tensor,
    /// This much of each weight is added to its gradient; 0 by default.
    pub weight_decay: f64,
    momentum: f64,
    velocity: Option<M>,
    #[tree(plain)]
    groups: Vec<ParameterGroup>,
    #[tree(optional)]
    master_weights: MasterWeights,
}

impl<M: Tree> Sgd<M> {
    /// Descent without momentum, for any model. For 16-bit weights, prefer
    /// [`for_model`](Self::for_model): this one adds their master copies in its first step, so a
    /// compiled step is captured twice, and a checkpoint cannot load the copies into it before.
    pub fn new(rate: f64) -> Self {
        Self {
            rate: Tensor::scalar(rate as f32),
            weight_decay: 0.0,
            momentum: 0.0,
            velocity: None,
            groups: Vec::new(),
            master_weights: MasterWeights::default(),
        }
    }

    /// Descent without momentum, which has master copies of `model`'s 16-bit weights from the start.
    pub fn for_model(model: &M, rate: f64) -> Self {
        Self { master_weights: MasterWeights::new(model), ..Self::new(rate) }
    }

    /// Descent with momentum, whose state lies as `model` does.
    pub fn with_momentum(model: &M, rate: f64, momentum: f64) -> Self {
        Self { momentum, velocity: Some(zero_moments(model)), ..Self::for_model(model, rate) }
    }

    /// Adds settings for some of the weights, which override those of earlier groups.
    #[must_use]
    pub fn group(mut self, group: ParameterGroup) -> Self {
        self.groups.push(group);
        self
    }

    /// Splits the state over `axis` as well; see [`AdamW::zero1`](super::AdamW::zero1).
    #[must_use]
    pub fn zero1(self, mesh: &Mesh, axis: &str) -> Self {
        Self {
            velocity: split_further(&self.velocity, mesh, axis),
            master_weights: split_further(&self.master_weights, mesh, axis),
            ..self
        }
    }

    /// Takes one step. If the optimizer, a group or `gradients` do not fit `model`, its tensors
    /// carry that error.
    #[track_caller]
    pub fn update(&mut self, model: &mut M, gradients: &M) {
        if let Err(error) = self.try_update(model, gradients) {
            fail(model, error);
        }
    }

    #[track_caller]
    fn try_update(&mut self, model: &mut M, gradients: &M) -> Result<()> {
        if let Some(velocity) = &self.velocity {
            check_fit(model, velocity, OTHER_MODEL)?;
        }
        let mut weights = cloned_tensors(model);
        let mut velocities = cloned_tensors(&self.velocity);
        for parameter in parameters(model, gradients, &self.groups, self.weight_decay)? {
            let weight = self.master_weights.read(&parameter);
            let mut step = parameter.gradient.clone();
            if parameter.weight_decay != 0.0 {
                step = step + &weight * parameter.weight_decay;
            }
            if self.velocity.is_some() {
                step = &velocities[parameter.place] * self.momentum + step;
                velocities[parameter.place] = step.clone();
            }
            let rate = (&self.rate * parameter.rate_scale).cast(step.dtype());
            weights[parameter.place] = self.master_weights.write(&parameter, weight - step * rate);
        }
        *model = model.with_tensors(weights);
        self.velocity = self.velocity.with_tensors(velocities);
        Ok(())
    }
}
