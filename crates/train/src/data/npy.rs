//! The header of NumPy's `.npy` files.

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

    /// Reads the header of an `.npy` file, and checks the file's length against it.
    pub(super) fn of_npy(file: &[u8]) -> Result<Self, String> {
        let (start, length) = match file.strip_prefix(b"\x93NUMPY") {
            Some(&[1, _, a, b, ..]) => (10, u32::from_le_bytes([a, b, 0, 0])),
            Some(&[2 | 3, _, a, b, c, d, ..]) => (12, u32::from_le_bytes([a, b, c, d])),
            _ => return Err("it is not a NumPy array".into()),
        };
        let offset = start + length as usize;
        let header = String::from_utf8_lossy(file.get(start..offset).ok_or("it is cut off")?);
        let header = header.replace('"', "'").replace(' ', "");
        let field = |key: &str, end: char| {
            let value = header.split_once(key).and_then(|(_, rest)| rest.split(end).next());
            value.ok_or("its header is damaged")
        };
        let dtype = field("'descr':'", '\'')?;
        let &[order, kind @ (b'i' | b'u'), width @ (b'1' | b'2' | b'4' | b'8')] = dtype.as_bytes()
        else {
            return Err(format!("it holds `{dtype}` values, but token ids are integers"));
        };
        let shape = field("'shape':(", ')')?.split_terminator(',').map(str::parse);
        let shape: Vec<usize> = shape.collect::<Result<_, _>>().or(Err("its shape is damaged"))?;
        if field("'fortran_order':", ',')? == "True" && shape.iter().filter(|&&n| n > 1).count() > 1
        {
            return Err("it is in Fortran order; save `numpy.ascontiguousarray` of it".into());
        }
        let width = usize::from(width - b'0');
        let (needed, held) =
            (shape.iter().fold(width, |n, &d| n.saturating_mul(d)), file.len() - offset);
        if needed != held {
            return Err(format!("its shape {shape:?} takes {needed} bytes, but it holds {held}"));
        }
        Ok(Self { offset, width, signed: kind == b'i', big_endian: order == b'>' })
    }

    /// Integer `index` of `bytes`.
    pub(super) fn read(self, bytes: &[u8], index: usize) -> i128 {
        let digits = bytes[self.offset + index * self.width..][..self.width].iter();
        let append = |value: i128, &digit: &u8| value << 8 | i128::from(digit);
        let value = if self.big_endian { digits.fold(0, append) } else { digits.rfold(0, append) };
        let unused = 128 - 8 * self.width;
        if self.signed { value << unused >> unused } else { value }
    }
}
