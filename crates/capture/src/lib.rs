//! Captures a function of tensors as one graph, and runs the compiled program from then on.
//!
//! ```
//! use meshloom_capture::compile_mut;
//! use meshloom_runtime::Runtime;
//! use meshloom_tensor::Tensor;
//!
//! let _current = Runtime::new("reference")?.enter();
//! let step = compile_mut(|total: &mut Tensor, x: &Tensor| *total = &*total + x);
//! let mut total = Tensor::scalar(0f32);
//! for x in [1f32, 2., 4.] {
//!     step.call(&mut total, &Tensor::scalar(x))?;
//! }
//! assert_eq!((total.item::<f32>()?, step.traces()), (7.0, 1));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod cache;
mod compiled;
mod guards;
mod options;
mod pipeline;
mod program;

pub use compiled::{Compiled, CompiledMut, compile, compile_mut};
pub use options::{CaptureOptions, Recheck};
pub use pipeline::Pipeline;
