//! Which weights take a step, and with which settings.

use meshloom_ir::Source;
use meshloom_tensor::{Error, Result, Role, Tensor, Tree};

/// Settings of an optimizer for the weights whose paths match a pattern.
///
/// The patterns are those of a [`Layout`](meshloom_tensor::Layout), and one that matches nothing is
/// an error. Where several groups give a weight the same setting, the last decides.
#[derive(Clone, Debug, PartialEq)]
pub struct ParameterGroup {
    pattern: String,
    rate_scale: Option<f64>,
    weight_decay: Option<f64>,
}

impl ParameterGroup {
    /// A group that changes no setting yet.
    pub fn new(pattern: impl Into<String>) -> Self {
        Self { pattern: pattern.into(), rate_scale: None, weight_decay: None }
    }

    /// Trains these weights at `scale` times the optimizer's learning rate.
    #[must_use]
    pub fn rate_scale(self, scale: f64) -> Self {
        Self { rate_scale: Some(scale), ..self }
    }

    /// Replaces the optimizer's weight decay for these weights.
    #[must_use]
    pub fn weight_decay(self, decay: f64) -> Self {
        Self { weight_decay: Some(decay), ..self }
    }

    #[track_caller]
    fn check(&self) -> Result<()> {
        for (name, setting) in
            [("rate scale", self.rate_scale), ("weight decay", self.weight_decay)]
        {
            if let Some(value) = setting.filter(|value| !value.is_finite() || *value < 0.0) {
                return Err(invalid(format!(
                    "the {name} of the group `{}` is {value}, but must be finite and at least 0",
                    self.pattern
                )));
            }
        }
        Ok(())
    }
}

/// A weight that takes a step.
pub(super) struct Parameter {
    /// Its index among the model's tensors.
    pub(super) place: usize,
    pub(super) path: String,
    pub(super) weight: Tensor,
    /// In the type in which the step is computed, which is at least `f32`.
    pub(super) gradient: Tensor,
    pub(super) rate_scale: f64,
    pub(super) weight_decay: f64,
}

/// The trainable weights of `model` that have a gradient. `weight_decay` is for those to which no
/// group gives one.
#[track_caller]
pub(super) fn parameters<M: Tree>(
    model: &M,
    gradients: &M,
    groups: &[ParameterGroup],
    weight_decay: f64,
) -> Result<Vec<Parameter>> {
    check_fit(model, gradients, "the gradients are of another model")?;
    let trainable = model.trainable();
    let gradients = gradients.tensors();
    let mut parameters = Vec::new();
    for (place, (path, weight)) in model.named_tensors().into_iter().enumerate() {
        if trainable[place] && gradients[place].role() != Role::AbsentGradient {
            parameters.push(Parameter {
                place,
                path,
                weight: weight.clone(),
                gradient: gradients[place].cast(weight.dtype().accumulator()),
                rate_scale: 1.0,
                weight_decay,
            });
        }
    }
    for group in groups {
        group.check()?;
        let members = model.matching(&group.pattern)?;
        for parameter in parameters.iter_mut().filter(|parameter| members[parameter.place]) {
            parameter.rate_scale = group.rate_scale.unwrap_or(parameter.rate_scale);
            parameter.weight_decay = group.weight_decay.unwrap_or(parameter.weight_decay);
        }
    }
    Ok(parameters)
}

/// Fails with `problem` unless `other` has the paths of `model`, and its shapes where it trains.
#[track_caller]
pub(super) fn check_fit<M: Tree>(model: &M, other: &M, problem: &str) -> Result<()> {
    let weights = model.named_tensors();
    let others = other.named_tensors();
    for (_, tensor) in weights.iter().chain(&others) {
        tensor.check()?;
    }
    if weights.len() != others.len() {
        return Err(invalid(format!(
            "{problem}, with {} tensors where this one has {}",
            others.len(),
            weights.len()
        )));
    }
    let trainable = model.trainable();
    for (place, (path, weight)) in weights.iter().enumerate() {
        let (other_path, tensor) = &others[place];
        let difference = if path != other_path {
            format!("with `{other_path}` where this one has `{path}`")
        } else if !trainable[place] || weight.shape() == tensor.shape() {
            continue;
        } else if tensor.role() == Role::Frozen {
            format!("in which `{path}` is frozen")
        } else {
            format!(
                "in which `{path}` has the shape {:?}, not {:?}",
                tensor.shape(),
                weight.shape()
            )
        };
        return Err(invalid(format!("{problem}, {difference}")));
    }
    Ok(())
}

/// Makes every tensor of `model` carry the error of a step that could not be taken.
pub(super) fn fail<M: Tree>(model: &mut M, error: Error) {
    let failed = Tensor::from(error);
    *model = model.map(|_| failed.clone());
}

pub(super) fn cloned_tensors(tree: &impl Tree) -> Vec<Tensor> {
    tree.tensors().into_iter().cloned().collect()
}

#[track_caller]
fn invalid(problem: String) -> Error {
    Error::Invalid { place: Source::caller(), problem }
}
