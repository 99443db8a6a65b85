//! One member's shard of a tensor that is gathered or scattered.

use super::Address;
use super::reduce::Rows;
use super::strided::Walk;
use crate::view::View;

/// Both tensors are dense. The whole one may end before the last shards do, whose rest is padding.
pub(super) struct Shard<'a> {
    shard: &'a View,
    whole: &'a View,
    dim: usize,
    /// Where along `dim` it starts in the whole tensor, and how much of that it holds.
    start: usize,
    held: usize,
}

impl<'a> Shard<'a> {
    /// That of the member at `index`.
    pub(super) fn new(shard: &'a View, whole: &'a View, dim: usize, index: usize) -> Self {
        let start = (index * shard.shape[dim]).min(whole.shape[dim]);
        let held = shard.shape[dim].min(whole.shape[dim] - start);
        Self { shard, whole, dim, start, held }
    }

    /// Its first element in the whole tensor at `whole`.
    pub(super) fn start_in_whole(&self, whole: Address) -> Address {
        whole.step(self.start as isize * self.whole.strides[self.dim], self.whole.dtype.bytes())
    }

    pub(super) fn copy_to_whole(&self, shard: Address, whole: Address) {
        if self.held > 0 {
            let walk = Walk::new(&self.held_of(self.shard), &self.held_of(self.whole));
            walk.copy(shard, self.start_in_whole(whole));
        }
    }

    pub(super) fn copy_from_whole(&self, whole: Address, shard: Address) {
        if self.held > 0 {
            let walk = Walk::new(&self.held_of(self.whole), &self.held_of(self.shard));
            walk.copy(self.start_in_whole(whole), shard);
        }
    }

    /// Fills a shard that has padding with zeros. The caller must be free to write all of it.
    pub(super) fn clear_padding(&self, shard: Address) {
        if self.held < self.shard.shape[self.dim] {
            // SAFETY: the shard is dense, and the caller's to write.
            unsafe { shard.cast::<u8>().write_bytes(0, self.shard.bytes()) };
        }
    }

    /// What it holds, as runs that go from the whole tensor to the shard.
    pub(super) fn rows(&self) -> Rows {
        let inner: usize = self.shard.shape[self.dim + 1..].iter().product();
        Rows {
            count: self.shard.shape[..self.dim].iter().product(),
            len: self.held * inner,
            stride: self.whole.shape[self.dim] * inner,
            target_stride: self.shard.shape[self.dim] * inner,
        }
    }

    fn held_of(&self, tensor: &View) -> View {
        tensor.sliced(self.dim, 0, self.held, 1)
    }
}
