//! Cuts a corpus into rows.
//!
//! A piece of `n + 1` tokens fills `n` places of a row: all but its last token are inputs, and all but
//! its first are targets. With `--seq 6`, the texts `abcd` and `xyz` pack as
//!
//! ```text
//! inputs     a  b  c  x  y  0
//! targets    b  c  d  y  z -1
//! positions  0  1  2  0  1  0
//! ```

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::Corpus;
use super::sampler::{count_held_out, count_windows};
use crate::{Error, Result};

/// The target of a place that does not count.
const IGNORED: i32 = -1;

/// Some rows of a corpus, in their order there.
pub(crate) struct Rows {
    pub(crate) corpus: Arc<Corpus>,
    seq: usize,
    is_packed: bool,
    cut: Cut,
}

enum Cut {
    /// These windows of the stream, which start `seq` apart.
    Windows(Range<usize>),
    /// For each row, its pieces of the stream.
    Pieces(Vec<Vec<Range<usize>>>),
}

/// A value for each place of a row.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Row {
    pub(crate) inputs: Vec<i32>,
    pub(crate) targets: Vec<i32>,
    /// They count from 0 in each text.
    pub(crate) positions: Vec<i32>,
}

impl Row {
    /// The same row with places that count for nothing, up to `seq`.
    pub(crate) fn filled(mut self, seq: usize) -> Self {
        self.inputs.resize(seq, 0);
        self.targets.resize(seq, IGNORED);
        self.positions.resize(seq, 0);
        self
    }
}

impl Rows {
    /// The rows to train on, and those of the fraction `held_out` at the end. Windows must be at least
    /// `fewest` in each.
    pub(crate) fn split(
        corpus: Corpus,
        seq: usize,
        is_packed: bool,
        fewest: usize,
        held_out: f64,
    ) -> Result<[Self; 2]> {
        let cuts = match corpus.texts.as_deref().filter(|_| is_packed || corpus.tally.examples > 0)
        {
            Some(texts) => {
                let pieces: Vec<_> = texts.iter().flat_map(|text| pieces_of(text, seq)).collect();
                let training = pieces.len() - count_held_out(pieces.len(), held_out)?;
                if training == 0 {
                    let name = corpus.tokens.name();
                    return Err(Error::Data(format!("{name} has no example to train on")));
                }
                [&pieces[..training], &pieces[training..]].map(|pieces| match is_packed {
                    true => Cut::Pieces(pack(pieces, seq)),
                    false => Cut::Pieces(pieces.iter().map(|piece| vec![piece.clone()]).collect()),
                })
            }
            None => {
                let [training, held_out] = count_windows(&corpus.tokens, fewest, seq, held_out)?;
                [0..training, training..training + held_out].map(Cut::Windows)
            }
        };
        let corpus = Arc::new(corpus);
        Ok(cuts.map(|cut| Self { corpus: corpus.clone(), seq, is_packed, cut }))
    }

    pub(crate) fn len(&self) -> usize {
        match &self.cut {
            Cut::Windows(windows) => windows.len(),
            Cut::Pieces(rows) => rows.len(),
        }
    }

    pub(crate) fn are_windows(&self) -> bool {
        matches!(self.cut, Cut::Windows(_))
    }

    /// Row `index`, which may be shorter than `seq`.
    pub(crate) fn row(&self, index: usize) -> Result<Row> {
        let mut row = Row::default();
        for piece in self.pieces(index) {
            let ids = self.corpus.tokens.read(piece.clone())?;
            let mut position = 0;
            for (target_place, pair) in (piece.start + 1..).zip(ids.windows(2)) {
                let ends_text = self.separator() == Some(pair[0] as u32);
                let counts = !ends_text && self.counts(target_place);
                row.inputs.push(pair[0]);
                row.targets.push(if counts { pair[1] } else { IGNORED });
                row.positions.push(position);
                position = if ends_text { 0 } else { position + 1 };
            }
        }
        Ok(row)
    }

    /// How many targets of row `index` count. Unless its ids are packed, this reads none of them.
    pub(crate) fn counted(&self, index: usize) -> Result<usize> {
        if self.separator().is_some() {
            return Ok(self.row(index)?.targets.iter().filter(|&&id| id != IGNORED).count());
        }
        let mut counted = 0;
        for piece in self.pieces(index) {
            let targets = piece.start + 1..piece.end;
            counted += targets.len();
            let later = &self.corpus.uncounted[self.first_uncounted_from(targets.start)..];
            for run in later.iter().take_while(|run| run.start < targets.end) {
                counted -= run.end.min(targets.end) - run.start.max(targets.start);
            }
        }
        Ok(counted)
    }

    fn pieces(&self, index: usize) -> Vec<Range<usize>> {
        match &self.cut {
            Cut::Windows(windows) => {
                let start = (windows.start + index) * self.seq;
                Vec::from_iter(std::iter::once(start..start + self.seq + 1))
            }
            Cut::Pieces(rows) => rows[index].clone(),
        }
    }

    /// In a packed stream of ids, only the end token shows where a text ends.
    fn separator(&self) -> Option<u32> {
        self.corpus.end_token.filter(|_| self.is_packed && self.are_windows())
    }

    fn counts(&self, place: usize) -> bool {
        let run = self.corpus.uncounted.get(self.first_uncounted_from(place));
        run.is_none_or(|run| !run.contains(&place))
    }

    /// The index of the first run of uncounted tokens that ends after `place`.
    fn first_uncounted_from(&self, place: usize) -> usize {
        self.corpus.uncounted.partition_point(|run| run.end <= place)
    }
}

/// A text in pieces that each fit a row. They overlap by a token, so that no target is lost.
fn pieces_of(text: &Range<usize>, seq: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let end = text.end;
    (text.start..end.saturating_sub(1))
        .step_by(seq)
        .map(move |start| start..end.min(start + seq + 1))
}

/// Best fit: each piece in turn goes to the fullest row that has room for it.
fn pack(pieces: &[Range<usize>], seq: usize) -> Vec<Vec<Range<usize>>> {
    #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
    struct Room {
        places: usize,
        row: usize,
    }

    let mut rows = Vec::<Vec<Range<usize>>>::new();
    let mut rooms = BTreeSet::new();
    for piece in pieces {
        let needed = piece.len() - 1;
        let best = rooms.range(Room { places: needed, row: 0 }..).next().copied();
        let room = best.unwrap_or_else(|| {
            rows.push(Vec::new());
            Room { places: seq, row: rows.len() - 1 }
        });
        rooms.remove(&room);
        rooms.insert(Room { places: room.places - needed, ..room });
        rows[room.row].push(piece.clone());
    }
    rows
}
