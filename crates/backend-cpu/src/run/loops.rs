//! Runs fused loops, a tile at a time, through the precompiled routines.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use meshloom_backend::{Error, Result};
use meshloom_ir::Reducer;
use meshloom_kernels::{Isa, Routine, Words};
use smallvec::{SmallVec, smallvec};

use super::narrow::narrow;
use super::patch::{Area, Tile};
use super::totals::PartialTotals;
use super::{DeviceThreads, Frame};
use crate::lock;
use crate::plan::{Instruction, Loop, Place, TILE, Task};
use crate::view::View;

pub(super) fn run(
    threads: &mut DeviceThreads<'_>,
    frame: Frame<'_>,
    task: &Task,
    body: &Loop,
) -> Result<()> {
    let [ref outer @ .., rows, cols] = task.writes[0].shape[..] else {
        unreachable!("loops have rows and columns")
    };
    let [tile_rows, tile_cols] = tile_shape(body, cols);
    let down = rows.div_ceil(tile_rows);
    let across = cols.div_ceil(tile_cols);
    let isa = threads.isa;
    let totals = Totals::default();
    threads.share(outer.iter().product::<usize>() * down * across, TILE, |part, tiles| {
        let Some(mut worker) = totals.worker(isa, frame, task, body) else { return };
        worker.streams = true;
        for tile in tiles {
            let row = tile / across % down * tile_rows;
            let col = tile % across * tile_cols;
            let shape = [tile_rows.min(rows - row), tile_cols.min(cols - col)];
            worker.tile(Area { plane: tile / across / down, corner: [row, col], shape });
        }
        totals.submit(part, worker);
    });
    totals.store(isa, frame, task, body)
}

fn tile_shape(body: &Loop, cols: usize) -> [usize; 2] {
    let cols = cols.min(body.max_cols);
    [TILE / cols, cols]
}

/// The reductions of each thread. They are combined in the threads' order, so runs repeat exactly.
#[derive(Default)]
pub(super) struct Totals {
    /// By the thread's part in the loop; then for each reduction, its totals.
    parts: Mutex<BTreeMap<usize, Vec<PartialTotals>>>,
    failure: OnceLock<Error>,
}

impl Totals {
    /// A thread's worker. Without memory for its totals there is none, and the task will fail.
    pub(super) fn worker<'a>(
        &self,
        isa: Isa,
        frame: Frame<'a>,
        task: &'a Task,
        body: &'a Loop,
    ) -> Option<Worker<'a>> {
        Worker::new(isa, frame, task, body).map_err(|error| self.failure.set(error)).ok()
    }

    pub(super) fn submit(&self, part: usize, worker: Worker<'_>) {
        REGISTERS.set(worker.registers);
        if !worker.totals.is_empty() {
            lock(&self.parts).insert(part, worker.totals);
        }
    }

    pub(super) fn store(self, isa: Isa, frame: Frame<'_>, task: &Task, body: &Loop) -> Result<()> {
        if let Some(error) = self.failure.into_inner() {
            return Err(error);
        }
        let mut parts = std::mem::take(&mut *lock(&self.parts)).into_values();
        let mut merged = parts.next().unwrap_or_default();
        for part in parts {
            for (index, (reducer, _)) in reductions(task, body).enumerate() {
                merged[index].merge(reducer, &part[index]);
            }
        }
        for (totals, (_, view)) in merged.iter().zip(reductions(task, body)) {
            let len = reduced_len(view);
            let width = view.dtype.bytes();
            for start in (0..len).step_by(TILE) {
                let end = len.min(start + TILE);
                let out = frame.write(view, start * width..end * width);
                narrow(isa, view.dtype, &totals.words(start..end), out);
            }
        }
        Ok(())
    }
}

/// The writes of a loop that are reductions.
fn reductions<'a>(task: &'a Task, body: &'a Loop) -> impl Iterator<Item = (Reducer, &'a View)> {
    body.stores.iter().zip(&task.writes).filter_map(|(store, view)| Some((store.reducer?, view)))
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Register([u32; TILE]);

impl Register {
    /// The first `len` words of register `index`. Borrowing all registers instead would invalidate
    /// the tiles that point into the others.
    ///
    /// # Safety
    /// The register must exist, and no tile in it may be read afterwards but through the result.
    unsafe fn borrow<'a>(registers: *mut Self, index: usize, len: usize) -> &'a mut [u32] {
        // SAFETY: the caller's promise.
        let register = unsafe { &mut *registers.add(index) };
        &mut register.0[..len]
    }
}

thread_local!(static REGISTERS: Cell<Vec<Register>> = const { Cell::new(Vec::new()) });

/// One thread's part in a loop.
pub(super) struct Worker<'a> {
    isa: Isa,
    frame: Frame<'a>,
    task: &'a Task,
    body: &'a Loop,
    /// The first is for staging.
    registers: Vec<Register>,
    values: SmallVec<[Tile; 32]>,
    /// The instructions whose values differ from tile to tile.
    varying: SmallVec<[usize; 32]>,
    /// For each reduction, this thread's totals.
    totals: Vec<PartialTotals>,
    /// Whether tiles come in the order of memory, so that the next one can be fetched early.
    streams: bool,
}

