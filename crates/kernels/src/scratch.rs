//! Working memory that a thread keeps between calls.

use std::cell::Cell;
use std::thread::LocalKey;

/// A thread's buffer for one purpose.
pub(crate) type Scratch = Cell<Vec<f32>>;

const LINE: usize = 16;

/// Lends `body` one slice of each length. They start on cache lines and hold stale values.
pub(crate) fn with_scratch<const N: usize>(
    key: &'static LocalKey<Scratch>,
    lengths: [usize; N],
    body: impl FnOnce([&mut [f32]; N]),
) {
    let mut buffer = key.take();
    let needed = LINE + lengths.iter().map(|len| len.next_multiple_of(LINE)).sum::<usize>();
    if buffer.len() < needed {
        buffer = vec![0.0; needed];
    }
    let start = buffer.as_ptr().align_offset(LINE * size_of::<f32>()).min(LINE);
    let mut rest = &mut buffer[start..];
    body(lengths.map(|len| {
        let (part, tail) = std::mem::take(&mut rest).split_at_mut(len.next_multiple_of(LINE));
        rest = tail;
        &mut part[..len]
    }));
    key.set(buffer);
}
