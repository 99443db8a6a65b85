//! What the trainer needs to know of a model.

use std::collections::BTreeMap;

use meshloom_ir::DType;
use meshloom_mesh::Mesh;
use meshloom_nn::Pass;
use meshloom_tensor::{Layout, Tensor, Tree};

/// A model that a [`Trainer`](crate::Trainer) can train.
pub trait Model: Tree + 'static {
    /// Any tree whose tensors all have the rows as their first dimension.
    type Batch: Tree + 'static;

    /// The losses of a batch, written for one device. `pass` has the activations' element type, and
    /// drops out only in training.
    fn loss(&self, batch: &Self::Batch, pass: &mut Pass) -> Loss;

    /// How the parameters are split. It may name axes that `mesh` lacks, which split nothing. By
    /// default each tensor's largest dimension is split over `fsdp`.
    fn layout(&self, _mesh: &Mesh) -> Layout {
        Layout::new().fsdp("fsdp")
    }
}

/// The losses of a batch before they are averaged, and what else is to be reported.
///
/// The trainer takes the means itself, so they are right however the batch is cut into shards and
/// microbatches.
#[derive(Clone, Debug, Tree)]
#[must_use]
pub struct Loss {
    values: Tensor,
    weights: Option<Tensor>,
    metrics: BTreeMap<String, Tensor>,
}

/// The weighted sums of a [`Loss`], and the sum of the weights that turns them into means.
#[derive(Clone, Tree)]
pub(crate) struct Sums {
    pub(crate) loss: Tensor,
    pub(crate) weight: Tensor,
    pub(crate) metrics: BTreeMap<String, Tensor>,
}

impl Loss {
    /// A loss for each row, `[rows]`, or for each token or pixel of each row, `[rows, ..]`.
    #[track_caller]
    pub fn new(values: Tensor) -> Self {
        let values = if values.rank() == 0 && values.check().is_ok() {
            Tensor::invalid("a `Loss` takes a loss for each row, and not their sum or mean")
        } else {
            values.cast(DType::F32)
        };
        Self { values, weights: None, metrics: BTreeMap::new() }
    }

    /// Makes every mean a weighted one. `weights` has the losses' shape, and holds numbers, or bools
    /// that are false for padding.
    #[track_caller]
    pub fn weighted(self, weights: Tensor) -> Self {
        Self { weights: Some(self.check_shape("the weights", weights)), ..self }
    }

    /// Also reports the mean of `values`, which have the losses' shape, and may be bools.
    #[track_caller]
    pub fn metric(mut self, name: impl Into<String>, values: Tensor) -> Self {
        let name = name.into();
        let values = self.check_shape(&format!("the values of the metric `{name}`"), values);
        self.metrics.insert(name, values.cast(DType::F32));
        self
    }

    /// The same loss with a weight of zero for the rows before the scalar `first_row`.
    pub(crate) fn skip_rows(self, first_row: &Tensor) -> Self {
        let counts = Tensor::iota(DType::I32, self.values.shape(), 0).ge(first_row);
        let weights = match &self.weights {
            Some(weights) => counts.select(weights, 0),
            None => counts,
        };
        Self { weights: Some(weights), ..self }
    }

    pub(crate) fn sums(&self) -> Sums {
        let weight = match &self.weights {
            Some(weights) => weights.cast(DType::F32).sum(..),
            None => Tensor::full(DType::F32, [], self.values.ty().elements()),
        };
        Sums {
            loss: self.weighted_sum(&self.values),
            weight,
            metrics: self.metrics.map(|values| self.weighted_sum(values)),
        }
    }

    fn weighted_sum(&self, values: &Tensor) -> Tensor {
        match &self.weights {
            None => values.sum(..),
            // Unlike a product with zero, this also drops a NaN in the padding.
            Some(mask) if mask.dtype() == DType::Bool => mask.select(values, 0).sum(..),
            Some(weights) => (values * weights.cast(DType::F32)).sum(..),
        }
    }

    #[track_caller]
    fn check_shape(&self, what: &str, tensor: Tensor) -> Tensor {
        let has_failed = self.values.check().is_err() || tensor.check().is_err();
        if has_failed || tensor.shape() == self.values.shape() {
            return tensor;
        }
        Tensor::invalid(format!(
            "{what} have the shape {:?}, but the losses have {:?}",
            tensor.shape(),
            self.values.shape()
        ))
    }
}
