//! What one thread has so far of one reduction in a loop.

use std::ops::Range;

use bytemuck::cast_slice;
use meshloom_backend::Result;
use meshloom_ir::{DType, Reducer};
use meshloom_kernels::{self as kernels, Isa, Routine, Words};

use super::Address;
use super::number::{Number, with_reducer};
use super::patch::Area;
use crate::pool::filled;
use crate::view::View;

/// On fewer values, calling a routine costs more than it saves.
const SHORTEST_TO_HALVE: usize = 128;

/// A total for each element of the result. Narrow integers wrap only when they are stored, which
/// gives the same low bits.
pub(super) enum PartialTotals {
    Floats(Vec<f64>),
    /// Also bools and the narrow unsigned integers, which compare alike as `i32`.
    Signed(Vec<i32>),
    Unsigned(Vec<u32>),
}

impl PartialTotals {
    pub(super) fn new(reducer: Reducer, dtype: DType, len: usize) -> Result<Self> {
        let identity = reducer.identity(dtype);
        Ok(match dtype {
            _ if dtype.is_float() => Self::Floats(filled(len, identity.float())?),
            DType::U32 => Self::Unsigned(filled(len, identity.int() as u32)?),
            _ => Self::Signed(filled(len, identity.int() as i32)?),
        })
    }

    /// Takes in the `words` of one tile. `view` is that of the result, for which these were made,
    /// and `staging` has room for the tile.
    pub(super) fn add(
        &mut self,
        isa: Isa,
        reducer: Reducer,
        view: &View,
        area: Area,
        words: &[u32],
        staging: &mut [u32],
    ) {
        let halver = halving_routine(reducer, view.dtype);
        let mut adder = Adder { isa, reducer, halver, staging };
        match self {
            Self::Floats(totals) => {
                for_each_run(totals, view, area, words, |totals, step, values| {
                    adder.add_floats(totals, step, values);
                });
            }
            Self::Signed(totals) => {
                for_each_run(totals, view, area, words, |totals, step, values| {
                    adder.add::<i32>(totals, step, values);
                });
            }
            Self::Unsigned(totals) => {
                for_each_run(totals, view, area, words, |totals, step, values| {
                    adder.add::<u32>(totals, step, values);
                });
            }
        }
    }

    /// Takes in another thread's totals of the same reduction.
    pub(super) fn merge(&mut self, reducer: Reducer, other: &Self) {
        match (self, other) {
            (Self::Floats(totals), Self::Floats(more)) => add_run(reducer, totals, 1, more),
            (Self::Signed(totals), Self::Signed(more)) => add_run(reducer, totals, 1, more),
            (Self::Unsigned(totals), Self::Unsigned(more)) => add_run(reducer, totals, 1, more),
            _ => unreachable!("all threads keep a reduction in one type"),
        }
    }

    /// Some of the totals, as a loop holds such values.
    pub(super) fn words(&self, part: Range<usize>) -> Vec<u32> {
        match self {
            Self::Floats(totals) => totals[part].iter().map(|&x| (x as f32).to_bits()).collect(),
            Self::Signed(totals) => cast_slice(&totals[part]).to_vec(),
            Self::Unsigned(totals) => totals[part].to_vec(),
        }
    }
}

/// Calls `add` for each run of a tile, with the totals from the run's first on, the step from one
/// value's total to the next, and the values.
fn for_each_run<T: Number>(
    totals: &mut [T::Total],
    view: &View,
    area: Area,
    words: &[u32],
    mut add: impl FnMut(&mut [T::Total], usize, &[T]),
) {
    // Counted from null in elements of one byte, an address is an index.
    let patch = area.of(view, Address(std::ptr::null_mut()), 1);
    let run = if patch.is_uniform() { words.len() } else { area.shape[1] };
    let step = if patch.is_uniform() { 0 } else { view.strides[view.rank() - 1] as usize };
    for (row, values) in cast_slice(words).chunks(run).enumerate() {
        add(&mut totals[patch.row(row).0.addr()..], step, values);
    }
}

/// The routine that combines two words exactly, where that beats a plain loop.
fn halving_routine(reducer: Reducer, dtype: DType) -> Option<Routine> {
    match (reducer, dtype) {
        (Reducer::Min, _) if dtype.is_float() => Some(Routine::Minimum),
        _ if dtype.is_float() => None,
        (Reducer::Max, DType::U32) => Some(Routine::UnsignedMaximum),
        (Reducer::Min, DType::U32) => Some(Routine::UnsignedMinimum),
        (Reducer::Max, _) => Some(Routine::SignedMaximum),
        (Reducer::Min, _) => Some(Routine::SignedMinimum),
        _ => None,
    }
}

/// Does what [`add_run`] does, with the kernels' wide vectors where they apply.
struct Adder<'a> {
    isa: Isa,
    reducer: Reducer,
    halver: Option<Routine>,
    staging: &'a mut [u32],
}

impl Adder<'_> {
    fn add_floats(&mut self, totals: &mut [f64], step: usize, values: &[f32]) {
        let isa = self.isa;
        match (self.reducer, step) {
            (Reducer::Sum, 0) => totals[0] += kernels::sum(isa, values),
            (Reducer::Sum, 1) => kernels::accumulate(isa, &mut totals[..values.len()], values),
            (Reducer::Max, 0) => {
                totals[0] = totals[0].combine(Reducer::Max, kernels::max(isa, values).into());
            }
            _ => self.add(totals, step, values),
        }
    }

    /// A long run for one total is first shortened, by combining its two halves again and again.
    fn add<T: Number>(&mut self, totals: &mut [T::Total], step: usize, run: &[T]) {
        let mut values = run;
        let mut free = &mut *self.staging;
        while let Some(routine) = self.halver
            && step == 0
            && values.len() >= SHORTEST_TO_HALVE
        {
            let half = values.len() / 2;
            let (pairs, odd_one) = values.split_at(2 * half);
            if !odd_one.is_empty() {
                add_run(self.reducer, totals, step, odd_one);
            }
            let halves = [&pairs[..half], &pairs[half..]].map(|x| Words::Each(cast_slice(x)));
            let (shorter, rest) = free.split_at_mut(half);
            routine.apply(self.isa, &halves, shorter);
            values = cast_slice(shorter);
            free = rest;
        }
        add_run(self.reducer, totals, step, values);
    }
}

/// Combines value `i` into total `i * step`.
fn add_run<T: Number>(reducer: Reducer, totals: &mut [T::Total], step: usize, values: &[T]) {
    with_reducer!(reducer, REDUCER => {
        let combine = |total: T::Total, value: &T| total.combine(REDUCER, value.to_total());
        match step {
            0 => totals[0] = values.iter().fold(totals[0], combine),
            1 => {
                for (total, value) in totals.iter_mut().zip(values) {
                    *total = combine(*total, value);
                }
            }
            _ => {
                for (total, value) in totals.iter_mut().step_by(step).zip(values) {
                    *total = combine(*total, value);
                }
            }
        }
    });
}
