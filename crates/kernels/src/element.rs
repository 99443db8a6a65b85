//! How the elements of a matrix are stored, and how they are read.

use crate::math::round_to_bf16;

/// What a [`Matrix`](crate::Matrix) holds. Kernels convert each element as they read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Element {
    /// An `f32`.
    F32,
    /// A bfloat16.
    Bf16,
    /// An `f32` that stands for the nearest bfloat16, as a master weight does in mixed precision.
    F32AsBf16,
}

impl Element {
    /// The size in memory.
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 | Self::F32AsBf16 => 4,
            Self::Bf16 => 2,
        }
    }

    /// Whether every value is a bfloat16.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn is_bf16(self) -> bool {
        self != Self::F32
    }

    /// Element `index` of an array.
    ///
    /// # Safety
    /// That element must be readable.
    #[inline(always)]
    pub(crate) unsafe fn read(self, array: *const u8, index: usize) -> f32 {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::F32 => array.cast::<f32>().add(index).read(),
                Self::Bf16 => {
                    f32::from_bits(u32::from(array.cast::<u16>().add(index).read()) << 16)
                }
                Self::F32AsBf16 => round_to_bf16(array.cast::<f32>().add(index).read()),
            }
        }
    }
}

/// Compiles a block once for each kind of element, with `$name` as a constant, so that
/// [`Element::read`] has no branch in it.
macro_rules! for_element {
    ($name:ident = $element:expr, $body:expr) => {
        match $element {
            Element::F32 => {
                const $name: Element = Element::F32;
                $body
            }
            Element::Bf16 => {
                const $name: Element = Element::Bf16;
                $body
            }
            Element::F32AsBf16 => {
                const $name: Element = Element::F32AsBf16;
                $body
            }
        }
    };
}
pub(crate) use for_element;

/// Sets each `to[index]` to `value(index)`.
///
/// The slices are often a vector or three long. A plain loop would spend longer on its checks for
/// overlap and alignment, or on a call to `memcpy`, than on such a slice.
#[inline(always)]
pub(crate) fn fill<T: Copy + Default>(to: &mut [T], value: impl Fn(usize) -> T) {
    #[inline(always)]
    fn chunks<T: Copy + Default, const N: usize>(
        to: &mut [T],
        mut done: usize,
        value: &impl Fn(usize) -> T,
    ) -> usize {
        for chunk in to[done..].as_chunks_mut::<N>().0 {
            let mut values = [T::default(); N];
            for (index, slot) in values.iter_mut().enumerate() {
                *slot = value(done + index);
            }
            *chunk = values;
            done += N;
            // Keeps the optimiser from reshaping the loop.
            std::hint::black_box(());
        }
        done
    }
    let done = chunks::<T, 16>(to, 0, &value);
    let done = chunks::<T, 8>(to, done, &value);
    chunks::<T, 1>(to, done, &value);
}
