//! Write a model once, for one device, and train it on a mesh of many. Every layout gives the
//! one-device answer.
//!
//! ```
//! use meshloom::nn::{AdamW, Linear};
//! use meshloom::prelude::*;
//!
//! #[derive(Clone, Tree)]
//! struct Mlp {
//!     up: Linear,
//!     down: Linear,
//! }
//!
//! impl Mlp {
//!     fn loss(&self, x: &Tensor) -> Tensor {
//!         (self.down.forward(&self.up.forward(x).relu()) - x).square().mean(..)
//!     }
//! }
//!
//! let mesh = Runtime::current()?.mesh("data=2,tensor=2")?;
//! let layout = Layout::new()
//!     .rule("up.weight", spec!["tensor", _])
//!     .rule("down.weight", spec![_, "tensor"]);
//! let rng = &mut Rng::new(0);
//! let model = Mlp { up: Linear::new(rng, 8, 32), down: Linear::new(rng, 32, 8) };
//! let model = model.shard(&mesh, &layout)?;
//! let mut state = (AdamW::new(&model, 1e-2), model);
//!
//! let step = compile_mut(|(optimizer, model): &mut (AdamW<Mlp>, Mlp), x: &Tensor| {
//!     let (loss, gradients) = value_and_grad(model, |model| model.loss(x));
//!     optimizer.update(model, &gradients);
//!     loss
//! });
//! let x = rng.normal([16, 8], 1.0).mark_sharding(&mesh, spec!["data", _]);
//! let first: f32 = step.call(&mut state, &x)?.item()?;
//! let second: f32 = step.call(&mut state, &x)?.item()?;
//! assert!(second < first);
//! # Ok::<(), meshloom::Error>(())
//! ```
//!
//! This crate only gathers the others, and links the backends that its features name.

#[cfg(feature = "cpu")]
pub use meshloom_backend_cpu as cpu;
#[cfg(feature = "gpu")]
pub use meshloom_backend_gpu as gpu;
#[cfg(feature = "tpu")]
pub use meshloom_backend_tpu as tpu;
#[cfg(feature = "xla-cpu")]
pub use meshloom_pjrt as pjrt;
#[doc(inline)]
pub use meshloom_tensor::{Error, Result};
pub use prelude::*;
pub use {
    meshloom_autodiff as autodiff, meshloom_autoshard as autoshard, meshloom_backend as backend,
    meshloom_capture as capture, meshloom_checkpoint as checkpoint, meshloom_compile as compiler,
    meshloom_ir as ir, meshloom_mesh as mesh, meshloom_mpi as mpi, meshloom_nn as nn,
    meshloom_pipeline as pipeline, meshloom_runtime as runtime, meshloom_sharding as sharding,
    meshloom_spmd as spmd, meshloom_stablehlo as stablehlo, meshloom_tensor as tensor,
    meshloom_tensor::tree,
};
#[cfg(feature = "models")]
pub use {meshloom_hub as hub, meshloom_models as models, meshloom_train as train};

/// What most programs need.
pub mod prelude {
    pub use meshloom_capture::{
        CaptureOptions, Compiled, CompiledMut, Pipeline, Recheck, compile, compile_mut,
    };
    pub use meshloom_ir::DType;
    pub use meshloom_macros::FacadeTree as Tree;
    pub use meshloom_mesh::{Device, Mesh};
    pub use meshloom_runtime::{
        Metric, Runtime, SpmdOptions, disable_spmd, is_spmd, spmd_scope, use_spmd,
    };
    pub use meshloom_sharding::{Placement, Spec, spec};
    pub use meshloom_tensor::tree::Tree;
    pub use meshloom_tensor::{
        Key, Layout, Rng, Tensor, auto_policy, cond, custom_gradient, distribute_module,
        forward_batched, remat, scan, scope, shard_map, value_and_grad, value_and_grad_batched,
        value_and_grad_batched_with, value_and_grad_with,
    };
}
