//! GPT-2, Llama and its relatives, and ResNet, with their layouts and adapters.
//!
//! Each model is plain code for one device. Its layout is a separate list of rules.
//!
//! ```
//! use meshloom_models::{Config, LanguageModel};
//! use meshloom_tensor::{Rng, Tensor, Tree};
//!
//! let runtime = meshloom_runtime::Runtime::new("reference")?;
//! let _current = runtime.enter();
//! let mesh = runtime.mesh("tensor=2")?;
//! let json = r#"{"model_type": "gpt2", "vocab_size": 11, "n_embd": 8, "n_head": 2, "n_layer": 1}"#;
//! let model = LanguageModel::new(&Config::parse(json, "a string".as_ref())?, &mut Rng::new(0))?;
//! let model = model.shard(&mesh, &model.layout(&mesh))?;
//! let logits = model.logits(&Tensor::new([1, 3], &[4, 0, 7]));
//! assert_eq!(logits.to_literal()?.ty().shape, [1, 3, 11]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod adapter;
mod generate;
mod gpt2;
mod language;
mod llama;
mod resnet;
mod settings;
mod stacked;
mod stored;

pub use adapter::{Adapter, LoraOptions};
pub use generate::Generator;
pub use gpt2::Gpt2;
pub use language::LanguageModel;
pub use llama::Llama;
#[cfg(feature = "hub")]
pub use meshloom_hub::Tokenizer;
pub use meshloom_hub::{Config, Error, Export, Repo, Result, TextReader};
pub use resnet::ResNet;
pub use stacked::StackedLinear;
