//! From a user's file to the rows of a batch.

mod batches;
mod npy;
mod prefetch;
mod sampler;
mod tokenize;
mod tokens;

pub use batches::{Batches, Examples};
pub use prefetch::Prefetch;
pub use sampler::{Order, Sampler};
pub use tokens::{Tokens, Vocabulary};
