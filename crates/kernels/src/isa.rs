//! The instruction set, chosen at run time.

#[cfg(target_arch = "aarch64")]
use pulp::aarch64::Neon;
#[cfg(target_arch = "x86_64")]
use pulp::x86::{V3, V4};

/// An instruction set that this processor is known to have. Every kernel takes one.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) Level);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Level {
    /// AVX-512 with its dot product of bfloat16 pairs.
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(V4),
    #[cfg(target_arch = "x86_64")]
    Avx512(V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(V3),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    Portable,
}

impl Isa {
    /// The fastest instruction set of this processor.
    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self(Level::Portable))
    }

    /// Every instruction set of this processor, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            V4::try_new().filter(|_| has_fast_bf16()).map(Level::Avx512Bf16),
            #[cfg(target_arch = "x86_64")]
            V4::try_new().map(Level::Avx512),
            #[cfg(target_arch = "x86_64")]
            V3::try_new().map(Level::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::try_new().map(Level::Neon),
            Some(Level::Portable),
        ];
        levels.into_iter().flatten().map(Self)
    }

    /// The usual name of the instruction set.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16(_) => "AVX-512 BF16",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => "AVX2",
            #[cfg(target_arch = "aarch64")]
            Level::Neon(_) => "NEON",
            Level::Portable => "portable",
        }
    }

    /// Runs `body` with the instruction set enabled. Only inlined code benefits, so `body` and
    /// all that it calls must be `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn run<R>(self, body: impl FnOnce() -> R) -> R {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16(simd) | Level::Avx512(simd) => simd.vectorize(body),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(simd) => simd.vectorize(body),
            _ => body(),
        }
    }
}

/// Whether the processor has `vdpbf16ps`, and gains by it. AMD's do twice the FLOPs of `f32` with
/// it, and Intel's since Sapphire Rapids only half.
#[cfg(target_arch = "x86_64")]
fn has_fast_bf16() -> bool {
    // Under a hypervisor, `cpuid` takes microseconds.
    static IS_FAST: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        let vendor = std::arch::x86_64::__cpuid(0);
        let vendor = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes);
        is_x86_feature_detected!("avx512bf16") && vendor.as_flattened() == b"AuthenticAMD"
    });
    *IS_FAST
}

/// Compiles a block once for each instruction set, and runs the version for `isa`.
macro_rules! vectorized {
    ($isa:expr, $body:expr) => {
        $isa.run(
            #[inline(always)]
            move || $body,
        )
    };
}
pub(crate) use vectorized;

/// Asks for the cache line at `address` to be brought near. Any address is allowed.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint that never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
