//! Working memory whose size follows from a tensor's, so that running out of it is an error.

use crate::Result;

/// An empty vector with room for `len` items.
pub(crate) fn with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    let bytes = len.saturating_mul(size_of::<T>());
    items.try_reserve_exact(len).map_err(|_| meshloom_ir::Error::OutOfMemory { bytes })?;
    Ok(items)
}

/// The items as a vector.
pub(crate) fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut collected = with_capacity(items.len())?;
    collected.extend(items);
    Ok(collected)
}
