//! Lazy tensors, trees of them, their layouts and their gradients.
//!
//! ```
//! use meshloom_runtime::Runtime;
//! use meshloom_sharding::spec;
//! use meshloom_tensor::{Tensor, value_and_grad};
//!
//! let runtime = Runtime::new("reference")?;
//! let _current = runtime.enter();
//! let x = Tensor::new([3], &[1f32, 2., 3.]).mark_sharding(&runtime.mesh("x=2")?, spec!["x"]);
//! let (loss, gradient) = value_and_grad(&x, |x| (x * x).sum(..));
//! assert_eq!(loss.item::<f32>()?, 14.0);
//! assert_eq!(gradient.to_vec::<f32>()?, [2.0, 4.0, 6.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

extern crate self as meshloom_tensor;

mod attention;
mod control;
mod create;
mod custom;
mod display;
mod error;
mod evaluate;
mod flatten;
pub mod frontend;
mod gradient;
mod layout;
mod manual;
mod op_name;
mod ops;
mod pattern;
mod place;
mod random;
mod reach;
mod role;
mod tensor;
pub mod trace;
pub mod tree;

pub use attention::{Attended, Attention};
pub use control::{cond, scan};
pub use custom::{Backward, TensorOp, custom_gradient};
pub use error::{Error, Result};
pub use gradient::{
    forward_batched, remat, value_and_grad, value_and_grad_batched, value_and_grad_batched_with,
    value_and_grad_with,
};
pub use layout::{Layout, auto_policy, distribute_module};
pub use manual::{Peers, shard_map};
pub use meshloom_macros::Tree;
pub use op_name::OpName;
pub use ops::{Convolution, Dim, Dims, Operand};
pub use random::{Key, Rng};
pub use role::Role;
pub use tensor::Tensor;
pub use trace::scope;
pub use tree::Tree;
