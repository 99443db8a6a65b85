//! A flat stream of token ids.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use memmap2::Mmap;
use meshloom_hub::Tokenizer;
use tempfile::SpooledData;
use xxhash_rust::xxh3::Xxh3;

use super::packing::Packing;
use super::{Corpus, Reading, TokenType};
use crate::{Error, Result};

/// So many ids are checked when their files are opened; the others when a batch reads them.
const CHECKED_AT_ONCE: usize = 1 << 24;

/// A fingerprint covers so many evenly spaced runs of ids: all of a stream that is no longer than
/// `CHECKED_AT_ONCE`, and as many ids of a longer one.
const SAMPLED_RUNS: usize = 1 << 10;
const RUN_LENGTH: usize = CHECKED_AT_ONCE / SAMPLED_RUNS;

/// What reading data has to know of the model.
pub struct Vocabulary<'a> {
    /// Every id must be less than this.
    pub size: usize,
    /// The id that follows each document, unless the tokenizer has an end token of its own.
    pub end_of_text: Option<u32>,
    /// Makes the tokenizer. It is called only for text.
    pub tokenizer: &'a dyn Fn() -> meshloom_hub::Result<Tokenizer>,
}

/// A flat stream of token ids.
pub struct Tokens {
    name: String,
    vocabulary: usize,
    stream: Stream,
}

enum Stream {
    Packed(Box<dyn AsRef<[u8]> + Send + Sync>, Packing),
    /// Files of ids, one after the other.
    Joined(Vec<Part>),
    Synthetic,
}

struct Part {
    /// The place of its first token in the whole stream.
    start: usize,
    tokens: Tokens,
}

impl Tokens {
    /// Opens a data file, or a folder of them, as `meshloom train --data` does. Ids are mapped, and
    /// text is tokenized. Records must be documents: a stream cannot say which of its tokens count.
    pub fn open(path: &Path, vocabulary: &Vocabulary) -> Result<Self> {
        Corpus::read(&[path.into()], &Reading::of(vocabulary))?.into_stream()
    }

    /// The tokens of `text`. Messages call them `name`.
    pub fn of_text(name: &str, text: &str, vocabulary: &Vocabulary) -> Result<Self> {
        Corpus::of_text(name, text, &Reading::of(vocabulary))?.into_stream()
    }

    /// Maps files of ids as one stream.
    pub(super) fn map(
        name: String,
        files: &[impl AsRef<Path>],
        token_type: Option<TokenType>,
        vocabulary: usize,
    ) -> Result<Self> {
        let mut parts = Vec::new();
        let mut start = 0;
        for path in files.iter().map(AsRef::as_ref) {
            let bytes = File::open(path).and_then(|file| map(&file));
            let bytes = bytes.map_err(|error| Error::file(path, error))?;
            let packing = match path.extension().is_some_and(|end| end.eq_ignore_ascii_case("npy"))
            {
                true => Packing::of_npy(&bytes),
                false => Packing::of_bin(path, &bytes, token_type, vocabulary),
            };
            let packing = packing.map_err(|cause| Error::file(path, cause))?;
            let stream = Stream::Packed(Box::new(bytes), packing);
            let tokens = Self { name: path.display().to_string(), vocabulary, stream };
            for index in 0..tokens.len().min(CHECKED_AT_ONCE / files.len()) {
                tokens.id(index)?;
            }
            let length = tokens.len();
            parts.push(Part { start, tokens });
            start += length;
        }
        Ok(Self { name, vocabulary, stream: Stream::Joined(parts) })
    }

    /// The ids that tokenizing has left in memory, or in a temporary file.
    pub(super) fn of_spool(
        name: String,
        spool: SpooledData,
        packing: Packing,
        vocabulary: usize,
    ) -> std::io::Result<Self> {
        let stream = match spool {
            SpooledData::InMemory(bytes) => Stream::Packed(Box::new(bytes.into_inner()), packing),
            SpooledData::OnDisk(file) => Stream::Packed(Box::new(map(&file)?), packing),
        };
        Ok(Self { name, vocabulary, stream })
    }

    /// The endless stream whose token `i` is `(i * 7919 + 13) mod vocabulary`.
    pub fn synthetic(vocabulary: usize) -> Self {
        Self { name: "synthetic".into(), vocabulary: vocabulary.max(1), stream: Stream::Synthetic }
    }

    /// What messages call the stream.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number of tokens.
    pub fn len(&self) -> usize {
        match &self.stream {
            Stream::Packed(bytes, at) => ((**bytes).as_ref().len() - at.offset) / at.width,
            Stream::Joined(parts) => parts.last().map_or(0, |last| last.start + last.tokens.len()),
            Stream::Synthetic => 1 << 48,
        }
    }

    /// Whether there are no tokens.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The ids in `range`, cut off at the end of the stream.
    pub fn read(&self, range: Range<usize>) -> Result<Vec<i32>> {
        (range.start..range.end.min(self.len())).map(|index| self.id(index)).collect()
    }

    /// Words that tell this stream from others by its ids, whatever its file's name and type.
    pub(crate) fn fingerprint(&self) -> String {
        if self.is_synthetic() {
            return "synthetic".into();
        }
        let length = self.len();
        let last_start = length.saturating_sub(RUN_LENGTH);
        let runs = length.div_ceil(RUN_LENGTH).min(SAMPLED_RUNS);
        let mut hasher = Xxh3::new();
        for run in 0..runs {
            let start = last_start * run / (runs - 1).max(1);
            let ids = (start..length.min(start + RUN_LENGTH)).map(|at| self.unchecked(at));
            hasher.update(&Vec::from_iter(ids.flat_map(|id| (id as u32).to_le_bytes())));
        }
        format!("{length} tokens with the hash {:016x}", hasher.digest())
    }

