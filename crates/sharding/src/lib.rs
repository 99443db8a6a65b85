//! Partition specs, shard arithmetic and XLA's sharding strings.
//!
//! A [`Spec`] is what a user writes. On a mesh it resolves to a [`Constraint`], which the compiler
//! completes to a [`Sharding`]. A [`Placement`] is a sharding on actual devices.
//!
//! ```
//! use meshloom_mesh::{Device, Mesh};
//! use meshloom_sharding::{Placement, spec};
//!
//! let mesh = Mesh::new((0..4).map(|id| Device::new("cpu", id)), [("x", 2), ("y", 2)])?;
//! let sharding = spec!["y", _].resolve(&mesh, 2)?.closed();
//! assert_eq!(sharding.region(&[5, 3], 1), [3..5, 0..3]);
//! let placement = Placement::new(&mesh, sharding);
//! assert_eq!(placement.to_xla(), "{devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}");
//! # Ok::<(), meshloom_sharding::Error>(())
//! ```

mod error;
mod picture;
mod placement;
mod sharding;
mod spec;
mod xla;

pub use error::{Error, Result};
pub use meshloom_mesh as mesh;
pub use placement::Placement;
pub use sharding::{Constraint, Sharding};
pub use spec::{Entry, Spec};
pub use xla::XlaSharding;
