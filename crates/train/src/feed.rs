//! A source's batches, checked and split over the mesh.

use std::ops::Range;

use meshloom_mesh::Mesh;
use meshloom_tensor::Tree;

use crate::data::Batches;
use crate::step::check_rows;
use crate::{Result, TrainOptions};

pub(crate) struct Feed<B> {
    pub(crate) source: Box<dyn Batches<B>>,
    /// `None` leaves the batches to auto-sharding.
    mesh: Option<Mesh>,
}

impl<B: Tree> Feed<B> {
    pub(crate) fn new(source: Box<dyn Batches<B>>, options: &TrainOptions, mesh: &Mesh) -> Self {
        Self { source, mesh: (!options.compiler.auto).then(|| mesh.clone()) }
    }

    pub(crate) fn training_batch(&self, rows: Range<usize>) -> Result<B> {
        self.place(self.source.training_batch(rows.clone())?, rows.len())
    }

    pub(crate) fn held_out_batch(&self, rows: Range<usize>) -> Result<B> {
        self.place(self.source.held_out_batch(rows.clone())?, rows.len())
    }

    /// The bytes of the first `rows` training rows, for processes to compare.
    pub(crate) fn first_bytes(&self, rows: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for tensor in self.source.training_batch(0..rows)?.tensors() {
            bytes.extend(tensor.to_literal()?.bytes());
        }
        Ok(bytes)
    }

    fn place(&self, batch: B, rows: usize) -> Result<B> {
        check_rows(&batch, rows)?;
        Ok(match &self.mesh {
            Some(mesh) => self.source.shard(batch, mesh),
            None => batch,
        })
    }
}
