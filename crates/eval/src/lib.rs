//! The slow, obvious interpreter that everything else is tested against.
//!
//! It computes each op in `f64` or `i128`, and rounds once to the result's type.
//!
//! ```
//! use meshloom_ir::{Builder, DType, Literal, Type};
//!
//! let mut b = Builder::new();
//! let x = b.input(Type::new(DType::F32, [3]));
//! let total = b.sum(x, &[0]);
//! let outputs = meshloom_eval::run(&b.finish([total])?, &[Literal::new([3], &[1f32, 2., 4.])?])?;
//! assert_eq!(outputs[0].to_f64s(), [7.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod collective;
mod contraction;
mod elementwise;
mod index;
mod indexing;
mod interpreter;
mod memory;
mod movement;
mod ordering;
mod reduction;

pub use interpreter::{op, run, run_on_devices};

/// Why a graph could not be evaluated.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An op does not accept its operands, or memory ran out.
    #[error(transparent)]
    Ir(#[from] meshloom_ir::Error),
    /// The inputs are not of the graph's types.
    #[error("the program takes {wanted}, but was given {given}")]
    Inputs {
        /// The graph's types.
        wanted: String,
        /// The inputs' types.
        given: String,
    },
    /// The op means something only to a pass, which has not run.
    #[error("`{0}` cannot be evaluated before the compiler has lowered it")]
    NotLowered(String),
    /// Some devices of a group do not exist, or took another branch.
    #[error("a collective waits for a device that never reaches it")]
    MissingPeer,
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
