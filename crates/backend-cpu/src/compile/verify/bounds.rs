//! Each slot lies within its memory, and each view within its slot.

use std::ops::RangeInclusive;

use super::{Checked, require};
use crate::plan::{Place, Plan, Task};
use crate::view::View;

/// The alignment of the widest element type. Arenas, blocks and constants all start on it.
const ALIGNMENT: usize = 8;

pub(super) fn check_slots(plan: &Plan) -> Checked {
    require!(plan.places.len() == plan.slot_bytes.len(), "a slot has no size");
    let blocks = [&plan.arguments[..], &plan.fresh].concat();
    for (slot, (place, &bytes)) in plan.places.iter().zip(&plan.slot_bytes).enumerate() {
        let fits = match place {
            Place::Arena(offset) => {
                let end = offset.checked_add(bytes);
                offset.is_multiple_of(ALIGNMENT) && end.is_some_and(|end| end <= plan.arena_bytes)
            }
            Place::Block(block) => blocks.get(*block) == Some(&bytes),
            Place::Constant(data) => data.bytes().len() == bytes,
            Place::Counter | Place::Unused => true,
        };
        require!(fits, "slot {slot} does not lie within its memory");
    }
    for output in &plan.outputs {
        let place = plan.places.get(output.slot);
        let in_block = matches!(place, Some(&Place::Block(block)) if block == output.block);
        require!(in_block, "output slot {} is not in its block", output.slot);
    }
    Ok(())
}

pub(super) fn check_views(plan: &Plan, task: &Task) -> Checked {
    for view in task.views() {
        let slot = view.slot;
        let is_placed = !matches!(plan.places.get(slot), None | Some(Place::Unused));
        require!(is_placed, "slot {slot} has no place");
        require!(view.shape.len() == view.strides.len(), "{view:?} lacks a stride");
        if view.shape.contains(&0) {
            continue;
        }
        let elements = view.shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
        let bytes = elements.and_then(|elements| elements.checked_mul(view.dtype.bytes()));
        require!(bytes.is_some(), "{view:?} has too many elements to count");
        let capacity = plan.slot_bytes[slot] / view.dtype.bytes();
        let inside = reach(view)
            .is_some_and(|reach| *reach.start() >= 0 && reach.end().unsigned_abs() < capacity);
        require!(inside, "{view:?} leaves its slot of {capacity} elements");
    }
    Ok(())
}

/// The lowest and the highest offset of a view's elements, unless computing them overflows.
fn reach(view: &View) -> Option<RangeInclusive<isize>> {
    let mut lowest = view.offset;
    let mut highest = view.offset;
    for (&size, &stride) in view.shape.iter().zip(&view.strides) {
        let distance = isize::try_from(size - 1).ok()?.checked_mul(stride)?;
        lowest = lowest.checked_add(distance.min(0))?;
        highest = highest.checked_add(distance.max(0))?;
    }
    Some(lowest..=highest)
}
