//! Sorts each line of some tensors by keys that have been computed already.
//!
//! A line is sorted as a list of entries: integers with one word of a key above an element's place.
//! No two are equal, so a fast unstable sort gives the stable order. Runs that tie in that word are
//! then sorted by the next. A comparator that is no order gets the interpreter's merge sort, so that
//! even then the results are the same.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::Pod;
use meshloom_backend::Result;

use super::{DeviceThreads, Frame};
use crate::order::{Key, NAN_WORD, Order, Ranking, Relation};
use crate::plan::Task;
use crate::pool::filled;

/// About what sorting costs for each element, in elements of a simple loop.
const COST: usize = 16;
/// The fewest candidates beyond the wanted number that are gathered before the worst are dropped.
const SPARE_CANDIDATES: usize = 32;

pub(super) fn run(
    threads: &mut DeviceThreads<'_>,
    frame: Frame<'_>,
    task: &Task,
    order: &Order,
) -> Result<()> {
    let (words, tensors) = task.reads.split_at(order.words());
    let indices = &task.writes[tensors.len()];
    let last = indices.rank() - 1;
    let size = tensors[0].shape[last];
    let kept = indices.shape[last];
    let sorter = Sorter::new(order, words.iter().map(|view| frame.read(view)).collect());

    let sort_lines = |lines: Range<usize>| -> Result<()> {
        let mut entries = filled(size, 0)?;
        let mut spare = filled(if sorter.may_merge() { size } else { 0 }, 0)?;
        let part = lines.start * kept..lines.end * kept;
        let places = frame.write(indices, part.clone());
        for (line, places) in lines.clone().zip(places.chunks_mut(kept)) {
            sorter.sort(line * size, &mut entries, &mut spare, places);
        }
        for (from, to) in tensors.iter().zip(&task.writes) {
            let moves = Moves { places, first_line: lines.start, size, kept };
            let part = part.clone();
            match from.dtype.bytes() {
                1 => moves.apply::<u8>(frame.read(from), frame.write(to, part)),
                2 => moves.apply::<u16>(frame.read(from), frame.write(to, part)),
                4 => moves.apply::<u32>(frame.read(from), frame.write(to, part)),
                _ => moves.apply::<u64>(frame.read(from), frame.write(to, part)),
            }
        }
        Ok(())
    };
    let failure = OnceLock::new();
    threads.share(indices.elements() / kept, size * COST, |_, lines| {
        if let Err(error) = sort_lines(lines) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Where the elements of some sorted lines come from.
struct Moves<'a> {
    /// `kept` for each line, which has `size` elements.
    places: &'a [u32],
    first_line: usize,
    size: usize,
    kept: usize,
}

impl Moves<'_> {
    fn apply<T: Pod>(&self, tensor: &[T], out: &mut [T]) {
        let lines = tensor[self.first_line * self.size..].chunks(self.size);
        let results = out.chunks_mut(self.kept).zip(self.places.chunks(self.kept));
        for (line, (out, places)) in lines.zip(results) {
            for (out, &place) in out.iter_mut().zip(places) {
                *out = line[place as usize];
            }
        }
    }
}

/// One word of a key, which is to be sorted in ascending order once it is adjusted.
struct Digit<'a> {
    words: &'a [u32],
    /// All ones for a descending key, and otherwise zero.
    flips: u32,
    /// What [`NAN_WORD`] becomes.
    for_nan: u32,
}

impl<'a> Digit<'a> {
    /// Those of all criteria, the most significant first.
    fn all(ranking: &Ranking, keys: &[Key], words: &[&'a [u32]]) -> Vec<Self> {
        let mut digits = Vec::new();
        for criterion in &ranking.criteria {
            let key = keys[criterion.key];
            let flips = if criterion.descending { u32::MAX } else { 0 };
            let mut high = Self { words: words[key.first_read], flips, for_nan: NAN_WORD ^ flips };
            if key.may_be_nan {
                high.for_nan = if criterion.nan_first { 0 } else { u32::MAX };
            }
            digits.push(high);
            if key.has_low_word {
                digits.push(Self {
                    words: words[key.first_read + 1],
                    flips,
                    for_nan: NAN_WORD ^ flips,
                });
            }
        }
        digits
    }

    fn adjusted(&self, word: u32) -> u32 {
        if word == NAN_WORD { self.for_nan } else { word ^ self.flips }
    }
}

fn entry(digit: u32, tie_breaker: u32) -> u64 {
    u64::from(digit) << 32 | u64::from(tie_breaker)
}

fn digit_of(entry: u64) -> u32 {
    (entry >> 32) as u32
}

/// Puts lines in order. Its methods take a line as `start`, the index of its first element.
struct Sorter<'a> {
    order: &'a Order,
    words: Vec<&'a [u32]>,
    /// Empty if the order has no ranking.
    digits: Vec<Digit<'a>>,
    /// An entry's place is flipped by this: all ones if ties are reversed, and otherwise zero.
    place_flips: u32,
}

