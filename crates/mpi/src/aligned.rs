//! Bytes that MPI may read as any element type.

/// The alignment of the widest element type.
const ALIGNMENT: usize = align_of::<f64>();

/// Bytes at an aligned address, which a `Vec<u8>` does not promise.
///
/// That also keeps an empty buffer off address 1, which Open MPI takes for `MPI_IN_PLACE`.
pub(crate) struct Aligned {
    storage: Vec<u8>,
    /// The unused bytes at the start of `storage`.
    skipped: usize,
}

impl Aligned {
    /// Takes over `bytes`, and moves them only if they are not aligned, which is rare.
    pub(crate) fn new(mut bytes: Vec<u8>) -> Self {
        if bytes.as_ptr().align_offset(ALIGNMENT) != 0 {
            bytes.reserve(ALIGNMENT);
        }
        let skipped = bytes.as_ptr().align_offset(ALIGNMENT);
        // There is room, so the allocation stays where it is.
        bytes.splice(..0, std::iter::repeat_n(0, skipped));
        Self { storage: bytes, skipped }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.skipped..]
    }

    pub(crate) fn into_bytes(mut self) -> Vec<u8> {
        self.storage.drain(..self.skipped);
        self.storage
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn even_empty_buffers_are_aligned_and_keep_their_bytes() {
        for len in [0, 1, 9] {
            let bytes: Vec<u8> = (0..len).collect();
            let mut aligned = Aligned::new(bytes.clone());
            assert_eq!(aligned.bytes_mut().as_ptr().addr() % ALIGNMENT, 0);
            assert_eq!(aligned.into_bytes(), bytes);
        }
    }
}
