//! The least time that the machine needs for so much arithmetic, or for reading so much memory.

use std::hint::black_box;
use std::thread;

use anyhow::Result;
use meshloom_kernels::{Isa, peak_flops};

use crate::repeat;

/// Tens of milliseconds of multiply-adds, which hide the start of a thread.
const ROUNDS: usize = 1 << 23;
/// Several times the largest caches.
const BUFFER_BYTES: usize = 2 << 30;

pub(crate) fn multiply(flops: f64, steps: usize) -> Result<()> {
    let isa = Isa::best();
    repeat(steps, None, || Ok(on_every_core(|_| peak_flops(isa, ROUNDS)) as f64 / flops))
}

pub(crate) fn read(bytes: f64, steps: usize) -> Result<()> {
    // Zeros would all be one shared page, which stays in the cache.
    let buffer = vec![1_u8; BUFFER_BYTES];
    let half = BUFFER_BYTES / cores() / 2;
    let read_part = |core: usize| {
        let (first, second) = black_box(&buffer[2 * half * core..][..2 * half]).split_at(half);
        // This is the C library's `memcmp`, which reads with the widest vectors that the CPU has.
        assert!(first == second);
        2 * half
    };
    repeat(steps, None, || Ok(on_every_core(read_part) as f64 / bytes))
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Runs `work` with the index of each core at once, and sums what it returns.
fn on_every_core(work: impl Fn(usize) -> usize + Sync) -> usize {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..cores()).map(|core| scope.spawn(move || work(core))).collect();
        threads.into_iter().map(|thread| thread.join().expect("the work does not panic")).sum()
    })
}
