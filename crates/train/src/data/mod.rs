//! From a user's files to the rows of a batch.

mod batches;
mod corpus;
mod files;
mod packing;
mod prefetch;
mod record;
mod rows;
mod sampler;
mod summary;
#[cfg(test)]
mod tests;
mod tokenize;
mod tokens;

pub use batches::{Batches, Examples};
pub(crate) use corpus::{Corpus, Reading};
pub use packing::TokenType;
pub use prefetch::Prefetch;
pub(crate) use rows::{Row, Rows};
pub use sampler::{Order, Sampler};
pub use summary::DataSummary;
pub use tokens::{Tokens, Vocabulary};