    pub(super) fn is_synthetic(&self) -> bool {
        matches!(self.stream, Stream::Synthetic)
    }

    fn id(&self, index: usize) -> Result<i32> {
        if let Stream::Joined(parts) = &self.stream {
            let part = part_with(parts, index);
            return part.tokens.id(index - part.start);
        }
        let vocabulary = self.vocabulary;
        let id = self.unchecked(index);
        match i32::try_from(id) {
            Ok(known) if (0..vocabulary as i128).contains(&id) => Ok(known),
            _ => Err(Error::TokenRange { data: self.name.clone(), index, id, vocabulary }),
        }
    }

    fn unchecked(&self, index: usize) -> i128 {
        match &self.stream {
            Stream::Packed(bytes, packing) => packing.read((**bytes).as_ref(), index),
            Stream::Joined(parts) => {
                let part = part_with(parts, index);
                part.tokens.unchecked(index - part.start)
            }
            Stream::Synthetic => ((index * 7919 + 13) % self.vocabulary) as i128,
        }
    }
}

fn part_with(parts: &[Part], index: usize) -> &Part {
    &parts[parts.partition_point(|part| part.start <= index) - 1]
}

#[allow(unsafe_code)]
fn map(file: &File) -> std::io::Result<Mmap> {
    // SAFETY: sound unless another program changes the file during the run, which the manual
    // forbids. The bytes are read only as integers, and each is checked before it is used.
    unsafe { Mmap::map(file) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(name: &str, bytes: &[u8]) -> Result<Vec<i32>, String> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(name), bytes).unwrap();
        let vocabulary =
            Vocabulary { size: 300, end_of_text: Some(299), tokenizer: &|| Ok(Tokenizer::bytes()) };
        let tokens = Tokens::open(&folder.path().join(name), &vocabulary);
        tokens.and_then(|tokens| tokens.read(0..usize::MAX)).map_err(|error| error.to_string())
    }

    fn npy(dtype: &str, data: &[u8]) -> Vec<u8> {
        let header = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': (1, 2), }}\n");
        [b"\x93NUMPY\x01\0", &[header.len() as u8, 0][..], header.as_bytes(), data].concat()
    }

    #[test]
    fn id_files_are_read_in_every_integer_type() {
        assert_eq!(open("a.bin", &[7, 0, 1, 1]), Ok(vec![7, 257]));
        assert_eq!(open("a.npy", &npy("|u1", &[7, 200])), Ok(vec![7, 200]));
        assert_eq!(open("a.NPY", &npy(">i4", &[0, 0, 0, 7, 0, 0, 1, 1])), Ok(vec![7, 257]));
    }

    #[test]
    fn a_fingerprint_follows_the_ids_and_not_their_type() {
        let fingerprint = |bytes: Vec<u8>, width| {
            let stream = Stream::Packed(Box::new(bytes), Packing::plain(width));
            Tokens { name: String::new(), vocabulary: 256, stream }.fingerprint()
        };
        // Checkpoints hold these words, so other words for the same ids would be a false alarm.
        assert_eq!(fingerprint(vec![7, 9], 1), "2 tokens with the hash 6e2dba0ba6f73d1f");
        assert_eq!(fingerprint(vec![7, 0, 9, 0], 2), fingerprint(vec![7, 9], 1));

        let length = 2 * RUN_LENGTH + 5;
        let of_zeros = fingerprint(vec![0; length], 1);
        for changed in [0, RUN_LENGTH - 1, RUN_LENGTH, 2 * RUN_LENGTH, length - 1] {
            let mut ids = vec![0; length];
            ids[changed] = 1;
            assert_ne!(fingerprint(ids, 1), of_zeros, "id {changed} does not count");
        }
    }

    #[test]
    fn bad_id_files_name_the_cause() {
        let refusal = |name, bytes: &[u8]| open(name, bytes).unwrap_err();
        assert!(refusal("a.npy", &npy("|i1", &[7, 255])).contains("token 1 is -1"));
        assert!(refusal("a.bin", &[44, 1]).contains("token 0 is 300"));
        assert!(refusal("a.npy", &npy("<f4", &[0; 8])).contains("`<f4`"));
        let whole = npy("<u2", &[1, 0, 2, 0]);
        assert!((0..whole.len()).all(|end| open("a.npy", &whole[..end]).is_err()));
    }

    #[test]
    fn json_lines_are_documents() {
        let expected = Ok(vec![97, 299, 98, 10, 299]);
        assert_eq!(open("a.jsonl", b"{\"text\":\"a\"}\n{\"id\":1,\"text\":\"b\\n\"}\n"), expected);
        let messy = "\u{feff}\r\n{\"text\":\"a\"}\r\n  \r\n{\"text\":\"b\\n\"}";
        assert_eq!(open("a.jsonl", messy.as_bytes()), expected);
        let refusal = open("a.jsonl", b"{\"text\":\"a\"}\n\n{\"body\":\"b\"}\n").unwrap_err();
        assert!(refusal.contains("line 3") && refusal.contains("`body`"), "{refusal}");
    }
}
