//! Safetensors files, read and written a part at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use meshloom_ir::{DType, Literal, Type};
use meshloom_runtime::{Region, for_each_run};
use meshloom_tensor::Tensor;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::{Map, json};

use crate::{Error, Result};

/// The limit that the format sets on its header.
const LONGEST_HEADER: u64 = 100_000_000;

/// An open safetensors file. Clones share it.
///
/// It is read with plain positioned reads, so only what is asked for ever takes memory.
#[derive(Clone)]
pub struct TensorFile(Arc<Opened>);

struct Opened {
    path: PathBuf,
    file: File,
    /// Each tensor's type, and where its data starts.
    entries: BTreeMap<String, (Type, u64)>,
}

impl TensorFile {
    /// Reads the header, and checks the file's length against it.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|error| Error::read(path, error))?;
        let entries = read_header(&file).map_err(|error| Error::read(path, error))?;
        Ok(Self(Arc::new(Opened { path: path.into(), file, entries })))
    }

    /// The tensors' names, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.entries.keys().map(String::as_str)
    }

    /// The type of the tensor called `name`.
    pub fn ty(&self, name: &str) -> Result<&Type> {
        Ok(&self.entry(name)?.0)
    }

    /// The tensor called `name`, as `dtype`. Each device reads its part when it needs it.
    pub fn tensor(&self, name: &str, dtype: DType) -> Result<Tensor> {
        self.block(name, &whole(self.ty(name)?), dtype)
    }

    /// Like [`tensor`](Self::tensor), for one block of it.
    pub fn block(&self, name: &str, block: &Region, dtype: DType) -> Result<Tensor> {
        let (stored, block) = (self.ty(name)?.clone(), block.to_vec());
        if block.len() != stored.rank()
            || block.iter().zip(&stored.shape).any(|(range, &size)| range.end > size)
        {
            return Err(Error::read(
                &self.0.path,
                format!("`{name}` is {stored}, which has no {block:?}"),
            ));
        }
        let (file, name, ty) = (self.clone(), name.to_owned(), Type::new(dtype, sizes(&block)));
        Ok(Tensor::deferred(ty, move |region: &Region, out: &mut [u8]| {
            let shift = |(own, outer): (&Range<usize>, &Range<usize>)| {
                outer.start + own.start..outer.start + own.end
            };
            let part: Vec<_> = region.iter().zip(&block).map(shift).collect();
            if stored.dtype == dtype {
                return file.read_into(&name, &whole(&stored), &part, (out, &part));
            }
            let mut raw = Literal::zeros(stored.with_shape(sizes(region)));
            file.read_into(&name, &whole(&stored), &part, (raw.bytes_mut(), &part))?;
            out.copy_from_slice(convert(&raw, dtype).bytes());
            Ok(())
        }))
    }

    /// Reads `part` of a tensor that spans the block `held` into the row-major block `target`.
    pub(crate) fn read_into(
        &self,
        name: &str,
        held: &Region,
        part: &Region,
        (out, target): (&mut [u8], &Region),
    ) -> meshloom_runtime::Result<()> {
        let read = self.entry(name).and_then(|(ty, start)| {
            let width = ty.dtype.bytes();
            let run = |from: usize, to: usize, length: usize| {
                self.0.file.read_exact_at(
                    &mut out[to * width..][..length * width],
                    start + (from * width) as u64,
                )
            };
            for_each_run(held, target, part, run).map_err(|error| Error::read(&self.0.path, error))
        });
        read.map_err(|error| meshloom_runtime::Error::Data(error.to_string()))
    }

    /// The XXH3 hash of a tensor's bytes.
    pub(crate) fn checksum(&self, name: &str) -> Result<u64> {
        let (ty, start) = self.entry(name)?;
        let (mut hasher, mut buffer) =
            (xxhash_rust::xxh3::Xxh3::new(), vec![0; ty.bytes().min(1 << 20)]);
        for at in (0..ty.bytes()).step_by(1 << 20) {
            let piece = &mut buffer[..(ty.bytes() - at).min(1 << 20)];
            self.0
                .file
                .read_exact_at(piece, start + at as u64)
                .map_err(|e| Error::read(&self.0.path, e))?;
            hasher.update(piece);
        }
        Ok(hasher.digest())
    }

    fn entry(&self, name: &str) -> Result<&(Type, u64)> {
        self.0
            .entries
            .get(name)
            .ok_or_else(|| Error::read(&self.0.path, format!("it has no tensor `{name}`")))
    }
}

