//! The data of the built-in models, as [`Batches`].

use std::ops::Range;
use std::sync::Arc;

use meshloom_ir::{DType, Type};
use meshloom_mesh::Mesh;
use meshloom_models::StackedLinear;
use meshloom_runtime::Region;
use meshloom_tensor::Tensor;

use super::{Batch, Recipe};
use crate::data::{Batches, Corpus, Order, Row, Rows};
use crate::{Result, layout};

/// Rows of tokens. Each process reads only those that its devices hold.
pub(super) struct TokenBatches {
    pub(super) training: Arc<Rows>,
    held_out: Arc<Rows>,
    /// The rows of an epoch and of an evaluation. Those past the data's own count for nothing.
    epoch_rows: usize,
    evaluated_rows: usize,
    order: Order,
    seed: u64,
    seq: usize,
    is_packed: bool,
}

impl TokenBatches {
    /// `evaluation` takes the place of a held-out fraction.
    pub(super) fn new(corpus: Corpus, evaluation: Option<Corpus>, recipe: &Recipe) -> Result<Self> {
        let Recipe { batch, seq, order, seed, pack, epochs, .. } = *recipe;
        let fewest = if epochs.is_some() { 1 } else { batch };
        let [training, mut held_out] = Rows::split(corpus, seq, pack, fewest, recipe.held_out)?;
        // Of a stream's held-out end, only full batches are evaluated.
        let drops_rest = held_out.are_windows() && evaluation.is_none() && held_out.len() >= batch;
        if let Some(corpus) = evaluation {
            [held_out, _] = Rows::split(corpus, seq, pack, 1, 0.0)?;
        }
        Ok(Self {
            epoch_rows: training.len().next_multiple_of(if epochs.is_some() { batch } else { 1 }),
            evaluated_rows: match drops_rest {
                true => held_out.len() / batch * batch,
                false => held_out.len().next_multiple_of(batch),
            },
            training: training.into(),
            held_out: held_out.into(),
            order,
            seed,
            seq,
            is_packed: pack,
        })
    }

    /// Which of the data's rows is row `row` of the run, unless that only fills a batch.
    fn training_index(&self, row: usize) -> Option<usize> {
        let count = self.training.len();
        let epoch = row / self.epoch_rows;
        let within = row % self.epoch_rows;
        (within < count).then(|| self.order.index(epoch * count + within, count, self.seed))
    }

    fn batch(&self, rows: &Arc<Rows>, indices: Arc<[Option<usize>]>) -> Batch {
        let tensor = |part: fn(Row) -> Vec<i32>| {
            let (rows, indices, seq) = (rows.clone(), indices.clone(), self.seq);
            let ty = Type::new(DType::I32, [indices.len(), seq]);
            Tensor::deferred(ty, move |region: &Region, out: &mut [u8]| {
                let mut slots = out.as_chunks_mut().0.iter_mut();
                for index in &indices[region[0].clone()] {
                    let row = index.map_or(Ok(Row::default()), |index| rows.row(index));
                    let row =
                        row.map_err(|error| meshloom_runtime::Error::Data(error.to_string()))?;
                    let values = part(row.filled(seq));
                    for (value, slot) in values[region[1].clone()].iter().zip(&mut slots) {
                        *slot = value.to_le_bytes();
                    }
                }
                Ok(())
            })
        };
        let mut batch = Batch::new(tensor(|row| row.inputs), tensor(|row| row.targets));
        batch.positions = self.is_packed.then(|| tensor(|row| row.positions));
        batch
    }
}

impl Batches<Batch> for TokenBatches {
    fn training_batch(&self, rows: Range<usize>) -> Result<Batch> {
        Ok(self.batch(&self.training, rows.map(|row| self.training_index(row)).collect()))
    }

    fn held_out_rows(&self) -> usize {
        self.evaluated_rows
    }

    fn held_out_batch(&self, rows: Range<usize>) -> Result<Batch> {
        let indices = rows.map(|row| (row < self.held_out.len()).then_some(row));
        Ok(self.batch(&self.held_out, indices.collect()))
    }

    fn fingerprint(&self) -> Result<String> {
        Ok(self.training.corpus.fingerprint())
    }

    fn tokens_per_row(&self) -> Option<usize> {
        Some(self.seq)
    }

    fn counted_tokens(&self, rows: Range<usize>) -> Result<Option<usize>> {
        let indices = rows.filter_map(|row| self.training_index(row));
        indices.map(|index| self.training.counted(index)).sum::<Result<_>>().map(Some)
    }

    fn rows_per_epoch(&self) -> Option<usize> {
        Some(self.epoch_rows)
    }
}

/// The one batch of the benchmark. It is split once, and then stays on its devices.
pub(super) struct FixedBatch(Batch);

impl FixedBatch {
    pub(super) fn new(recipe: &Recipe, width: usize, mesh: &Mesh) -> Self {
        let [inputs, targets] = StackedLinear::batch([recipe.batch, recipe.seq, width]);
        let batch = Batch::new(inputs, targets);
        Self(if recipe.compiler.auto { batch } else { layout::shard_batch(&batch, mesh) })
    }
}

impl Batches<Batch> for FixedBatch {
    fn training_batch(&self, _rows: Range<usize>) -> Result<Batch> {
        Ok(self.0.clone())
    }

    fn fingerprint(&self) -> Result<String> {
        Ok("one fixed batch".into())
    }

    fn tokens_per_row(&self) -> Option<usize> {
        Some(self.0.inputs.dim(1))
    }

    fn counted_tokens(&self, rows: Range<usize>) -> Result<Option<usize>> {
        Ok(self.tokens_per_row().map(|tokens| tokens * rows.len()))
    }

    fn rows_per_epoch(&self) -> Option<usize> {
        Some(self.0.inputs.dim(0))
    }

    fn shard(&self, batch: Batch, _mesh: &Mesh) -> Batch {
        batch
    }
}
