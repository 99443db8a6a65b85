//! A text file, unpacked and decoded, as a source for parsers.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use indicatif::{ProgressBar, ProgressStyle};
use meshloom_hub::TextReader;

use super::LONGEST_RECORD;
use crate::{Error, Result};

const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";

/// Reads as UTF-8 with `\n` for every line's end.
pub(super) struct Text {
    pub(super) path: PathBuf,
    reader: TextReader,
    piece: String,
    /// How much of `piece` has been read.
    taken: usize,
    pub(super) progress: Rc<Progress>,
}

/// How far a parser has read, which it does not tell while it is at work.
#[derive(Default)]
pub(super) struct Progress {
    lines: Cell<usize>,
    record_bytes: Cell<usize>,
}

impl Progress {
    /// The line of the next byte.
    pub(super) fn line(&self) -> usize {
        self.lines.get() + 1
    }

    /// Reading fails if too much comes between two calls of this.
    pub(super) fn end_record(&self) {
        self.record_bytes.set(0);
    }
}

impl Text {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let unreadable = |error| Error::file(path, error);
        let file = File::open(path).map_err(unreadable)?;
        let style = "tokenizing {wide_bar} {bytes}/{total_bytes} {eta} left";
        let bar = ProgressBar::new(file.metadata().map_or(0, |file| file.len()))
            .with_style(ProgressStyle::with_template(style).expect("the template is valid"));
        let mut file = BufReader::new(bar.wrap_read(file));
        let start = file.fill_buf().map_err(unreadable)?;
        let reader = if start.starts_with(GZIP) {
            TextReader::new(path, flate2::bufread::MultiGzDecoder::new(file))
        } else if start.starts_with(ZSTD) {
            TextReader::new(path, zstd::Decoder::with_buffer(file).map_err(unreadable)?)
        } else {
            TextReader::new(path, file)
        };
        let progress = Rc::default();
        Ok(Self { path: path.into(), reader, piece: String::new(), taken: 0, progress })
    }

    /// The first piece, which stays to be read.
    pub(super) fn peek(&mut self) -> Result<&str> {
        if self.piece.is_empty() {
            self.piece = self.reader.next_piece()?.unwrap_or_default();
        }
        Ok(&self.piece)
    }

    /// The next piece, in place of [`read`](Read::read).
    pub(super) fn next_piece(&mut self) -> Result<Option<String>> {
        if self.piece.is_empty() {
            return Ok(self.reader.next_piece()?);
        }
        Ok(Some(std::mem::take(&mut self.piece)))
    }

    fn refill(&mut self) -> Result<()> {
        if self.progress.record_bytes.get() > LONGEST_RECORD {
            let cause = format!("a record is longer than {LONGEST_RECORD} bytes");
            return Err(Error::Line { path: self.path.clone(), line: self.progress.line(), cause });
        }
        self.piece.clear();
        self.taken = 0;
        while self.piece.is_empty()
            && let Some(piece) = self.reader.next_piece()?
        {
            self.piece = piece;
        }
        Ok(())
    }
}

impl Read for Text {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.taken == self.piece.len() {
            self.refill().map_err(io::Error::other)?;
        }
        let count = (&self.piece.as_bytes()[self.taken..]).read(buffer)?;
        self.taken += count;
        let line_ends = buffer[..count].iter().filter(|&&byte| byte == b'\n').count();
        self.progress.lines.update(|lines| lines + line_ends);
        self.progress.record_bytes.update(|bytes| bytes + count);
        Ok(count)
    }
}

/// The error of a [`Text`] that a parser has passed on.
pub(super) fn passed_on(path: &Path, error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|other| Error::file(path, other))
}
