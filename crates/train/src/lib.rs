//! The training loop for any model, with data files and recipes for the built-in ones.
//!
//! A [`Trainer`] takes a [`Model`], its [`Batches`](data::Batches) and [`TrainOptions`];
//! `docs/own-model.md` shows them at work. A [`Recipe`] stands for all three:
//!
//! ```
//! use meshloom_train::{ModelSource, Recipe, Trainer};
//!
//! let runtime = meshloom_runtime::Runtime::new("reference")?;
//! let _current = runtime.enter();
//! let mut recipe = Recipe::new(ModelSource::StackedLinear { width: 8 });
//! recipe.batch = 4;
//! recipe.steps = 5;
//! let mut trainer = Trainer::new(recipe, &runtime.mesh("tensor=2")?)?;
//! let mut losses = Vec::new();
//! while let Some(step) = trainer.step()? {
//!     losses.push(step.loss);
//! }
//! assert!(losses[4] < losses[0]);
//! assert_eq!(trainer.finish()?.traces, 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod data;
mod error;
mod events;
mod feed;
mod layout;
mod memory;
mod model;
mod options;
mod recipe;
mod report;
mod resume;
mod settings;
mod signals;
mod step;
mod trainer;

pub use error::{Error, Result};
pub use events::EventLog;
pub use layout::axis_traffic;
pub use memory::{MemoryUse, check_memory};
pub use model::{Loss, Model};
pub use options::{OptimizerKind, TrainOptions};
pub use recipe::{Batch, Dataset, ModelSource, Recipe, RecipeModel, capture_step};
pub use report::{Scores, StepReport, Summary, Trained};
pub use resume::Resumed;
pub use settings::ChangedSetting;
pub use signals::StopSignals;
pub use trainer::Trainer;
