//! Adam with decoupled weight decay.

use meshloom_ir::DType;
use meshloom_mesh::Mesh;
use meshloom_tensor::{Result, Tensor, Tree};

use super::ParameterGroup;
use super::parameters::{check_fit, cloned_tensors, fail, parameters};
use super::state::{MasterWeights, OTHER_MODEL, split_further, zero_moments};

/// Adam with decoupled weight decay.
///
/// It holds nothing for frozen weights and buffers, and never changes them. A weight whose gradient
/// is [absent](meshloom_tensor::Role::AbsentGradient) skips the step. A 16-bit weight has `f32`
/// moments and an `f32` master copy.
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
    /// The moving average of the gradients. It has no elements where the model is not trained.
    pub first: M,
    /// The moving average of their squares.
    pub second: M,
    #[tree(plain)]
    groups: Vec<ParameterGroup>,
    #[tree(optional)]
    master_weights: MasterWeights,
}

impl<M: Tree> AdamW<M> {
    /// An optimizer whose state lies as `model` does.
    pub fn new(model: &M, rate: f64) -> Self {
        Self {
            rate: Tensor::scalar(rate as f32),
            betas: (0.9, 0.999),
            epsilon: 1e-8,
            weight_decay: 0.01,
            steps: Tensor::scalar(0),
            first: zero_moments(model),
            second: zero_moments(model),
            groups: Vec::new(),
            master_weights: MasterWeights::new(model),
        }
    }

    /// Adds settings for some of the weights, which override those of earlier groups.
    #[must_use]
    pub fn group(mut self, group: ParameterGroup) -> Self {
        self.groups.push(group);
        self
    }

    /// Splits the state over `axis` as well (ZeRO-1): each replica of a weight then keeps and
    /// updates only its share, and the compiler gathers the new weight.
    #[must_use]
    pub fn zero1(self, mesh: &Mesh, axis: &str) -> Self {
        Self {
            first: split_further(&self.first, mesh, axis),
            second: split_further(&self.second, mesh, axis),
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
        check_fit(model, &self.first, OTHER_MODEL)?;
        check_fit(model, &self.second, OTHER_MODEL)?;
        let parameters = parameters(model, gradients, &self.groups, self.weight_decay)?;

        let (beta1, beta2) = self.betas;
        self.steps = &self.steps + 1;
        // `1 - beta^steps`, without losing its digits while it is small.
        let bias_correction = |beta: f64| -(self.steps.cast(DType::F32) * beta.ln()).expm1();
        let step_size = &self.rate / bias_correction(beta1);
        let second_scale = bias_correction(beta2).rsqrt();

        let mut weights = cloned_tensors(model);
        let mut firsts = cloned_tensors(&self.first);
        let mut seconds = cloned_tensors(&self.second);
        for parameter in parameters {
            let gradient = &parameter.gradient;
            let dtype = gradient.dtype();
            let first = firsts[parameter.place].cast(dtype) * beta1 + gradient * (1.0 - beta1);
            let second =
                seconds[parameter.place].cast(dtype) * beta2 + gradient.square() * (1.0 - beta2);
            let size = (&step_size * parameter.rate_scale).cast(dtype);
            let step = &first * size / (second.sqrt() * second_scale.cast(dtype) + self.epsilon);
            let kept = 1.0 - &self.rate * (parameter.rate_scale * parameter.weight_decay);
            let stepped = self.master_weights.read(&parameter) * kept.cast(dtype) - step;

            weights[parameter.place] = self.master_weights.write(&parameter, stepped);
            firsts[parameter.place] = first;
            seconds[parameter.place] = second;
        }
        *model = model.with_tensors(weights);
        self.first = self.first.with_tensors(firsts);
        self.second = self.second.with_tensors(seconds);
        Ok(())
    }
}