fn read_header(file: &File) -> io::Result<BTreeMap<String, (Type, u64)>> {
    let (size, mut length) = (file.metadata()?.len(), [0; 8]);
    let length =
        file.read_exact_at(&mut length, 0).map_or(u64::MAX, |()| u64::from_le_bytes(length));
    if length > LONGEST_HEADER || 8 + length > size {
        return Err(io::Error::other("it is cut off, or is not a safetensors file"));
    }
    let mut header = vec![0; length as usize];
    file.read_exact_at(&mut header, 8)?;
    let header: Metadata = serde_json::from_slice(&header)
        .map_err(|e| io::Error::other(format!("its header is damaged: {e}")))?;
    let expected = (8 + length).saturating_add(header.data_len() as u64);
    if size != expected {
        let fault = if size < expected { "cut off" } else { "too long" };
        return Err(io::Error::other(format!(
            "it is {fault}: {size} bytes, where its header says {expected}"
        )));
    }
    let entry = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        let dtype = DType::ALL.into_iter().find(|&dtype| stored_as(dtype) == info.dtype);
        let unknown = || {
            io::Error::other(format!("`{name}` is of type {}, which is not supported", info.dtype))
        };
        let ty = Type::new(dtype.ok_or_else(unknown)?, info.shape.clone());
        ty.check().map_err(io::Error::other)?;
        Ok((name, (ty, 8 + length + info.data_offsets.0 as u64)))
    };
    header.tensors().into_iter().map(entry).collect()
}

/// Writes a safetensors file one tensor at a time, so that only one need be in memory.
pub struct TensorWriter {
    path: PathBuf,
    out: BufWriter<File>,
    waiting: std::vec::IntoIter<(String, Type)>,
}

impl TensorWriter {
    /// Creates the file and writes the header for `tensors`, which must follow in this order.
    pub fn create(path: &Path, tensors: Vec<(String, Type)>) -> Result<Self> {
        let (mut header, mut end) =
            (Map::from_iter([("__metadata__".into(), json!({ "format": "pt" }))]), 0);
        for (name, ty) in &tensors {
            let offsets = [end, end + ty.bytes()];
            header.insert(
                name.clone(),
                json!({ "dtype": stored_as(ty.dtype), "shape": ty.shape, "data_offsets": offsets }),
            );
            end = offsets[1];
        }
        let mut header = serde_json::Value::Object(header).to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        let out = BufWriter::new(File::create(path).map_err(|error| Error::write(path, error))?);
        let mut writer = Self { path: path.into(), out, waiting: tensors.into_iter() };
        writer.put(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
        Ok(writer)
    }

    /// Writes the next tensor.
    pub fn write(&mut self, data: &Literal) -> Result<()> {
        match self.waiting.next() {
            Some((_, ty)) if ty == *data.ty() => self.put(data.bytes()),
            next => Err(Error::write(
                &self.path,
                format!("the next tensor is {next:?}, not {}", data.ty()),
            )),
        }
    }

    /// Makes sure that the whole file is on disk.
    pub fn finish(mut self) -> Result<()> {
        if let Some((name, _)) = self.waiting.next() {
            return Err(Error::write(&self.path, format!("`{name}` was not written")));
        }
        self.out
            .flush()
            .and_then(|()| self.out.get_ref().sync_all())
            .map_err(|e| Error::write(&self.path, e))
    }

    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.out.write_all(bytes).map_err(|error| Error::write(&self.path, error))
    }
}

fn stored_as(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::I8 => Dtype::I8,
        DType::I16 => Dtype::I16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::U8 => Dtype::U8,
        DType::U16 => Dtype::U16,
        DType::U32 => Dtype::U32,
        DType::U64 => Dtype::U64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
    }
}

fn convert(data: &Literal, dtype: DType) -> Literal {
    let widened = data
        .values::<bf16>()
        .map(<[bf16]>::to_f32_vec)
        .or_else(|| data.values().map(<[f16]>::to_f32_vec));
    let fast = widened
        .filter(|_| dtype == DType::F32)
        .and_then(|values| Literal::new([values.len()], &values).ok());
    fast.unwrap_or_else(|| Literal::from_fn(data.ty().with_dtype(dtype), |index| data.get(index)))
}

fn whole(ty: &Type) -> Vec<Range<usize>> {
    ty.shape.iter().map(|&size| 0..size).collect()
}

pub(crate) fn sizes(region: &Region) -> Vec<usize> {
    region.iter().map(Range::len).collect()
}
