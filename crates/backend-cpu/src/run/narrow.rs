//! Moves elements that are narrower than a word into words, and back.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use meshloom_ir::DType;
use meshloom_kernels::{Isa, Narrow};

/// Whether a loop must convert these elements as it loads and stores them.
pub(super) fn is_narrow(dtype: DType) -> bool {
    dtype.bytes() < size_of::<u32>()
}

/// Reads stored elements into words.
pub(super) fn widen(isa: Isa, dtype: DType, from: &[u8], to: &mut [u32]) {
    match dtype {
        DType::Bool | DType::U8 => Narrow::Bool.widen(isa, from, to),
        DType::BF16 => Narrow::Bf16.widen(isa, from, to),
        DType::F16 => Narrow::F16.widen(isa, from, to),
        DType::I8 => extend::<i8>(from, to),
        DType::I16 => extend::<i16>(from, to),
        DType::U16 => extend::<u16>(from, to),
        _ => to.copy_from_slice(cast_slice(from)),
    }
}

/// Stores words as elements. Floats are rounded, and integers keep their low bits.
pub(super) fn narrow(isa: Isa, dtype: DType, from: &[u32], to: &mut [u8]) {
    match dtype {
        DType::Bool | DType::U8 | DType::I8 => Narrow::Bool.narrow(isa, from, to),
        DType::BF16 => Narrow::Bf16.narrow(isa, from, to),
        DType::F16 => Narrow::F16.narrow(isa, from, to),
        DType::I16 | DType::U16 => {
            for (to, &word) in cast_slice_mut(to).iter_mut().zip(from) {
                *to = word as u16;
            }
        }
        _ => to.copy_from_slice(cast_slice(from)),
    }
}

fn extend<T: Pod + Into<i32>>(from: &[u8], to: &mut [u32]) {
    for (to, &element) in to.iter_mut().zip(cast_slice::<u8, T>(from)) {
        *to = element.into() as u32;
    }
}
