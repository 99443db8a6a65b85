//! Which tokens make up each row of each batch.

use meshloom_ir::splitmix::mix;

use super::Tokens;
use crate::error::require;
use crate::{Error, Result};

/// The order in which windows of the stream are taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// Each pass over the data takes every window once, in an order that the seed decides.
    #[default]
    Shuffled,
    /// Window after window, starting again after the last.
    Sequential,
}

impl Order {
    /// Which of `count` items training row `row` takes, counted from the start of the run.
    pub(crate) fn index(self, row: usize, count: usize, seed: u64) -> usize {
        let epoch = row / count;
        match self {
            Self::Sequential => row % count,
            Self::Shuffled => permute(row % count, count, mix(seed) ^ epoch as u64),
        }
    }
}

/// Cuts a stream into windows of `seq + 1` tokens that start `seq` apart.
///
/// A row depends on its number alone, so the order is the same on every mesh and the position in
/// the data is one integer.
pub struct Sampler {
    tokens: Tokens,
    seq: usize,
    order: Order,
    seed: u64,
    training: usize,
    held_out: usize,
}

impl Sampler {
    /// Keeps the fraction `held_out` of the windows, at the end, out of training.
    /// Both parts must fill a batch of `batch` rows.
    pub fn new(
        tokens: Tokens,
        (batch, seq): (usize, usize),
        order: Order,
        seed: u64,
        held_out: f64,
    ) -> Result<Self> {
        let [training, held_out] = count_windows(&tokens, batch, seq, held_out)?;
        Ok(Self { tokens, seq, order, seed, training, held_out })
    }

    /// Training row `row`, counted from the start of the run.
    pub fn training_row(&self, row: usize) -> Result<Vec<i32>> {
        self.window(self.order.index(row, self.training, self.seed))
    }

    /// The number of held-out rows.
    pub fn held_out_rows(&self) -> usize {
        self.held_out
    }

    /// Held-out row `row`.
    pub fn held_out_row(&self, row: usize) -> Result<Vec<i32>> {
        self.window(self.training + row)
    }

    fn window(&self, index: usize) -> Result<Vec<i32>> {
        self.tokens.read(index * self.seq..(index + 1) * self.seq + 1)
    }
}

/// The windows to train on, and the fraction `held_out` that follows them. Both must fill a batch.
pub(super) fn count_windows(
    tokens: &Tokens,
    batch: usize,
    seq: usize,
    held_out: f64,
) -> Result<[usize; 2]> {
    require(batch > 0 && seq > 0, "the batch and the sequence length must be at least 1")?;
    let windows = tokens.len().saturating_sub(1) / seq;
    let kept = count_held_out(windows, held_out)?;
    let short = |purpose, count| Error::TooLittleData {
        data: tokens.name().into(),
        purpose,
        tokens: count,
        needed: batch.saturating_mul(seq).saturating_add(1),
    };
    if windows - kept < batch {
        return Err(short("to train on", tokens.len() - kept * seq));
    }
    if held_out > 0.0 && kept < batch {
        return Err(short("held out", kept * seq + 1));
    }
    Ok([windows - kept, kept])
}

/// How many of `items` the fraction `held_out` is.
pub(super) fn count_held_out(items: usize, held_out: f64) -> Result<usize> {
    if !(0.0..1.0).contains(&held_out) {
        return Err(Error::Setting(format!("cannot hold out a fraction of {held_out}")));
    }
    Ok((items as f64 * held_out).ceil() as usize)
}

/// A permutation of `0..count` that takes no memory: a Feistel network over the next power of
/// four, applied until it lands in range (cycle walking).
fn permute(index: usize, count: usize, key: u64) -> usize {
    let half = count.next_power_of_two().ilog2().div_ceil(2);
    let mask = (1 << half) - 1;
    let mut value = index as u64;
    loop {
        for round in 0..6 {
            let high = value >> half;
            let low = value & mask;
            value = low << half | (high ^ mix(mix(key).wrapping_add(round << 32 | low))) & mask;
        }
        if value < count as u64 {
            return value as usize;
        }
    }
}

#[cfg(test)]
mod tests {
    use meshloom_hub::Tokenizer;

    use super::*;
    use crate::data::Vocabulary;

    fn sampler(batch: usize, order: Order, held_out: f64) -> Result<Sampler> {
        let vocabulary =
            Vocabulary { size: 256, end_of_text: None, tokenizer: &|| Ok(Tokenizer::bytes()) };
        let text: String = (0..101u8).map(char::from).collect();
        Sampler::new(
            Tokens::of_text("counting", &text, &vocabulary)?,
            (batch, 2),
            order,
            0,
            held_out,
        )
    }

    #[test]
    fn each_epoch_takes_every_training_window_once_in_its_own_order() {
        let sampler = sampler(4, Order::Shuffled, 0.1).unwrap();
        let starts: Vec<_> = (0..90).map(|row| sampler.training_row(row).unwrap()[0]).collect();
        assert_ne!(starts[..45], starts[45..]);
        for epoch in starts.chunks(45) {
            let mut sorted = epoch.to_vec();
            sorted.sort_unstable();
            assert!(!epoch.is_sorted() && sorted.into_iter().eq((0..90).step_by(2)));
        }
        assert_eq!(sampler.held_out_row(4).unwrap(), [98, 99, 100]);
    }

    #[test]
    fn sequential_rows_overlap_by_one_token_and_wrap() {
        let sampler = sampler(50, Order::Sequential, 0.0).unwrap();
        assert_eq!([1, 50].map(|row| sampler.training_row(row).unwrap()), [[2, 3, 4], [0, 1, 2]]);
    }

    #[test]
    fn too_little_data_gives_both_figures() {
        let refusal = sampler(51, Order::Sequential, 0.0).err().unwrap().to_string();
        assert_eq!(refusal, "counting has 101 tokens to train on, but one batch takes 103");
    }
}
