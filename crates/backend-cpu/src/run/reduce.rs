//! The arithmetic of collectives.

use std::sync::OnceLock;

use meshloom_backend::Result;
use meshloom_ir::{DType, Literal, Op, Reducer, Type};
use meshloom_kernels::{Isa, Routine, Words};

use super::number::{Number, with_number};
use super::{Address, DeviceThreads};

/// The elements that are reduced at a time, few enough to stay in the first-level cache.
const CHUNK: usize = 1024;

/// Combines the same elements of several sources, and writes the result to each target.
pub(super) struct Reduction<'a> {
    pub dtype: DType,
    pub reducer: Reducer,
    pub sources: &'a [Address],
    pub targets: &'a [Address],
    pub rows: Rows,
}

/// The elements of a reduction.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub count: usize,
    pub len: usize,
    /// The distance between rows in the sources, and in the targets.
    pub stride: usize,
    pub target_stride: usize,
}

impl Rows {
    pub(super) fn one(len: usize) -> Self {
        Self { count: 1, len, stride: len, target_stride: len }
    }
}

impl Reduction<'_> {
    /// Sources are combined in order, so the result does not depend on who computes it.
    pub(super) fn run(&self, threads: &mut DeviceThreads<'_>) -> Result<()> {
        let isa = threads.isa;
        let chunks_per_row = self.rows.len.div_ceil(CHUNK);
        let failure = OnceLock::new();
        threads.share(self.rows.count * chunks_per_row, CHUNK, |_, chunks| {
            let mut scratch = [[0; CHUNK]; 2];
            for chunk in chunks {
                let start = chunk % chunks_per_row * CHUNK;
                if let Err(error) = self.chunk(isa, chunk / chunks_per_row, start, &mut scratch) {
                    failure.get_or_init(|| error);
                }
            }
        });
        failure.into_inner().map_or(Ok(()), |error| Err(error.into()))
    }

    /// Reduces the chunk from element `start` of a row.
    fn chunk(
        &self,
        isa: Isa,
        row: usize,
        start: usize,
        scratch: &mut [[u64; CHUNK]; 2],
    ) -> meshloom_eval::Result<()> {
        let width = self.dtype.bytes();
        let bytes = CHUNK.min(self.rows.len - start) * width;
        let read = |source: &Address| {
            let first = source.step((row * self.rows.stride + start) as isize, width);
            // SAFETY: the chunk is inside each operand, and no other member touches it.
            unsafe { std::slice::from_raw_parts(first.cast::<u8>(), bytes) }
        };
        let [mut total, mut next] =
            scratch.each_mut().map(|buffer| &mut bytemuck::cast_slice_mut(buffer)[..bytes]);
        total.copy_from_slice(read(&self.sources[0]));
        for source in &self.sources[1..] {
            combine(isa, self.dtype, self.reducer, [total, read(source)], next)?;
            std::mem::swap(&mut total, &mut next);
        }
        for target in self.targets {
            let first = target.step((row * self.rows.target_stride + start) as isize, width);
            // SAFETY: likewise for each result.
            unsafe { first.cast::<u8>().copy_from_nonoverlapping(total.as_ptr(), bytes) };
        }
        Ok(())
    }
}

fn combine(
    isa: Isa,
    dtype: DType,
    reducer: Reducer,
    operands: [&[u8]; 2],
    out: &mut [u8],
) -> meshloom_eval::Result<()> {
    let routine = match (dtype, reducer) {
        (DType::F32, Reducer::Sum) => Routine::Add,
        (DType::F32, Reducer::Max) => Routine::Maximum,
        _ if dtype.accumulator() == dtype && reducer != Reducer::Region => {
            // Bools are stored as bytes, whose sum would be no bool.
            let is_any = dtype == DType::Bool && reducer == Reducer::Sum;
            let reducer = if is_any { Reducer::Max } else { reducer };
            with_number!(dtype, T => combine_numbers::<T>(reducer, operands, out));
            return Ok(());
        }
        _ => {
            let ty = Type::new(dtype, [out.len() / dtype.bytes()]);
            let [a, b] = operands.map(|bytes| Literal::from_bytes(ty.clone(), bytes));
            let op = Op::Binary(reducer.binary().unwrap_or(meshloom_ir::BinaryOp::Add));
            out.copy_from_slice(meshloom_eval::op(&op, &[], &[a?, b?])?[0].bytes());
            return Ok(());
        }
    };
    routine.apply(
        isa,
        &operands.map(|bytes| Words::Each(bytemuck::cast_slice(bytes))),
        bytemuck::cast_slice_mut(out),
    );
    Ok(())
}

fn combine_numbers<T: Number>(reducer: Reducer, operands: [&[u8]; 2], out: &mut [u8]) {
    let [a, b] = operands
        .map(|bytes| bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>));
    for (out, (a, b)) in bytemuck::cast_slice_mut(out).iter_mut().zip(a.zip(b)) {
        *out = a.combine(reducer, b);
    }
}
