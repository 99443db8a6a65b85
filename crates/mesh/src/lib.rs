//! Named axes over devices, and hardware targets as data.

mod axis;
mod target;

pub use axis::{Axes, Axis};
pub use target::{Link, Target};
