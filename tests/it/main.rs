//! The tests that cross crates, with one module a topic.

mod accelerators;
mod auto;
mod capture;
mod checkpoints;
mod control;
mod disk_cache;
mod graphs;
mod indexing;
mod models;
mod ops;
mod partial_sums;
mod pipelines;
mod placement;
#[cfg(feature = "mpi")]
mod processes;
mod random;
mod recheck;
mod reshape;
mod spmd_mode;
mod support;
mod training;
mod uneven;
