//! Partition specs, shard arithmetic and XLA's sharding strings.

mod sharding;

pub use sharding::{Constraint, Sharding};
