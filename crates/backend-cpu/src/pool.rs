//! Blocks of memory. Large ones are reused, so that steady steps take no page faults.

use std::alloc::{Layout, alloc, dealloc};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use hashbrown::HashMap;
use memmap2::MmapMut;
use meshloom_backend::{Error, Result};

use crate::lock;

/// Smaller blocks come from the allocator, which keeps them itself.
const MAPPED_BYTES: usize = 64 << 10;
const HUGE_PAGE: usize = 2 << 20;
/// Idle memory that is kept even while other sizes are asked for.
const IDLE_BYTES: usize = 128 << 20;

/// The idle mappings of a client.
#[derive(Debug, Default)]
pub(crate) struct Pool(Mutex<Idle>);

#[derive(Debug, Default)]
struct Idle {
    by_size: HashMap<usize, Vec<MmapMut>>,
    bytes: usize,
}

/// Owned memory, aligned for every element type. Whoever holds its only handle may write to it.
#[derive(Debug)]
pub(crate) struct Block {
    start: NonNull<u8>,
    bytes: usize,
    mapping: Option<(MmapMut, Arc<Pool>)>,
}

// SAFETY: a block owns its memory, like a `Box<[u8]>`.
unsafe impl Send for Block {}
// SAFETY: safe methods only read a shared block. A run writes through `address`, and only to
// blocks that it has made or whose only handle it holds.
unsafe impl Sync for Block {}

impl Pool {
    /// A block whose contents are unspecified.
    pub(crate) fn take(self: &Arc<Self>, bytes: usize) -> Result<Block> {
        let exhausted = || Error::OutOfMemory { bytes };
        if bytes < MAPPED_BYTES {
            // SAFETY: the layout is never empty.
            let start =
                NonNull::new(unsafe { alloc(small_layout(bytes)) }).ok_or_else(exhausted)?;
            // SAFETY: the allocation has at least this size.
            unsafe { start.write_bytes(0, bytes) };
            return Ok(Block { start, bytes, mapping: None });
        }
        let alignment = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let reused = lock(&self.0).take(bytes);
        let is_new = reused.is_none();
        let mut mapping = reused
            .or_else(|| MmapMut::map_anon(bytes.checked_add(alignment)?).ok())
            .ok_or_else(exhausted)?;
        let skip = mapping.as_ptr().align_offset(alignment);
        #[cfg(target_os = "linux")]
        if is_new && bytes >= HUGE_PAGE {
            // Only a hint: where it is refused, small pages work too.
            let _ = mapping.advise_range(memmap2::Advice::HugePage, skip, bytes);
        }
        let start = NonNull::from(&mut mapping[skip..]).cast();
        Ok(Block { start, bytes, mapping: Some((mapping, self.clone())) })
    }

    /// A block that holds a copy of `data`.
    pub(crate) fn copy_of(self: &Arc<Self>, data: &[u8]) -> Result<Block> {
        let mut block = self.take(data.len())?;
        block.bytes_mut().copy_from_slice(data);
        Ok(block)
    }
}

impl Idle {
    /// An idle mapping for this size. If there is none, others are unmapped to make room for it.
    fn take(&mut self, bytes: usize) -> Option<MmapMut> {
        if let Some(mapping) = self.by_size.get_mut(&bytes).and_then(Vec::pop) {
            self.bytes -= bytes;
            return Some(mapping);
        }
        let target = self.bytes.saturating_sub(bytes).max(IDLE_BYTES);
        for (size, mappings) in &mut self.by_size {
            while self.bytes > target && mappings.pop().is_some() {
                self.bytes -= size;
            }
        }
        self.by_size.retain(|_, mappings| !mappings.is_empty());
        None
    }
}

impl Block {
    /// Returns the memory to the system rather than to the pool.
    pub(crate) fn discard(mut self) {
        if self.mapping.take().is_some() {
            std::mem::forget(self);
        }
    }

    pub(crate) fn address(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the block owns this many initialised bytes.
        unsafe { std::slice::from_raw_parts(self.address(), self.bytes) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.address(), self.bytes) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        match self.mapping.take() {
            Some((mapping, pool)) => {
                let mut idle = lock(&pool.0);
                idle.by_size.entry(self.bytes).or_default().push(mapping);
                idle.bytes += self.bytes;
            }
            // SAFETY: it was allocated with this layout.
            None => unsafe { dealloc(self.address(), small_layout(self.bytes)) },
        }
    }
}

/// Working memory for `len` items, each `value`. Running out of it is an error.
pub(crate) fn filled<T: Clone>(len: usize, value: T) -> Result<Vec<T>> {
    let mut items = room_for(len)?;
    items.resize(len, value);
    Ok(items)
}

/// An empty vector with room for `len` items, or an error if there is no memory for it.
pub(crate) fn room_for<T>(len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    let bytes = len.saturating_mul(size_of::<T>());
    items.try_reserve_exact(len).map_err(|_| Error::OutOfMemory { bytes })?;
    Ok(items)
}

/// Blocks of many cache lines start on one; for the rest, the allocator's fast path matters more.
fn small_layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes.max(1), if bytes < 1024 { 16 } else { 64 })
        .expect("the size is small")
}
