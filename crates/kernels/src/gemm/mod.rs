//! Matrix products.

mod arithmetic;
mod blocked;
mod factor;
mod micro;
mod pack;
#[cfg(test)]
mod tests;
mod thin;

use std::ops::Range;

use pulp::Simd;

use self::arithmetic::Fma;
pub use self::factor::Factor;
use crate::isa::{Isa, Level};
use crate::{Element, Matrix, MatrixMut};

/// The product `alpha * a * b + addend`, summed in `f32`.
///
/// If both factors are bfloat16, it uses the processor's instructions for that type where they are
/// faster. Those take subnormal numbers as zero.
#[derive(Clone, Copy, Debug)]
pub struct Gemm<'a> {
    a: Factor<'a>,
    b: Factor<'a>,
    alpha: f32,
    addend: Addend<'a>,
    upcoming: &'a [Matrix<'a>],
}

/// What is added to a product.
#[derive(Clone, Copy, Debug)]
pub enum Addend<'a> {
    /// Nothing: the output is overwritten.
    Zero,
    /// What the output already holds.
    Output,
    /// A matrix with contiguous rows. With a row stride of zero it is a bias.
    Matrix(Matrix<'a>),
}

impl<'a> Addend<'a> {
    /// Its elements, for a product that is written to `c`.
    #[inline]
    fn matrix(self, c: &MatrixMut<'_>) -> Option<Matrix<'a>> {
        match self {
            Self::Zero => None,
            Self::Output => {
                // SAFETY: only its addresses are used, and each is read just before it is written.
                Some(unsafe { Matrix::from_raw(c.data, [c.rows, c.cols], [c.row_stride, 1]) })
            }
            Self::Matrix(matrix) => Some(matrix),
        }
    }
}

/// Called with the rows and columns of each finished block of the output, while it is in cache.
pub type Epilogue<'a> = &'a mut dyn FnMut(Range<usize>, Range<usize>);

impl<'a> Gemm<'a> {
    /// The plain product. Panics if the inner sizes differ.
    pub fn new(a: Matrix<'a>, b: Matrix<'a>) -> Self {
        Self::of_factors(a.into(), b.into())
    }

    /// The product of tensors that are read as matrices. Panics if the inner sizes differ.
    pub fn of_factors(a: Factor<'a>, b: Factor<'a>) -> Self {
        assert_eq!(a.cols.len, b.rows.len, "the inner sizes differ");
        Self { a, b, alpha: 1.0, addend: Addend::Zero, upcoming: &[] }
    }

    /// Multiplies the product by `alpha`.
    #[must_use]
    pub fn scaled(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// Adds `addend` to the product. Panics if a matrix has the wrong shape, strided rows, or
    /// elements other than `f32`.
    #[must_use]
    pub fn plus(self, addend: Addend<'a>) -> Self {
        if let Addend::Matrix(matrix) = addend {
            assert_eq!([matrix.rows, matrix.cols], [self.a.rows.len, self.b.cols.len]);
            assert_eq!(matrix.element, Element::F32);
            assert!(matrix.col_stride == 1 || matrix.cols <= 1, "the addend's rows are strided");
        }
        Self { addend, ..self }
    }

    /// Names matrices, shaped like the output, that an epilogue is going to use. Each tile of
    /// them is fetched from memory while that tile of the product is computed.
    #[must_use]
    pub fn prefetching(self, upcoming: &'a [Matrix<'a>]) -> Self {
        Self { upcoming, ..self }
    }

    /// The product that gives one rectangle of the output. Threads share work by rectangles.
    #[must_use]
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let addend = match self.addend {
            Addend::Matrix(matrix) => Addend::Matrix(matrix.block(rows.clone(), cols.clone())),
            other => other,
        };
        let depth = self.a.cols.len;
        Self { a: self.a.block(rows, 0..depth), b: self.b.block(0..depth, cols), addend, ..self }
    }

    /// Writes the result to `c`. Panics if it has the wrong shape.
    pub fn run(self, isa: Isa, c: MatrixMut<'_>) {
        self.run_with(isa, c, &mut |_, _| {});
    }

    /// Like [`Gemm::run`], and calls `epilogue` on blocks that cover the output exactly once.
    pub fn run_with(self, isa: Isa, c: MatrixMut<'_>, epilogue: Epilogue<'_>) {
        let shape = [self.a.rows.len, self.b.cols.len];
        assert_eq!([c.rows, c.cols], shape, "the output has the wrong shape");
        if c.rows == 0 || c.cols == 0 {
            return;
        }
        if let Some(b) = thin::suits(&self) {
            thin::multiply(isa, &self, b, &c);
            return epilogue(0..c.rows, 0..c.cols);
        }
        match isa.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16(simd) if self.a.element.is_bf16() && self.b.element.is_bf16() => {
                // SAFETY: this level is made only for a processor that has the instruction.
                let pairs = unsafe { arithmetic::PairDot::new(simd) };
                blocked::multiply::<_, 8>(pairs, isa, &self, &c, epilogue)
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16(simd) | Level::Avx512(simd) => {
                blocked::multiply::<_, 8>(Fma(simd), isa, &self, &c, epilogue)
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(simd) => blocked::multiply::<_, 4>(Fma(simd), isa, &self, &c, epilogue),
            #[cfg(target_arch = "aarch64")]
            Level::Neon(simd) => blocked::multiply::<_, 8>(Fma(simd), isa, &self, &c, epilogue),
            Level::Portable => {
                blocked::multiply::<_, 4>(Fma(pulp::Scalar128b), isa, &self, &c, epilogue)
            }
        }
    }
}

/// `0..total` in steps; one empty step if `total` is zero.
#[inline(always)]
fn steps(total: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..total.max(1)).step_by(step).map(move |start| start..total.min(start + step))
}

/// Runs `rounds` of independent multiply-adds on registers alone, and returns the FLOPs done.
/// Timing it gives a core's peak.
pub fn peak_flops(isa: Isa, rounds: usize) -> usize {
    fn spin<S: Simd>(simd: S, rounds: usize) -> usize {
        simd.vectorize(
            #[inline(always)]
            move || {
                let factor = std::hint::black_box(simd.splat_f32s(0.5));
                let mut sums = std::hint::black_box([factor; 12]).map(|sum| sum);
                for _ in 0..rounds {
                    for sum in &mut sums {
                        *sum = simd.mul_add_e_f32s(factor, factor, *sum);
                    }
                }
                std::hint::black_box(sums).len() * rounds * 2 * S::F32_LANES
            },
        )
    }
    match isa.0 {
        #[cfg(target_arch = "x86_64")]
        Level::Avx512Bf16(simd) | Level::Avx512(simd) => spin(simd, rounds),
        #[cfg(target_arch = "x86_64")]
        Level::Avx2(simd) => spin(simd, rounds),
        #[cfg(target_arch = "aarch64")]
        Level::Neon(simd) => spin(simd, rounds),
        Level::Portable => spin(pulp::Scalar128b, rounds),
    }
}
