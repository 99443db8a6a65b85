//! The one decoder for every text file that a user hands over.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

const PIECE_BYTES: u64 = 1 << 16;

/// Reads a text file in pieces of bounded size, however it was saved.
///
/// UTF-8 and UTF-16, with or without a byte-order mark, give the same text. Every line comes out
/// ending in `\n`, the last one too. Anything that is not text is an error with its line.
pub struct TextReader {
    path: PathBuf,
    file: File,
    encoding: Option<Encoding>,
    undecoded: Vec<u8>,
    bytes_read: u64,
    line: usize,
    previous: char,
}

#[derive(Clone, Copy)]
enum Encoding {
    Utf8,
    Utf16(fn([u8; 2]) -> u16),
}

impl TextReader {
    /// Opens the file at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|error| Error::file(path, error))?;
        let (path, undecoded) = (path.to_owned(), Vec::new());
        Ok(Self { path, file, encoding: None, undecoded, bytes_read: 0, line: 1, previous: '\n' })
    }

    /// The whole text of a small file. One of more than `limit` bytes is refused.
    pub fn read_all(path: &Path, limit: u64) -> Result<String> {
        let (mut reader, mut text) = (Self::open(path)?, String::new());
        while let Some(piece) = reader.next_piece()? {
            if reader.bytes_read > limit {
                return Err(Error::file(path, format!("it is larger than {limit} bytes")));
            }
            text += &piece;
        }
        Ok(text)
    }

    /// How much of the file has been read.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    /// The next piece, which may end within a line, or `None` after the last.
    pub fn next_piece(&mut self) -> Result<Option<String>> {
        let count = (&self.file).take(PIECE_BYTES).read_to_end(&mut self.undecoded);
        let count = count.map_err(|error| Error::file(&self.path, error))?;
        self.bytes_read += count as u64;
        if self.undecoded.is_empty() {
            let ended = matches!(std::mem::replace(&mut self.previous, '\n'), '\n' | '\r');
            return Ok((!ended).then(|| "\n".into()));
        }
        let encoding = *self.encoding.get_or_insert_with(|| Encoding::of(&self.undecoded));
        let (decoded, used) = encoding.decode(&self.undecoded);
        self.undecoded.drain(..used);
        let piece = self.tidy(&decoded)?;
        // Up to three bytes may be the start of a character that the next read completes.
        if self.undecoded.len() > if count == 0 { 0 } else { 3 } {
            return Err(self.error("this is not UTF-8 or UTF-16 text; save the file as UTF-8"));
        }
        Ok(Some(piece))
    }

    fn tidy(&mut self, decoded: &str) -> Result<String> {
        let mut piece = String::with_capacity(decoded.len());
        for letter in decoded.chars() {
            match (self.previous, letter) {
                (_, '\0') => return Err(self.error("it holds a zero byte, so it is not text")),
                // Joining files leaves their marks at the start of lines.
                ('\n' | '\r', '\u{feff}') => continue,
                ('\r', '\n') => {}
                (_, '\r' | '\n') => {
                    piece.push('\n');
                    self.line += 1;
                }
                _ => piece.push(letter),
            }
            self.previous = letter;
        }
        Ok(piece)
    }

    fn error(&self, cause: &str) -> Error {
        Error::Line { path: self.path.clone(), line: self.line, cause: cause.into() }
    }
}

impl Encoding {
    fn of(start: &[u8]) -> Self {
        match start {
            [0xff, 0xfe, ..] | [1..=255, 0, ..] => Self::Utf16(u16::from_le_bytes),
            [0xfe, 0xff, ..] | [0, 1..=255, ..] => Self::Utf16(u16::from_be_bytes),
            _ => Self::Utf8,
        }
    }

    /// The text at the start of `bytes`, and how many bytes it took.
    fn decode(self, bytes: &[u8]) -> (String, usize) {
        match self {
            Self::Utf8 => {
                let text = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
                (text.into(), text.len())
            }
            Self::Utf16(unit) => {
                let units = bytes.as_chunks().0.iter().map(|&pair| unit(pair));
                let text: String = char::decode_utf16(units).map_while(Result::ok).collect();
                let used = 2 * text.encode_utf16().count();
                (text, used)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        TextReader::read_all(file.path(), u64::MAX)
    }

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        // Lines of odd length put characters and line ends across the borders of pieces.
        let clean = "añ 😀\n\n".repeat(40_000) + "end\n";
        let windows = clean.replace('\n', "\r\n");
        for text in [&clean, &windows, &format!("\u{feff}{windows}"), clean.trim_end()] {
            let utf16 = |order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
            for bytes in
                [text.as_bytes().to_vec(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
            {
                assert!(read(&bytes).unwrap() == clean);
            }
        }
    }

    #[test]
    fn other_bytes_are_refused_with_their_line() {
        for bytes in [&b"one\ncaf\xe9 au lait\n"[..], b"one\ncut \xf0\x9f", b"one\n\0\0"] {
            assert!(matches!(read(bytes), Err(Error::Line { line: 2, .. })), "{bytes:?}");
        }
    }
}
