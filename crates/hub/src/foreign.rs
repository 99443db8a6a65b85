//! Files that people hand over in the place of text or token ids.

/// Bytes that a format has at a fixed place, and what to say of a file that has them.
struct Signature {
    offset: usize,
    bytes: &'static [u8],
    cause: &'static str,
}

const fn starting(bytes: &'static [u8], cause: &'static str) -> Signature {
    Signature { offset: 0, bytes, cause }
}

const SIGNATURES: [Signature; 13] = [
    starting(
        b"version https://git-lfs",
        "it is a Git LFS pointer; fetch the file with `git lfs pull`",
    ),
    starting(
        b"PK\x03\x04",
        "it is a ZIP archive, as .xlsx, .npz and PyTorch's files are too; unpack it, or save a \
         spreadsheet as CSV",
    ),
    starting(b"\xd0\xcf\x11\xe0", "it is an Office document; save it as CSV or as text"),
    starting(b"%PDF-", "it is a PDF document; extract its text"),
    starting(b"\x1f\x8b\x08", "it is a gzip file; unpack it"),
    starting(b"\x28\xb5\x2f\xfd", "it is a zstd file; unpack it"),
    starting(b"\xfd7zXZ\0", "it is an xz file; unpack it"),
    starting(b"7z\xbc\xaf\x27\x1c", "it is a 7-Zip archive; unpack it"),
    starting(b"ARROW1\0\0", "it is an Arrow file; save it as Parquet"),
    starting(b"\x93NUMPY", "it is a NumPy array; name it .npy"),
    starting(
        b"ML\xefR",
        "it is MLIR bytecode; give its text, such as `exported.mlir_module()` or \
         `lowered.as_text()` of JAX",
    ),
    Signature { offset: 4, bytes: b"1AY&SY", cause: "it is a bzip2 file; unpack it" },
    Signature { offset: 257, bytes: b"ustar", cause: "it is a tar archive; unpack it" },
];

/// What a file that starts with `head` is and what to do about it, if it is plainly an archive, a
/// document or the like.
pub fn foreign_format(head: &[u8]) -> Option<&'static str> {
    let matches = |signature: &&Signature| {
        // A signature within the file could be part of a text by chance, and texts have no zeros.
        let is_credible = signature.offset == 0 || head.contains(&0) || head.starts_with(b"BZh");
        is_credible
            && head.get(signature.offset..).is_some_and(|at| at.starts_with(signature.bytes))
    };
    SIGNATURES.iter().find(matches).map(|signature| signature.cause)
}
