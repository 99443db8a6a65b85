//! The compiler on graphs that are built by hand or at random, without the front end.

mod decisions;
mod generate;
mod harness;
mod random;
mod texts;
