//! Partitioned programs, run by the interpreter against the unpartitioned graph.

mod generate;
mod harness;
mod random;
