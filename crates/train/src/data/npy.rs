//! The header of NumPy's `.npy` files.

use std::io::ErrorKind;

use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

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

    /// A `.bin` file holds `u16` ids, unless it is a renamed `.npy` file.
    pub(super) fn of_bin(file: &[u8]) -> Result<Self, String> {
        if file.starts_with(b"\x93NUMPY") {
            Self::of_npy(file)
        } else if file.len() % 2 == 1 {
            Err("it has an odd length, but ids are u16".into())
        } else {
            Ok(Self::plain(2))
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
