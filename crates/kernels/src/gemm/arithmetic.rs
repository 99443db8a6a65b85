//! The instruction that a product is made of.

use pulp::Simd;

use super::pack::Word;

pub(super) type Vector<A> = <<A as Arithmetic>::Simd as Simd>::f32s;

/// Multiplies vectors of words, and adds the products to sums in `f32`.
pub(super) trait Arithmetic: Copy {
    type Simd: Simd;
    const WORD: Word;

    fn simd(self) -> Self::Simd;

    fn multiply_add(self, a: Vector<Self>, b: Vector<Self>, sums: Vector<Self>) -> Vector<Self>;

    /// Runs `body`, which must be inlined, with the instructions enabled.
    #[inline(always)]
    fn run(self, body: impl FnOnce()) {
        self.simd().vectorize(body)
    }
}

/// The fused multiply-add of `f32`.
#[derive(Clone, Copy)]
pub(super) struct Fma<S>(pub S);

impl<S: Simd> Arithmetic for Fma<S> {
    type Simd = S;
    const WORD: Word = Word::F32;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn multiply_add(self, a: S::f32s, b: S::f32s, sums: S::f32s) -> S::f32s {
        self.0.mul_add_e_f32s(a, b, sums)
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) use x86::PairDot;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m512bh, _mm512_dpbf16_ps};

    use bytemuck::cast;
    use pulp::f32x16;
    use pulp::x86::V4;

    use super::{Arithmetic, Word};

    /// `vdpbf16ps`, which adds two products of bfloat16 to each sum. It takes subnormal numbers as zero.
    #[derive(Clone, Copy)]
    pub(in crate::gemm) struct PairDot(V4);

    impl PairDot {
        /// # Safety
        /// The processor must have AVX-512 BF16.
        pub(in crate::gemm) unsafe fn new(simd: V4) -> Self {
            Self(simd)
        }
    }

    impl Arithmetic for PairDot {
        type Simd = V4;
        const WORD: Word = Word::Bf16Pair;

        #[inline(always)]
        fn simd(self) -> V4 {
            self.0
        }

        #[inline(always)]
        fn multiply_add(self, a: f32x16, b: f32x16, sums: f32x16) -> f32x16 {
            // SAFETY: both types are 64 bytes of plain data, and `self` vouches for the instruction.
            unsafe {
                let a = std::mem::transmute::<f32x16, __m512bh>(a);
                let b = std::mem::transmute::<f32x16, __m512bh>(b);
                cast(_mm512_dpbf16_ps(cast(sums), a, b))
            }
        }

        #[inline(always)]
        fn run(self, body: impl FnOnce()) {
            #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16")]
            fn with_bf16(body: impl FnOnce()) {
                body()
            }
            // SAFETY: `V4` vouches for the other features, and `self` for the last.
            unsafe { with_bf16(body) }
        }
    }
}