impl<'a> Worker<'a> {
    fn new(isa: Isa, frame: Frame<'a>, task: &'a Task, body: &'a Loop) -> Result<Self> {
        let mut totals = Vec::new();
        for (reducer, view) in reductions(task, body) {
            totals.push(PartialTotals::new(reducer, view.dtype, reduced_len(view))?);
        }
        let mut registers = REGISTERS.take();
        let needed = body.registers.iter().max().map_or(0, |last| last + 2);
        if registers.len() < needed {
            registers.resize(needed, Register([0; TILE]));
        }
        let values = smallvec![Tile::All(0); body.instructions.len()];
        let varying = (0..body.instructions.len()).collect();
        Ok(Self { isa, frame, task, body, registers, values, varying, totals, streams: false })
    }

    /// Runs on any rectangle of a loop that has two dimensions.
    pub(super) fn block(&mut self, rows: Range<usize>, cols: Range<usize>) {
        let [tile_rows, tile_cols] = tile_shape(self.body, cols.len());
        for row in rows.clone().step_by(tile_rows) {
            for col in cols.clone().step_by(tile_cols) {
                let shape = [tile_rows.min(rows.end - row), tile_cols.min(cols.end - col)];
                self.tile(Area { plane: 0, corner: [row, col], shape });
            }
        }
    }

    fn tile(&mut self, area: Area) {
        self.compute(area);
        self.store(area);
    }

    fn compute(&mut self, area: Area) {
        let Self { isa, frame, task, body, .. } = *self;
        let len = area.len();
        let registers = self.registers.as_mut_ptr();
        // SAFETY: registers were counted for this loop, and an instruction's own is none of its operands'.
        let register = |index: usize| unsafe { Register::borrow(registers, index, len) };
        self.varying.retain(|&mut index| {
            let out = register(body.registers[index] + 1);
            let (value, varies) = match &body.instructions[index] {
                Instruction::Word(word) => (Tile::All(*word), false),
                Instruction::Load(read) => {
                    let view = &task.reads[*read];
                    let patch = area.of(view, frame.address(view), view.dtype.bytes());
                    let counts = matches!(frame.places[view.slot], Place::Counter);
                    let value = if counts {
                        patch.count(out)
                    } else {
                        patch.load(isa, view.dtype, out, register(0))
                    };
                    if self.streams && !counts {
                        patch.prefetch_next();
                    }
                    (value, counts || view.varies())
                }
                Instruction::Apply(routine, operands) => {
                    let mut inputs = [Words::All(0); 4];
                    let mut uniform = true;
                    for (input, &operand) in inputs.iter_mut().zip(operands) {
                        *input = self.values[operand].words(len);
                        uniform &= matches!(input, Words::All(_));
                    }
                    routine.apply(
                        isa,
                        &inputs[..operands.len()],
                        if uniform { &mut out[..1] } else { out },
                    );
                    (if uniform { Tile::All(out[0]) } else { Tile::At(out.as_ptr()) }, true)
                }
            };
            self.values[index] = value;
            varies
        });
    }

    fn store(&mut self, area: Area) {
        let len = area.len();
        let registers = self.registers.as_mut_ptr();
        // SAFETY: no value lives in the staging register, or in that of a value without a tile.
        let register = |index: usize| unsafe { Register::borrow(registers, index, len) };
        let mut totals = self.totals.iter_mut();
        for (store, view) in self.body.stores.iter().zip(&self.task.writes) {
            let tile = self.values[store.value];
            let target = area.of(view, self.frame.address(view), view.dtype.bytes());
            // A cast in place that keeps the bits must not write what it has borrowed to read.
            if store.reducer.is_none() && target.holds(tile) {
                continue;
            }
            let value = match tile.words(len) {
                Words::Each(words) => words,
                all => {
                    let out = register(self.body.registers[store.value] + 1);
                    Routine::Copy.apply(self.isa, &[all], out);
                    out
                }
            };
            match store.reducer.and_then(|reducer| Some((reducer, totals.next()?))) {
                Some((reducer, totals)) => {
                    totals.add(self.isa, reducer, view, area, value, register(0))
                }
                None => {
                    if self.streams {
                        target.prefetch_next();
                    }
                    target.store(self.isa, view.dtype, value, register(0))
                }
            }
        }
    }
}

/// The elements of the dense tensor that a reduction's view repeats.
fn reduced_len(view: &View) -> usize {
    view.shape
        .iter()
        .zip(&view.strides)
        .filter(|(_, stride)| **stride != 0)
        .map(|(size, _)| size)
        .product()
}
