//! Data files, batches and the training loop.

pub mod data;
mod error;

pub use error::{Error, Result};
