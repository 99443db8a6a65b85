//! What one thread has so far of one reduction in a loop.

use std::ops::Range;

use bytemuck::cast_slice;
use meshloom_backend::Result;
use meshloom_ir::{DType, Reducer};
use meshloom_kernels::{self as kernels, Isa};

use super::Address;
use super::number::{Number, with_reducer};
use super::patch::Area;
use crate::pool::filled;
use crate::view::View;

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

    /// Takes in the `words` of one tile. `view` is that of the result, for which these were made.
    pub(super) fn add(
        &mut self,
        isa: Isa,
        reducer: Reducer,
        view: &View,
        area: Area,
        words: &[u32],
    ) {
        match self {
            Self::Floats(totals) => {
                for_each_run(totals, view, area, words, |totals, step, values| {
                    add_floats(isa, reducer, totals, step, values);
                });
            }
            Self::Signed(totals) => {
                for_each_run(totals, view, area, words, |totals, step, values| {
                    add_run::<i32>(reducer, totals, step, values);
                });
            }
            Self::Unsigned(totals) => {
                for_each_run(totals, view, area, words, |totals, step, values| {
                    add_run::<u32>(reducer, totals, step, values);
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
    add: impl Fn(&mut [T::Total], usize, &[T]),
) {
    // Counted from null in elements of one byte, an address is an index.
    let patch = area.of(view, Address(std::ptr::null_mut()), 1);
    let run = if patch.is_uniform() { words.len() } else { area.shape[1] };
    let step = if patch.is_uniform() { 0 } else { view.strides[view.rank() - 1] as usize };
    for (row, values) in cast_slice(words).chunks(run).enumerate() {
        add(&mut totals[patch.row(row).0.addr()..], step, values);
    }
}

fn add_floats(isa: Isa, reducer: Reducer, totals: &mut [f64], step: usize, values: &[f32]) {
    match (reducer, step) {
        (Reducer::Sum, 0) => totals[0] += kernels::sum(isa, values),
        (Reducer::Sum, 1) => kernels::accumulate(isa, &mut totals[..values.len()], values),
        (Reducer::Max, 0) => {
            totals[0] = totals[0].combine(reducer, kernels::max(isa, values).into());
        }
        _ => add_run(reducer, totals, step, values),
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
