//! GPT-2, Llama and ResNet, their layouts, and Hugging Face's files.

mod config;
mod error;
mod hub;
mod text;
mod tokenizer;

pub use config::Config;
pub use error::{Error, Result};
pub use hub::Repo;
pub use text::TextReader;
pub use tokenizer::Tokenizer;
