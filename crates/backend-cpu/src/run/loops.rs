//! Runs fused loops, a tile at a time, through the precompiled routines.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Mutex;

use bytemuck::cast_slice;
use meshloom_kernels::{Isa, Routine, Words};
use smallvec::{SmallVec, smallvec};

use super::patch::{Area, Tile, combine, identity, narrow};
use super::{Address, Frame, Team};
use crate::lock;
use crate::plan::{Loop, Place, Step, TILE, Task};
use crate::view::View;

pub(super) fn run(team: &mut Team<'_>, frame: Frame<'_>, task: &Task, body: &Loop) {
    let [ref outer @ .., rows, cols] = task.writes[0].shape[..] else {
        unreachable!("loops have rows and columns")
    };
    let [tile_rows, tile_cols] = tile_shape(body, cols);
    let (down, across) = (rows.div_ceil(tile_rows), cols.div_ceil(tile_cols));
    let (isa, totals) = (team.isa, Totals::default());
    team.share(outer.iter().product::<usize>() * down * across, TILE, |part, tiles| {
        let mut worker = Worker::new(isa, frame, task, body);
        worker.streams = true;
        for tile in tiles {
            let (row, col) = (tile / across % down * tile_rows, tile % across * tile_cols);
            let shape = [tile_rows.min(rows - row), tile_cols.min(cols - col)];
            worker.tile(Area { plane: tile / across / down, corner: [row, col], shape });
        }
        totals.submit(part, worker);
    });
    totals.store(isa, frame, task, body);
}

fn tile_shape(body: &Loop, cols: usize) -> [usize; 2] {
    let cols = cols.min(body.max_cols);
    [TILE / cols, cols]
}

/// The reductions of each thread. They are combined in the threads' order, so runs repeat exactly.
#[derive(Default)]
pub(super) struct Totals(Mutex<Vec<(usize, Vec<Vec<f64>>)>>);

impl Totals {
    pub(super) fn submit(&self, part: usize, worker: Worker<'_>) {
        REGISTERS.set(worker.registers);
        if !worker.totals.is_empty() {
            lock(&self.0).push((part, worker.totals));
        }
    }

    pub(super) fn store(self, isa: Isa, frame: Frame<'_>, task: &Task, body: &Loop) {
        let mut parts = lock(&self.0);
        parts.sort_by_key(|(part, _)| *part);
        let reductions = body
            .stores
            .iter()
            .zip(&task.writes)
            .filter_map(|(store, view)| Some((store.reducer?, view)));
        for (index, (reducer, view)) in reductions.enumerate() {
            let total = |at: usize| {
                let totals = parts.iter().map(|(_, totals)| totals[index][at]);
                totals.fold(identity(reducer), |a, b| combine(reducer, a, b)) as f32
            };
            let results: Vec<_> = (0..reduced_len(view)).map(total).collect();
            let out = frame.write(view, 0..results.len() * view.dtype.bytes());
            match narrow(view.dtype) {
                Some(narrow) => narrow.narrow(isa, cast_slice(&results), out),
                None => out.copy_from_slice(cast_slice(&results)),
            }
        }
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Register([u32; TILE]);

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
    /// The steps whose values differ from tile to tile.
    varying: SmallVec<[usize; 32]>,
    /// For each reduction, this thread's totals.
    totals: Vec<Vec<f64>>,
    /// Whether tiles come in the order of memory, so that the next one can be fetched early.
    streams: bool,
}

impl<'a> Worker<'a> {
    pub(super) fn new(isa: Isa, frame: Frame<'a>, task: &'a Task, body: &'a Loop) -> Self {
        let mut registers = REGISTERS.take();
        let needed = body.registers.iter().max().map_or(0, |last| last + 2);
        if registers.len() < needed {
            registers.resize(needed, Register([0; TILE]));
        }
        let totals = body.stores.iter().zip(&task.writes);
        let totals = totals
            .filter_map(|(store, view)| Some(vec![identity(store.reducer?); reduced_len(view)]))
            .collect();
        let (values, varying) =
            (smallvec![Tile::All(0); body.steps.len()], (0..body.steps.len()).collect());
        Self { isa, frame, task, body, registers, values, varying, totals, streams: false }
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
        let (len, registers) = (area.len(), self.registers.as_mut_ptr());
        // SAFETY: registers were counted for this loop, and a step's own is none of its operands'.
        let register = |index: usize| unsafe { &mut (&mut (*registers.add(index)).0)[..len] };
        self.varying.retain(|&mut index| {
            let out = register(body.registers[index] + 1);
            let (value, varies) = match &body.steps[index] {
                Step::Word(word) => (Tile::All(*word), false),
                Step::Load(read) => {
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
                Step::Apply(routine, operands) => {
                    let (mut inputs, mut uniform) = ([Words::All(0); 4], true);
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
        let (isa, len, mut totals) = (self.isa, area.len(), self.totals.iter_mut());
        for (store, view) in self.body.stores.iter().zip(&self.task.writes) {
            let (staging, own) = self.registers.split_at_mut(1);
            let value = match self.values[store.value].words(len) {
                Words::Each(words) => words,
                all => {
                    let out = &mut own[self.body.registers[store.value]].0[..len];
                    Routine::Copy.apply(isa, &[all], out);
                    out
                }
            };
            match store.reducer.and_then(|reducer| Some((reducer, totals.next()?))) {
                Some((reducer, totals)) => {
                    let totals =
                        area.of(view, Address(totals.as_mut_ptr().cast()), size_of::<f64>());
                    totals.reduce(isa, reducer, cast_slice(value));
                }
                None => {
                    let patch = area.of(view, self.frame.address(view), view.dtype.bytes());
                    patch.store(isa, view.dtype, value, &mut staging[0].0[..len]);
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
