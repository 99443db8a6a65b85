//! Batches as tensors. Each process reads only the rows that its devices hold.

use std::sync::Arc;

use meshloom_ir::{DType, Type};
use meshloom_mesh::Mesh;
use meshloom_models::{StackedLinear, Tokenizer};
use meshloom_runtime::Region;
use meshloom_tensor::{Tensor, Tree};

use crate::data::{Order, Sampler, Tokens, Vocabulary};
use crate::layout::mark_rows;
use crate::step::{Batch, Model, Provenance};
use crate::{Dataset, ModelSource, Recipe, Result, builtin};

pub(crate) enum Feed {
    Rows(Box<Rows>),
    Fixed(Batch),
}

pub(crate) struct Rows {
    sampler: Arc<Sampler>,
    recipe: Recipe,
    mesh: Mesh,
}

impl Feed {
    pub(crate) fn new(
        recipe: &Recipe,
        mesh: &Mesh,
        model: &Model,
        origin: Option<&Provenance>,
    ) -> Result<Self> {
        let size = match (model, &recipe.model) {
            (Model::Language(model), _) => model.vocabulary(),
            (_, &ModelSource::StackedLinear { width }) => {
                let [inputs, targets] = StackedLinear::batch([recipe.batch, recipe.seq, width]);
                return Ok(Self::Fixed(
                    Batch { inputs, targets }.map(|rows| mark_rows(recipe, mesh, rows)),
                ));
            }
            _ => unreachable!("the model was made from this recipe"),
        };
        let repo = origin.and_then(|origin| origin.repo.as_ref());
        let ends =
            origin.map(|origin| origin.config.end_of_text()).transpose()?.unwrap_or_default();
        let tokenizer = || repo.map_or(Ok(Tokenizer::bytes()), |repo| repo.tokenizer());
        let vocabulary =
            Vocabulary { size, end_of_text: ends.first().copied(), tokenizer: &tokenizer };
        let tokens = match &recipe.data {
            Dataset::BuiltIn => {
                Tokens::of_text("the built-in text", &builtin::text(), &vocabulary)?
            }
            Dataset::Synthetic => Tokens::synthetic(size),
            Dataset::File(path) => Tokens::open(path, &vocabulary)?,
        };
        let sampler = Sampler::new(
            tokens,
            (recipe.batch, recipe.seq),
            recipe.order,
            recipe.seed,
            recipe.held_out,
        )?;
        Ok(Self::Rows(
            Rows { sampler: sampler.into(), recipe: recipe.clone(), mesh: mesh.clone() }.into(),
        ))
    }

    /// Batches of the right types and layouts, without the recipe's data.
    pub(crate) fn placeholder(recipe: &Recipe, mesh: &Mesh, model: &Model) -> Result<Self> {
        let recipe =
            Recipe { data: Dataset::Synthetic, order: Order::Sequential, ..recipe.clone() };
        Self::new(&recipe, mesh, model, None)
    }

    /// Words that tell this data from other data by its contents.
    pub(crate) fn fingerprint(&self) -> String {
        match self {
            Self::Rows(rows) => rows.sampler.tokens().fingerprint(),
            Self::Fixed(_) => "one fixed batch".into(),
        }
    }

    /// The batch that starts at training row `first`.
    pub(crate) fn training_batch(&self, first: usize) -> Batch {
        match self {
            Self::Rows(rows) => rows.batch(first, Sampler::training_row),
            Self::Fixed(batch) => batch.clone(),
        }
    }

    /// The full batches of held-out rows, up to the recipe's limit.
    pub(crate) fn held_out_batches(&self) -> Vec<Batch> {
        let Self::Rows(rows) = self else { return Vec::new() };
        let Recipe { batch, eval_batches, .. } = rows.recipe;
        let count = (rows.sampler.held_out_rows() / batch).min(eval_batches);
        (0..count).map(|index| rows.batch(index * batch, Sampler::held_out_row)).collect()
    }
}

impl Rows {
    fn batch(&self, first: usize, row: fn(&Sampler, usize) -> Result<Vec<i32>>) -> Batch {
        let [inputs, targets] = [0, 1].map(|shift| {
            let (sampler, ty) =
                (self.sampler.clone(), Type::new(DType::I32, [self.recipe.batch, self.recipe.seq]));
            let ids = Tensor::deferred(ty, move |region: &Region, out: &mut [u8]| {
                let mut slots = out.as_chunks_mut().0.iter_mut();
                for index in region[0].clone() {
                    let window = row(&sampler, first + index)
                        .map_err(|e| meshloom_runtime::Error::Data(e.to_string()))?;
                    window[shift..][region[1].clone()]
                        .iter()
                        .zip(&mut slots)
                        .for_each(|(id, slot)| *slot = id.to_le_bytes());
                }
                Ok(())
            });
            mark_rows(&self.recipe, &self.mesh, &ids)
        });
        Batch { inputs, targets }
    }
}
