//! Matrix products, shared among threads by batch, rows or columns.

use std::ops::Range;

use meshloom_backend::Result;
use meshloom_ir::DType;
use meshloom_kernels::{Addend, Element, Factor, Gemm, Matrix, MatrixMut};
use smallvec::SmallVec;

use super::loops::Totals;
use super::{DeviceThreads, Frame};
use crate::plan::{FactorForm, Task};
use crate::view::View;

/// Threads get whole multiples of this many rows or columns.
const UNIT: usize = 16;
/// The multiply-adds that cost as much as one element of a simple loop.
const PRODUCTS_PER_ELEMENT: usize = 16;

pub(super) fn run(
    threads: &mut DeviceThreads<'_>,
    frame: Frame<'_>,
    task: &Task,
    limited: bool,
    forms: &[FactorForm; 2],
    epilogue: Option<&Task>,
) -> Result<()> {
    let isa = threads.isa;
    let c = &task.writes[0];
    let [ref batch @ .., m, n] = c.shape[..] else {
        unreachable!("products have rows and columns")
    };
    let batch_dims = batch.len();
    let batch: usize = batch.iter().product();
    let depth: usize = task.reads[0].shape[batch_dims + forms[0].row_dims..].iter().product();
    let (limit, addend) = task.reads[2..].split_at(usize::from(limited));
    let limit =
        limit.first().map(|limit| usize::try_from(frame.read::<i32>(limit)[0]).unwrap_or(0));
    let depth = limit.map_or(depth, |limit| limit.min(depth));
    let epilogue = epilogue.and_then(|task| Some((task, task.as_loop()?)));
    let totals = Totals::default();

    let multiply = |part: usize, items: Range<usize>, rows: Range<usize>, cols: Range<usize>| {
        let mut worker = epilogue.and_then(|(task, body)| totals.worker(isa, frame, task, body));
        let streams = |view: &&View| {
            view.slot != c.slot
                && view.dtype == DType::F32
                && view.strides[0] > 0
                && view.strides[1] == 1
        };
        let upcoming = epilogue.iter().flat_map(|(task, _)| &task.reads).filter(streams);
        let upcoming: SmallVec<[_; 4]> =
            upcoming.map(|view| matrix(frame, view, 0).block(rows.clone(), cols.clone())).collect();
        for item in items {
            let addend = match addend.first() {
                None => Addend::Zero,
                Some(addend) if frame.address(addend) == frame.address(c) => Addend::Output,
                Some(addend) => Addend::Matrix(matrix(frame, addend, item)),
            };
            let [a, b] =
                [0, 1].map(|side| factor(frame, &task.reads[side], forms[side], batch_dims, item));
            let gemm =
                Gemm::of_factors(a.block(0..m, 0..depth), b.block(0..depth, 0..n)).plus(addend);
            let gemm = gemm.block(rows.clone(), cols.clone()).prefetching(&upcoming);
            let stride = c.strides[c.rank() - 2];
            let corner =
                c.locate(c.rank() - 2, item) + rows.start as isize * stride + cols.start as isize;
            let corner = frame.address(c).step(corner, size_of::<f32>());
            // SAFETY: this rectangle of the result belongs to this thread alone.
            let out = unsafe {
                MatrixMut::from_raw(corner.cast(), [rows.len(), cols.len()], stride as usize)
            };
            gemm.run_with(isa, out, &mut |done_rows, done_cols| {
                let shift = |done: Range<usize>, by: usize| done.start + by..done.end + by;
                if let Some(worker) = &mut worker {
                    worker.block(shift(done_rows, rows.start), shift(done_cols, cols.start));
                }
            });
        }
        if let Some(worker) = worker {
            totals.submit(part, worker);
        }
    };

    let cost = |products: usize| products.saturating_mul(depth).div_ceil(PRODUCTS_PER_ELEMENT);
    // However few the rows, each element of `b` must be fetched.
    let costly_rows = m.max(PRODUCTS_PER_ELEMENT / 2);
    let units = |units: Range<usize>, size: usize| units.start * UNIT..size.min(units.end * UNIT);
    if batch.is_multiple_of(threads.count) || batch >= 4 * threads.count {
        threads
            .share(batch, cost(costly_rows * n), |part, items| multiply(part, items, 0..m, 0..n));
    } else if m > 2 * n {
        threads.share(m.div_ceil(UNIT), cost(batch * UNIT * n), |part, share| {
            multiply(part, 0..batch, units(share, m), 0..n)
        });
    } else {
        threads.share(n.div_ceil(UNIT), cost(batch * UNIT * costly_rows), |part, share| {
            multiply(part, 0..batch, 0..m, units(share, n))
        });
    }
    if let Some((task, body)) = epilogue {
        totals.store(isa, frame, task, body)?;
    }
    Ok(())
}

/// One item of a factor whose first `batch_dims` dimensions are the batch.
fn factor<'a>(
    frame: Frame<'a>,
    view: &'a View,
    form: FactorForm,
    batch_dims: usize,
    item: usize,
) -> Factor<'a> {
    let start = frame.address(view).step(view.locate(batch_dims, item), view.dtype.bytes());
    let element = if form.is_rounded { Element::F32AsBf16 } else { element(view) };
    let shape = &view.shape[batch_dims..];
    let strides = &view.strides[batch_dims..];
    // SAFETY: the view is inside its slot.
    unsafe { Factor::from_raw(start.cast(), element, shape, strides, form.row_dims) }
}

/// The last two dimensions of `view`, at one index of the others.
pub(super) fn matrix<'a>(frame: Frame<'a>, view: &View, item: usize) -> Matrix<'a> {
    let outer = view.rank() - 2;
    let start = frame.address(view).step(view.locate(outer, item), view.dtype.bytes());
    let shape = [view.shape[outer], view.shape[outer + 1]];
    let strides = [outer, outer + 1].map(|dim| view.strides[dim] as usize);
    // SAFETY: the view is inside its slot, and lowering made its strides non-negative.
    unsafe { Matrix::from_raw_elements(start.cast(), element(view), shape, strides) }
}

/// The view holds `f32` or bf16.
fn element(view: &View) -> Element {
    if view.dtype == DType::BF16 { Element::Bf16 } else { Element::F32 }
}
