//! Runs Meshloom's programs: device arrays, SPMD mode and metrics.
//!
//! A [`Runtime`] compiles a [`Computation`], which is a graph for one device and a mesh to spread
//! it over, and runs it on [`Array`]s.
//!
//! ```
//! use meshloom_ir::{Builder, DType, Literal, Type};
//! use meshloom_runtime::{Array, Computation, Runtime};
//! use meshloom_sharding::{Placement, spec};
//!
//! let runtime = Runtime::new("reference")?;
//! let mesh = runtime.mesh("x=2")?;
//! let mut b = Builder::new();
//! let x = b.input(Type::new(DType::F32, [3]));
//! let total = b.sum(x, &[0]);
//!
//! let halves = Placement::new(&mesh, spec!["x"].resolve(&mesh, 1)?.closed());
//! let input = Array::from_literal(&runtime, &Literal::new([3], &[1f32, 2., 4.])?, &halves)?;
//! let mut computation = Computation::new(b.finish([total])?, mesh);
//! computation.inputs[0] = halves.sharding().into();
//! let outputs = runtime.run(&*runtime.compile(computation)?, vec![input])?;
//! assert_eq!(outputs[0].to_literal()?.to_f64s(), [7.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod array;
mod cache;
mod check;
mod disk;
mod error;
mod executable;
mod indices;
mod launch;
mod metrics;
mod mode;
mod plan;
mod processes;
mod runtime;
mod settings;
mod source;

pub use array::{Array, Shard};
pub use error::{Error, Result};
pub use executable::Executable;
pub use indices::expect_in_range;
pub use meshloom_compile::{
    CompileOptions, Computation, PlannedCollective, PlannedTensor, human_bytes,
};
pub use metrics::{Metric, Metrics};
pub use mode::{Resident, SpmdOptions, disable_spmd, is_spmd, spmd_scope, use_spmd};
#[allow(deprecated)]
pub use plan::Plan;
pub use runtime::{Runtime, RuntimeGuard};
pub use settings::{Debugging, Settings};
pub use source::{DataSource, Region, copy_overlap, for_each_run};
