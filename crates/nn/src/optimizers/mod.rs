//! Optimizers with PyTorch's formulas.
//!
//! Rates and step counts are tensors, so changing them never recompiles. Each optimizer is only its
//! formula: [`parameters`] says which weights take a step and with which settings, and [`state`]
//! keeps what lasts between steps.

mod adamw;
mod parameters;
mod sgd;
mod state;

pub use self::adamw::AdamW;
pub use self::parameters::ParameterGroup;
pub use self::sgd::Sgd;
