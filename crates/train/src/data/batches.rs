//! Where a trainer's batches come from.

use std::ops::Range;

use meshloom_mesh::Mesh;
use meshloom_tensor::Tree;
use xxhash_rust::xxh3::Xxh3;

use super::Order;
use crate::{Error, Result, layout};

/// So many evenly spaced examples stand for all in a fingerprint.
const SAMPLED_EXAMPLES: usize = 64;

/// A source of batches of type `B`.
///
/// A row must depend on its number alone. The position in the data is then one integer, so a run
/// resumes exactly, also on another mesh or with another size of batch.
pub trait Batches<B: Tree>: Send + Sync {
    /// The batch of these training rows, which count on from the start of the run through all
    /// epochs. Every process is asked for all of them; with
    /// [`Tensor::deferred`](meshloom_tensor::Tensor::deferred), each reads only what it holds.
    fn training_batch(&self, rows: Range<usize>) -> Result<B>;

    /// The number of rows that are only evaluated.
    fn held_out_rows(&self) -> usize {
        0
    }

    /// The batch of these held-out rows.
    fn held_out_batch(&self, _rows: Range<usize>) -> Result<B> {
        Err(Error::Data("it has held-out rows, but no `held_out_batch`".into()))
    }

    /// Words that tell these data from others. A run that resumes with other words warns of it.
    fn fingerprint(&self) -> Result<String> {
        Ok("not recorded".into())
    }

    /// For [`Summary::tokens_per_second`](crate::Summary::tokens_per_second).
    fn tokens_per_row(&self) -> Option<usize> {
        None
    }

    /// For [`StepReport::counted_tokens`](crate::StepReport::counted_tokens).
    fn counted_tokens(&self, _rows: Range<usize>) -> Result<Option<usize>> {
        Ok(None)
    }

    /// The training rows of one pass over the data, for [`StepReport::epoch`](crate::StepReport::epoch).
    fn rows_per_epoch(&self) -> Option<usize> {
        None
    }

    /// `batch` split over `mesh`, unless auto-sharding does that. By default the rows go over `data`
    /// and `fsdp`, and each tensor's second dimension over `sequence`.
    fn shard(&self, batch: B, mesh: &Mesh) -> B {
        layout::shard_batch(&batch, mesh)
    }
}

/// Examples in memory, and a function that collates some of them into a batch.
#[must_use]
pub struct Examples<T, F> {
    training: Vec<T>,
    held_out: Vec<T>,
    collate: F,
    order: Order,
    seed: u64,
}

impl<T, F> Examples<T, F> {
    /// Each epoch takes every example once, in a new order. `collate` should give the same shapes
    /// for any examples, since each new shape compiles a new step.
    pub fn new<B>(training: Vec<T>, collate: F) -> Self
    where
        F: Fn(&[&T]) -> B,
    {
        Self { training, held_out: Vec::new(), collate, order: Order::Shuffled, seed: 0 }
    }

    /// Adds examples that are only evaluated.
    pub fn held_out(self, held_out: Vec<T>) -> Self {
        Self { held_out, ..self }
    }

    /// Chooses the order of the training examples, and the seed of a shuffled one.
    pub fn order(self, order: Order, seed: u64) -> Self {
        Self { order, seed, ..self }
    }
}

impl<T, B, F> Batches<B> for Examples<T, F>
where
    T: Send + Sync,
    B: Tree,
    F: Fn(&[&T]) -> B + Send + Sync,
{
    fn training_batch(&self, rows: Range<usize>) -> Result<B> {
        let count = self.training.len();
        if count == 0 {
            return Err(Error::Data("there are no examples to train on".into()));
        }
        let examples: Vec<&T> =
            rows.map(|row| &self.training[self.order.index(row, count, self.seed)]).collect();
        Ok((self.collate)(&examples))
    }

    fn held_out_rows(&self) -> usize {
        self.held_out.len()
    }

    fn rows_per_epoch(&self) -> Option<usize> {
        Some(self.training.len())
    }

    fn held_out_batch(&self, rows: Range<usize>) -> Result<B> {
        let missing = || Error::Data(format!("there are no held-out rows {rows:?}"));
        let examples: Vec<&T> =
            self.held_out.get(rows.clone()).ok_or_else(missing)?.iter().collect();
        Ok((self.collate)(&examples))
    }

    fn fingerprint(&self) -> Result<String> {
        let count = self.training.len();
        let mut hasher = Xxh3::new();
        for example in self.training.iter().step_by(count.div_ceil(SAMPLED_EXAMPLES).max(1)) {
            for tensor in (self.collate)(&[example]).tensors() {
                hasher.update(tensor.to_literal()?.bytes());
            }
        }
        let Self { order, seed, .. } = self;
        Ok(format!(
            "{count} examples with the hash {:016x}, {order:?} by seed {seed}",
            hasher.digest()
        ))
    }
}
