//! The checks of sorts, scans, and the other kernels that work on Rust's own number types.

use meshloom_ir::{DType, Op, Reducer};

use super::kernels::{check_dense, check_types};
use super::{Checked, require};
use crate::order::{Order, cases};
use crate::plan::Task;
use crate::run::has_wide_routine;

pub(super) fn check_sort(task: &Task, order: &Order) -> Checked {
    check_dense(task.views())?;
    let Some((words, tensors @ [first, ..])) = task.reads.split_at_checked(order.words()) else {
        return Err("a sort has its keys and then a tensor".into());
    };
    require!(words.iter().all(|view| view.dtype == DType::U32), "a key is no word");
    require!(task.reads.iter().all(|view| view.shape == first.shape), "a sort mixes shapes");
    let dtypes = tensors.iter().map(|view| view.dtype).chain([DType::I32]);
    require!(task.writes.iter().map(|view| view.dtype).eq(dtypes), "a sort changes types");
    let shape = &task.writes[0].shape;
    let is_front = match (&first.shape[..], &shape[..]) {
        ([lines @ .., size], [same @ .., kept]) => lines == same && (1..=*size).contains(kept),
        _ => false,
    };
    let is_alike = task.writes.iter().all(|view| view.shape == *shape);
    require!(is_front && is_alike, "a sort of {first:?} cannot give {shape:?}");

    let has_words =
        order.keys.iter().all(|key| key.first_read + usize::from(key.has_low_word) < words.len());
    let mut criteria = order.ranking.iter().flat_map(|ranking| &ranking.criteria);
    require!(has_words && criteria.all(|by| by.key < order.keys.len()), "a sort lacks a key");
    require!(order.goes_before.len() == cases(&order.keys), "a comparator lacks a case");
    Ok(())
}

pub(super) fn check_scan(task: &Task, dim: usize, reducer: Reducer) -> Checked {
    check_dense(task.views())?;
    let ([from], [to]) = (&task.reads[..], &task.writes[..]) else {
        return Err("a scan has one operand and one result".into());
    };
    let fits = from.ty() == to.ty() && dim < from.rank() && from.elements() > 0;
    require!(fits, "a scan of {from:?} along {dim} cannot give {to:?}");
    check_reducer(reducer, from.dtype)
}

pub(super) fn check_wide(task: &Task, op: &Op) -> Checked {
    check_dense(task.reads.iter().filter(|view| view.varies()).chain(&task.writes))?;
    check_types(op, &task.reads, task)?;
    let has_routine = task.reads.last().is_some_and(|view| has_wide_routine(op, view.dtype));
    require!(has_routine, "no routine does `{}` on these elements", op.name());
    Ok(())
}

/// A kernel can combine elements of `dtype` so. A sum of bools would leave bytes that are none.
pub(super) fn check_reducer(reducer: Reducer, dtype: DType) -> Checked {
    let sums_bools = reducer == Reducer::Sum && dtype == DType::Bool;
    let is_known = reducer != Reducer::Region && dtype.accumulator() == dtype && !sums_bools;
    require!(is_known, "no kernel combines {dtype} by {reducer:?}");
    Ok(())
}
