//! The one decoder for every text file that a user hands over.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

use crate::{Error, Result, foreign_format};

/// The most decoded bytes that one piece reads, which bounds the memory for a file of any size.
const PIECE_BYTES: u64 = 1 << 16;

const NOT_UTF8: &str =
    "this is not UTF-8, and no byte-order mark names another encoding; save the file as UTF-8";
const ZERO_BYTE: &str = "it holds a zero byte, so it is not text, or is UTF-16 without a \
    byte-order mark; save the file as UTF-8";

/// Reads a text file in pieces of bounded size.
///
/// The file is UTF-8, unless a byte-order mark says that it is UTF-16. Every line comes out ending
/// in `\n`, the last one too. Anything else is an error with its line.
pub struct TextReader {
    path: PathBuf,
    utf8: DecodeReaderBytes<CountedFile, Vec<u8>>,
    bytes_read: Arc<AtomicU64>,
    /// The start of a character that the last piece cut.
    unfinished: Vec<u8>,
    line: usize,
    previous: char,
}

// Nothing of a reader is used after its source has panicked.
impl std::panic::UnwindSafe for TextReader {}
impl std::panic::RefUnwindSafe for TextReader {}

/// A file that counts the bytes read from it. A pipe has no position to ask for.
struct CountedFile {
    file: Box<dyn Read + Send + Sync>,
    count: Arc<AtomicU64>,
}

impl Read for CountedFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        self.count.fetch_add(count as u64, Ordering::Relaxed);
        Ok(count)
    }
}

impl TextReader {
    /// Opens the file at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|error| Error::file(path, error))?;
        Ok(Self::new(path, file))
    }

    /// Reads from `source`, such as a decompressor. Errors say that the text is at `path`.
    pub fn new(path: &Path, source: impl Read + Send + Sync + 'static) -> Self {
        let bytes_read = Arc::new(AtomicU64::new(0));
        let file = CountedFile { file: Box::new(source), count: bytes_read.clone() };
        // Passed through, faulty UTF-8 becomes an error here and not a replacement character.
        let utf8 = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        let path = path.to_owned();
        Self { path, utf8, bytes_read, unfinished: Vec::new(), line: 1, previous: '\n' }
    }

    /// The whole text of a small file. One of more than `limit` bytes is refused.
    pub fn read_all(path: &Path, limit: u64) -> Result<String> {
        let mut reader = Self::open(path)?;
        let mut text = String::new();
        while let Some(piece) = reader.next_piece()? {
            if reader.bytes_read() > limit {
                return Err(Error::file(path, format!("it is larger than {limit} bytes")));
            }
            text += &piece;
        }
        Ok(text)
    }

    /// How much of the file has been read.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Ordering::Relaxed)
    }

    /// The next piece, which may end within a line, or `None` after the last.
    pub fn next_piece(&mut self) -> Result<Option<String>> {
        let is_first = self.bytes_read() == 0;
        let mut bytes = std::mem::take(&mut self.unfinished);
        let count = (&mut self.utf8).take(PIECE_BYTES).read_to_end(&mut bytes);
        let is_at_end = count.map_err(|error| Error::file(&self.path, error))? == 0;
        if is_first && let Some(cause) = foreign_format(&bytes) {
            return Err(Error::file(&self.path, cause));
        }
        if bytes.is_empty() {
            let line_is_open = !matches!(self.previous, '\n' | '\r');
            self.previous = '\n';
            return Ok(line_is_open.then(|| "\n".into()));
        }
        let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let piece = self.with_plain_line_ends(valid)?;
        self.unfinished = bytes[valid.len()..].to_vec();
        // Up to three bytes may be the start of a character that the next piece completes.
        if is_at_end || self.unfinished.len() > 3 {
            return Err(self.error(NOT_UTF8));
        }
        Ok(Some(piece))
    }

    fn with_plain_line_ends(&mut self, decoded: &str) -> Result<String> {
        let mut piece = String::with_capacity(decoded.len());
        for letter in decoded.chars() {
            match (self.previous, letter) {
                (_, '\0') => return Err(self.error(ZERO_BYTE)),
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
            let utf16 = |order: fn(u16) -> [u8; 2]| {
                let marked = format!("\u{feff}{}", text.trim_start_matches('\u{feff}'));
                marked.encode_utf16().flat_map(order).collect()
            };
            for bytes in
                [text.as_bytes().to_vec(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
            {
                assert!(read(&bytes).unwrap() == clean);
            }
        }
    }

    #[test]
    fn another_encoding_without_a_mark_is_named_as_the_cause() {
        let refusal = |bytes| read(bytes).unwrap_err().to_string();
        assert!(refusal(b"h\0i\0").contains("UTF-16 without a byte-order mark"));
        assert!(refusal(b"caf\xe9").contains("not UTF-8"));
        assert!(refusal(b"\xef\xbb\xbfcaf\xe9").contains("not UTF-8"));
    }

    #[test]
    fn other_bytes_are_refused_with_their_line() {
        for bytes in [&b"one\ncaf\xe9 au lait\n"[..], b"one\ncut \xf0\x9f", b"one\n\0\0"] {
            assert!(matches!(read(bytes), Err(Error::Line { line: 2, .. })), "{bytes:?}");
        }
    }
}