impl<'a> Sorter<'a> {
    fn new(order: &'a Order, words: Vec<&'a [u32]>) -> Self {
        let ranking = order.ranking.as_ref();
        let digits = ranking.map_or(Vec::new(), |ranking| Digit::all(ranking, &order.keys, &words));
        let reverses_ties = ranking.is_some_and(|ranking| ranking.reverses_ties);
        Self { order, words, digits, place_flips: if reverses_ties { u32::MAX } else { 0 } }
    }

    /// Whether some line may need the merge sort.
    fn may_merge(&self) -> bool {
        self.digits.is_empty() || self.order.ranking.as_ref().is_none_or(|x| !x.holds_for_nan)
    }

    /// Fills `places` with those of the line's first elements in order.
    fn sort(&self, start: usize, entries: &mut [u64], spare: &mut [u64], places: &mut [u32]) {
        let line = start..start + entries.len();
        let has_nan = |key: &Key| {
            key.may_be_nan && self.words[key.first_read][line.clone()].contains(&NAN_WORD)
        };
        if self.digits.is_empty() || self.may_merge() && self.order.keys.iter().any(has_nan) {
            for (place, entry) in (0..).zip(&mut *entries) {
                *entry = place;
            }
            self.merge_sort(start, entries, spare);
            for (place, &entry) in places.iter_mut().zip(&*entries) {
                *place = entry as u32;
            }
            return;
        }
        let candidates = self.gather_candidates(start, entries, places.len());
        self.sort_entries(start, &mut entries[..candidates], &self.digits[1..]);
        for (place, &entry) in places.iter_mut().zip(&*entries) {
            *place = entry as u32 ^ self.place_flips;
        }
    }

    /// Makes an entry for each element that by its first digit may be among the first `kept`, and
    /// returns their number. Whenever that has doubled, those that cannot be are dropped.
    fn gather_candidates(&self, start: usize, entries: &mut [u64], kept: usize) -> usize {
        let first = &self.digits[0];
        let mut count = 0;
        let mut room = 2 * kept + SPARE_CANDIDATES;
        let mut threshold = u32::MAX;
        for (place, &word) in first.words[start..start + entries.len()].iter().enumerate() {
            let digit = first.adjusted(word);
            if digit > threshold {
                continue;
            }
            entries[count] = entry(digit, place as u32 ^ self.place_flips);
            count += 1;
            if count == room {
                count = drop_worst(&mut entries[..count], kept);
                threshold = digit_of(entries[kept - 1]);
                room = 2 * count + SPARE_CANDIDATES;
            }
        }
        count
    }

    /// Sorts entries by the digit that they hold, and those that tie by the `later` digits.
    fn sort_entries(&self, start: usize, entries: &mut [u64], later: &[Digit<'_>]) {
        entries.sort_unstable();
        let Some((next, later)) = later.split_first() else { return };
        for ties in entries.chunk_by_mut(|&a, &b| digit_of(a) == digit_of(b)) {
            if ties.len() == 1 {
                continue;
            }
            for tie in &mut *ties {
                let place = *tie as u32 ^ self.place_flips;
                *tie = entry(next.adjusted(next.words[start + place as usize]), *tie as u32);
            }
            self.sort_entries(start, ties, later);
        }
    }

    /// Sorts places, with the same comparisons as the interpreter makes.
    fn merge_sort(&self, start: usize, places: &mut [u64], spare: &mut [u64]) {
        if places.len() < 2 {
            return;
        }
        let middle = places.len() / 2;
        self.merge_sort(start, &mut places[..middle], spare);
        self.merge_sort(start, &mut places[middle..], spare);
        spare[..middle].copy_from_slice(&places[..middle]);
        let mut left = 0;
        let mut right = middle;
        // Once the left half is used up, the rest of the right is where it belongs.
        while left < middle {
            let to = left + right - middle;
            if right < places.len()
                && self.goes_before(start + places[right] as usize, start + spare[left] as usize)
            {
                places[to] = places[right];
                right += 1;
            } else {
                places[to] = spare[left];
                left += 1;
            }
        }
    }

    fn goes_before(&self, first: usize, second: usize) -> bool {
        let relation = |key: &Key| {
            let high = self.words[key.first_read];
            let low = self.words[key.first_read + usize::from(key.has_low_word)];
            match [first, second].map(|at| key.may_be_nan && high[at] == NAN_WORD) {
                [true, true] => Relation::BothAreNan,
                [true, false] => Relation::FirstIsNan,
                [false, true] => Relation::SecondIsNan,
                _ => match high[first].cmp(&high[second]).then(low[first].cmp(&low[second])) {
                    Ordering::Less => Relation::Less,
                    Ordering::Equal => Relation::Equal,
                    Ordering::Greater => Relation::Greater,
                },
            }
        };
        self.order.goes_before[self.order.case(relation)]
    }
}

/// Moves the `kept` least entries to the front, with the greatest of them last, and after them those
/// whose digit ties with that one. Returns how many these are.
fn drop_worst(entries: &mut [u64], kept: usize) -> usize {
    let threshold = digit_of(*entries.select_nth_unstable(kept - 1).1);
    let mut count = kept;
    for at in kept..entries.len() {
        if digit_of(entries[at]) == threshold {
            entries[count] = entries[at];
            count += 1;
        }
    }
    count
}
