//! SIMD routines for training on CPUs, on slices and strided matrices.
//!
//! ```
//! use meshloom_kernels::{Addend, Gemm, Isa, Matrix, MatrixMut};
//!
//! let x = Matrix::new(&[1.0, 2.0, 3.0, 4.0], [2, 2]);
//! let bias = Matrix::strided(&[10.0, 20.0], [2, 2], [0, 1]);
//! let mut y = [0.0; 4];
//! Gemm::new(x, x.transposed())
//!     .plus(Addend::Matrix(bias))
//!     .run(Isa::best(), MatrixMut::new(&mut y, [2, 2]));
//! assert_eq!(y, [15.0, 31.0, 21.0, 45.0]);
//! ```
//!
//! Each routine is written once, compiled for AVX-512, AVX2 and the baseline (NEON on ARM), and
//! chosen by the [`Isa`] that it is given. Routines run on the calling thread: callers share out
//! rows, heads or rectangles among their own threads.

#![allow(unsafe_code)]

mod attention;
mod copy;
mod element;
mod gemm;
mod isa;
mod math;
mod matrix;
mod norm;
mod pointwise;
mod reduce;
mod scratch;
mod softmax;
mod window;

#[expect(deprecated)]
pub use attention::Attention;
pub use attention::{
    BackwardHead, Dropout, ForwardHead, FusedAttention, HeadOptions, Queries, QueryGradients,
};
pub use copy::copy_matrix;
pub use element::Element;
pub use gemm::{Addend, Epilogue, Factor, Gemm, peak_flops};
pub use isa::{Isa, prefetch};
pub use matrix::{Matrix, MatrixMut};
pub use norm::{Moments, norm, norm_backward};
pub use pointwise::{Narrow, Routine, Words};
pub use reduce::{accumulate, dot, max, sum};
pub use softmax::{log_sum_exp, scaled_softmax};
pub use window::Window;
