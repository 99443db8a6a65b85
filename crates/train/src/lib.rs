//! Data files, batches and the training loop.
//!
//! ```
//! use meshloom_train::{ModelSource, Recipe, Trainer};
//!
//! let runtime = meshloom_runtime::Runtime::new("reference")?;
//! let _current = runtime.enter();
//! let mut recipe = Recipe::new(ModelSource::StackedLinear { width: 8 });
//! (recipe.batch, recipe.steps) = (4, 5);
//! let mut trainer = Trainer::new(recipe, &runtime.mesh("tensor=2")?)?;
//! let mut losses = Vec::new();
//! while let Some(step) = trainer.step()? {
//!     losses.push(step.loss);
//! }
//! assert!(losses[4] < losses[0]);
//! assert_eq!(trainer.finish()?.traces, 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod axes;
mod builtin;
pub mod data;
mod error;
mod feed;
mod layout;
mod memory;
mod recipe;
mod report;
mod resume;
mod settings;
mod step;
mod trainer;

pub use axes::axis_traffic;
pub use error::{Error, Result};
pub use memory::check_memory;
pub use recipe::{Dataset, ModelSource, OptimizerKind, Recipe};
pub use report::{StepReport, Summary};
pub use resume::Resumed;
pub use settings::ChangedSetting;
pub use step::capture_step;
pub use trainer::Trainer;
