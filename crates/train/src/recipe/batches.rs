//! The data of the built-in models, as [`Batches`].

use std::ops::Range;
use std::sync::Arc;

use meshloom_ir::{DType, Type};
use meshloom_mesh::Mesh;
use meshloom_models::StackedLinear;
use meshloom_runtime::Region;
use meshloom_tensor::Tensor;

use super::{Batch, Recipe};
use crate::data::{Batches, Sampler, Tokens};
use crate::{Result, layout};

/// Windows of a stream of tokens. Each process reads only the rows that its devices hold.
pub(super) struct TokenBatches {
    sampler: Arc<Sampler>,
    batch: usize,
    seq: usize,
}

/// [`Sampler::training_row`] or [`Sampler::held_out_row`].
type ReadRow = fn(&Sampler, usize) -> Result<Vec<i32>>;

impl TokenBatches {
    pub(super) fn new(tokens: Tokens, recipe: &Recipe) -> Result<Self> {
        let Recipe { batch, seq, order, seed, held_out, .. } = *recipe;
        let sampler = Sampler::new(tokens, (batch, seq), order, seed, held_out)?;
        Ok(Self { sampler: sampler.into(), batch, seq })
    }

    /// A window has one token more than a row. The inputs lack its last, and the targets its first.
    fn batch(&self, rows: Range<usize>, read_row: ReadRow) -> Batch {
        Batch::new(self.ids(rows.clone(), read_row, 0), self.ids(rows, read_row, 1))
    }

    fn ids(&self, rows: Range<usize>, read_row: ReadRow, skipped: usize) -> Tensor {
        let sampler = self.sampler.clone();
        let ty = Type::new(DType::I32, [rows.len(), self.seq]);
        Tensor::deferred(ty, move |region: &Region, out: &mut [u8]| {
            let mut slots = out.as_chunks_mut().0.iter_mut();
            for row in region[0].clone() {
                let window = read_row(&sampler, rows.start + row)
                    .map_err(|error| meshloom_runtime::Error::Data(error.to_string()))?;
                for (id, slot) in window[skipped..][region[1].clone()].iter().zip(&mut slots) {
                    *slot = id.to_le_bytes();
                }
            }
            Ok(())
        })
    }
}

impl Batches<Batch> for TokenBatches {
    fn training_batch(&self, rows: Range<usize>) -> Result<Batch> {
        Ok(self.batch(rows, Sampler::training_row))
    }

    /// Only full batches are evaluated.
    fn held_out_rows(&self) -> usize {
        self.sampler.held_out_rows() / self.batch * self.batch
    }

    fn held_out_batch(&self, rows: Range<usize>) -> Result<Batch> {
        Ok(self.batch(rows, Sampler::held_out_row))
    }

    fn fingerprint(&self) -> Result<String> {
        Ok(self.sampler.tokens().fingerprint())
    }

    fn tokens_per_row(&self) -> Option<usize> {
        Some(self.seq)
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

    fn shard(&self, batch: Batch, _mesh: &Mesh) -> Batch {
        batch
    }
}
