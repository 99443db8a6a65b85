//! How token ids lie in `.npy` and `.bin` files.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use meshloom_hub::foreign_format;
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

/// llm.c's header is 256 `i32`: a magic number, a version, and the count of the tokens.
const LLM_C_HEADER: usize = 1024;
const LLM_C_U16: u32 = 20_240_520;
const LLM_C_U32: u32 = 20_240_801;

/// Megatron's index starts with this and a version of eight bytes. A byte with the type follows.
const MEGATRON_MAGIC: &[u8] = b"MMIDIDX\0\0";

/// So many bytes of an unmarked file are looked at for signs that it holds no `u16` ids. Fewer than
/// the least prove nothing.
const INSPECTED_BYTES: usize = 1 << 12;
const LEAST_EVIDENCE: usize = 64;

/// The type of the little-endian ids in a `.bin` file that does not say it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names are Rust's")]
pub enum TokenType {
    U16,
    U32,
    I32,
    I64,
}

/// How token ids lie in an array of bytes.
#[derive(Clone, Copy)]
pub(super) struct Packing {
    pub(super) offset: usize,
    pub(super) width: usize,
    signed: bool,
    big_endian: bool,
}

impl Packing {
    /// Unsigned little-endian integers of `width` bytes, with no header.
    pub(super) fn plain(width: usize) -> Self {
        Self { offset: 0, width, signed: false, big_endian: false }
    }

    fn signed(width: usize) -> Self {
        Self { signed: true, ..Self::plain(width) }
    }

    /// The `.bin` file at `path` says what it holds by a header, or by an index beside it. Otherwise
    /// it holds `given` ids, or else `u16`.
    pub(super) fn of_bin(
        path: &Path,
        file: &[u8],
        given: Option<TokenType>,
        vocabulary: usize,
    ) -> Result<Self, String> {
        if file.starts_with(b"\x93NUMPY") {
            return Self::of_npy(file);
        }
        if let Some(cause) = foreign_format(&file[..file.len().min(INSPECTED_BYTES)]) {
            return Err(cause.into());
        }
        let marked = match Self::of_llm_c(file)? {
            Some(packing) => Some(packing),
            None => Self::of_megatron(&path.with_extension("idx"))?,
        };
        let packing = match (marked, given) {
            (Some(packing), _) => packing,
            (None, Some(TokenType::U16)) => Self::plain(2),
            (None, Some(TokenType::U32)) => Self::plain(4),
            (None, Some(TokenType::I32)) => Self::signed(4),
            (None, Some(TokenType::I64)) => Self::signed(8),
            (None, None) => check_is_u16(file, vocabulary).map(|()| Self::plain(2))?,
        };
        if !(file.len() - packing.offset).is_multiple_of(packing.width) {
            let Self { width, .. } = packing;
            return Err(format!(
                "its {} bytes are no whole number of {width}-byte ids",
                file.len()
            ));
        }
        Ok(packing)
    }

    fn of_llm_c(file: &[u8]) -> Result<Option<Self>, String> {
        let Some(header) = file.get(..LLM_C_HEADER) else { return Ok(None) };
        let word = |index: usize| u32::from_le_bytes(header.as_chunks().0[index]);
        let width = match word(0) {
            LLM_C_U16 => 2,
            LLM_C_U32 => 4,
            _ => return Ok(None),
        };
        let held = (file.len() - LLM_C_HEADER) / width;
        if word(2) as usize != held {
            return Err(format!("its header counts {} tokens, but it holds {held}", word(2)));
        }
        Ok(Some(Self { offset: LLM_C_HEADER, ..Self::plain(width) }))
    }

    fn of_megatron(index: &Path) -> Result<Option<Self>, String> {
        if !index.exists() {
            return Ok(None);
        }
        let mut header = [0; MEGATRON_MAGIC.len() + 9];
        let read = File::open(index).and_then(|mut file| file.read_exact(&mut header));
        if read.is_err() || !header.starts_with(MEGATRON_MAGIC) {
            return Err(format!(
                "{} beside it cannot be read as Megatron's index",
                index.display()
            ));
        }
        match header[header.len() - 1] {
            1 => Ok(Some(Self::plain(1))),
            2 => Ok(Some(Self::signed(1))),
            3 => Ok(Some(Self::signed(2))),
            4 => Ok(Some(Self::signed(4))),
            5 => Ok(Some(Self::signed(8))),
            8 => Ok(Some(Self::plain(2))),
            code => Err(format!("its index has the type code {code}, which is no integer's")),
        }
    }

    /// Reads the header of an `.npy` file, and checks the file's length against it.
    pub(super) fn of_npy(file: &[u8]) -> Result<Self, String> {
        let mut data = file;
        let header = NpyHeader::from_reader(&mut data).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => "it is cut off".to_owned(),
            _ => format!("it is not a NumPy array: {error}"),
        })?;
        let not_integers = |dtype| format!("it holds `{dtype}` values, but token ids are integers");
        let DType::Plain(dtype) = header.dtype() else {
            return Err(not_integers(header.dtype().descr()));
        };
        let signed = match dtype.type_char() {
            TypeChar::Int => true,
            TypeChar::Uint => false,
            _ => return Err(not_integers(dtype.to_string())),
        };
        let shape = header.shape();
        let has_rows_and_columns = shape.iter().filter(|&&size| size > 1).count() > 1;
        if header.order() == Order::Fortran && has_rows_and_columns {
            return Err("it is in Fortran order; save `numpy.ascontiguousarray` of it".into());
        }
        let width = dtype.size_field();
        let needed = shape.iter().fold(width, |bytes, &size| bytes.saturating_mul(size));
        let held = data.len();
        if needed != held as u64 {
            return Err(format!("its shape {shape:?} takes {needed} bytes, but it holds {held}"));
        }
        let big_endian = dtype.endianness() == Endianness::Big;
        Ok(Self { offset: file.len() - held, width: width as usize, signed, big_endian })
    }

    /// Integer `index` of `bytes`.
    pub(super) fn read(self, bytes: &[u8], index: usize) -> i128 {
        let digits = bytes[self.offset + index * self.width..][..self.width].iter();
        let append = |value: i128, &digit: &u8| value << 8 | i128::from(digit);
        let value = if self.big_endian { digits.fold(0, append) } else { digits.rfold(0, append) };
        // Shifting up and back extends the sign.
        let unused = 128 - 8 * self.width;
        if self.signed { value << unused >> unused } else { value }
    }
}

/// Each half of a wider id is a valid `u16` id too, so nothing later would notice the mistake.
fn check_is_u16(file: &[u8], vocabulary: usize) -> Result<(), String> {
    if vocabulary > 1 << 16 {
        return Err(format!(
            "it does not say the type of its ids, and u16 cannot hold all {vocabulary} of the model; \
             give `--token-type u32`, or the type that it has"
        ));
    }
    let head = &file[..file.len().min(INSPECTED_BYTES)];
    if head.len() < LEAST_EVIDENCE || head.iter().all(|&byte| byte == 0) {
        return Ok(());
    }
    // Ids of a slightly larger vocabulary still leave their last byte zero.
    for (width, name) in [(8, "i64"), (4, "u32")] {
        if head.chunks_exact(width).all(|id| id[2] < 4 && id[3..].iter().all(|&byte| byte == 0)) {
            return Err(format!(
                "it looks like {name} ids, and would be read as u16; give `--token-type {name}`, \
                 or `--token-type u16` if that is what it holds"
            ));
        }
    }
    if head.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()) {
        return Err("it holds text, and no token ids; name it .txt".into());
    }
    Ok(())
}
