//! Gives every slot an address, once.
//!
//! A result that can overwrite a dying operand joins that operand's chain. A chain that starts at
//! a donated argument lives there, one that ends in an output gets a block, and the rest share
//! the arena.

use std::collections::{BTreeMap, BTreeSet};

use meshloom_backend::{Error, Result};

use super::Draft;
use crate::plan::{Output, Place, Plan, Task};
use crate::view::Slot;

/// Slots start on cache lines.
const ALIGNMENT: usize = 64;
/// Far more than any machine has, and so far below `usize::MAX` that adding a slot cannot wrap.
const MAX_ARENA_BYTES: usize = 1 << 56;

/// The first and last moments at which a slot is in use.
#[derive(Clone, Copy)]
struct Life {
    start: usize,
    end: usize,
}

pub(super) fn assign(draft: Draft) -> Result<Plan> {
    let moments = moments(&draft.tasks);
    let mut lives = lives(&draft, &moments);
    let heads = chain_in_place(&draft, &moments, &mut lives);
    let mut places: Vec<_> = draft.slots.iter().map(|storage| storage.place.clone()).collect();

    let mut fresh = Vec::new();
    let mut block_of = |slot: Slot| {
        let head = heads[slot];
        if let Some(Place::Block(block)) = places[head] {
            return block;
        }
        let start = lives[head].start;
        let bytes = draft.slots[head].bytes;
        let vacant = |&argument: &Slot| {
            let storage = &draft.slots[argument];
            storage.is_reusable() && storage.bytes == bytes && lives[argument].end < start
        };
        let block = draft.slots[slot].replaces.filter(vacant).unwrap_or_else(|| {
            fresh.push(bytes);
            draft.arguments + fresh.len() - 1
        });
        if block < draft.arguments {
            lives[block].end = usize::MAX;
        }
        places[head] = Some(Place::Block(block));
        block
    };
    let outputs = draft.outputs.iter().map(|&slot| Output { slot, block: block_of(slot) });
    let mut outputs: Vec<_> = outputs.collect();

    let temporary = |&slot: &Slot| {
        heads[slot] == slot && places[slot].is_none() && lives[slot].start != usize::MAX
    };
    let temporaries: Vec<_> = (0..places.len()).filter(temporary).collect();
    let arena_bytes = pack(&draft, &temporaries, &lives, &mut places)?;
    let places: Vec<_> =
        heads.iter().map(|&head| places[head].clone().unwrap_or(Place::Unused)).collect();

    let mut tasks = draft.tasks;
    drop_copies_in_place(&mut tasks, &mut outputs, &heads);
    let written =
        tasks.iter().flat_map(|task| &task.writes).filter_map(|view| match places[view.slot] {
            Place::Block(block) if block < draft.arguments => Some(block),
            _ => None,
        });
    let overwritten = written.collect::<BTreeSet<_>>().into_iter().collect();
    let slot_bytes: Vec<_> = draft.slots.iter().map(|storage| storage.bytes).collect();
    let arguments = slot_bytes[..draft.arguments].to_vec();
    Ok(Plan { tasks, places, slot_bytes, arena_bytes, arguments, overwritten, fresh, outputs })
}

/// Drops each copy onto its own source. What used the copy uses the source's slot from then on.
fn drop_copies_in_place(tasks: &mut Vec<Task>, outputs: &mut [Output], heads: &[Slot]) {
    let mut renamed: Vec<Slot> = (0..heads.len()).collect();
    tasks.retain_mut(|task| {
        for view in task.reads.iter_mut().chain(&mut task.writes) {
            view.slot = renamed[view.slot];
        }
        let in_place = task.is_copy() && heads[task.reads[0].slot] == heads[task.writes[0].slot];
        if in_place {
            renamed[task.writes[0].slot] = task.reads[0].slot;
        }
        !in_place
    });
    for output in outputs {
        output.slot = renamed[output.slot];
    }
}

/// When each task runs, from 1. A product and its epilogue run at once.
fn moments(tasks: &[Task]) -> Vec<usize> {
    let is_epilogue = |index: usize| index > 0 && tasks[index - 1].has_epilogue();
    (0..tasks.len()).map(|index| index + usize::from(!is_epilogue(index))).collect()
}

fn lives(draft: &Draft, moments: &[usize]) -> Vec<Life> {
    let mut lives = vec![Life { start: usize::MAX, end: 0 }; draft.slots.len()];
    for (task, &now) in draft.tasks.iter().zip(moments) {
        for view in task.reads.iter().chain(&task.writes) {
            lives[view.slot] = Life { start: lives[view.slot].start.min(now), end: now };
        }
    }
    for &slot in draft.outputs.iter() {
        lives[slot].end = usize::MAX;
    }
    lives
}

/// For each slot, the first of its chain, whose life is extended to cover the chain's.
fn chain_in_place(draft: &Draft, moments: &[usize], lives: &mut [Life]) -> Vec<Slot> {
    let mut heads: Vec<_> = (0..draft.slots.len()).collect();
    let mut overwritten = vec![false; draft.slots.len()];
    for (index, (task, &now)) in draft.tasks.iter().zip(moments).enumerate() {
        let at_once = |other: usize| moments.get(other) == Some(&now) && other != index;
        let partner = [index.wrapping_sub(1), index + 1].into_iter().find(|&other| at_once(other));
        let partner_reads = partner.map_or(&[][..], |other| &draft.tasks[other].reads);
        // Outputs choose first, so that no temporary takes the argument that one should replace.
        let mut writes: Vec<_> = task.writes.iter().enumerate().collect();
        writes.sort_by_key(|(_, view)| draft.slots[view.slot].replaces.is_none());
        for (position, write) in writes {
            let storage = &draft.slots[write.slot];
            if lives[write.slot].start != now || write.bytes() != storage.bytes {
                continue;
            }
            let allowed = task.overwritable(position);
            let can_overwrite = |&slot: &Slot| {
                let mut reads = task.reads.iter().enumerate().filter(|(_, view)| view.slot == slot);
                (lives[slot].end == now && !overwritten[slot])
                    && (draft.slots[slot].is_reusable() && draft.slots[slot].bytes == storage.bytes)
                    && reads.all(|(read, view)| allowed.contains(&read) && view.same_layout(write))
                    && partner_reads.iter().all(|view| view.slot != slot)
                    // An output that replaces an argument would otherwise need a block of its own.
                    && (storage.replaces.is_none() || heads[slot] < draft.arguments)
            };
            let preference = |&slot: &Slot| {
                (Some(heads[slot]) != storage.replaces, heads[slot] >= draft.arguments)
            };
            let operands = task.reads[allowed.clone()].iter().map(|view| view.slot);
            if let Some(slot) = operands.filter(can_overwrite).min_by_key(preference) {
                overwritten[slot] = true;
                heads[write.slot] = heads[slot];
                lives[heads[slot]].end = lives[write.slot].end;
            }
        }
    }
    heads
}

/// Places `slots` in the arena by best fit, in order of time, and returns its size.
fn pack(
    draft: &Draft,
    slots: &[Slot],
    lives: &[Life],
    places: &mut [Option<Place>],
) -> Result<usize> {
    let ends = |&slot: &Slot| [(lives[slot].start, false, slot), (lives[slot].end, true, slot)];
    let mut events: Vec<_> = slots.iter().flat_map(ends).collect();
    events.sort_unstable();
    let mut arena = Arena::default();
    for (_, _, slot) in events {
        let bytes = draft.slots[slot].bytes.max(1).next_multiple_of(ALIGNMENT);
        match places[slot] {
            Some(Place::Arena(offset)) => arena.release(offset, bytes),
            _ => places[slot] = Some(Place::Arena(arena.take(bytes))),
        }
        if arena.size > MAX_ARENA_BYTES {
            return Err(Error::Compile(format!(
                "the program needs more than {MAX_ARENA_BYTES} bytes of working memory"
            )));
        }
    }
    Ok(arena.size)
}

#[derive(Default)]
struct Arena {
    size: usize,
    /// The length of the gap at each offset. No two are adjacent.
    gaps: BTreeMap<usize, usize>,
}

impl Arena {
    fn take(&mut self, bytes: usize) -> usize {
        let gaps = || self.gaps.iter().map(|(&offset, &length)| (offset, length));
        let best = gaps().filter(|gap| gap.1 >= bytes).min_by_key(|gap| gap.1);
        let at_end = gaps().next_back().filter(|(offset, length)| offset + length == self.size);
        let (offset, length) = best.or(at_end).unwrap_or((self.size, 0));
        self.gaps.remove(&offset);
        if length > bytes {
            self.gaps.insert(offset + bytes, length - bytes);
        }
        self.size = self.size.max(offset + bytes);
        offset
    }

    fn release(&mut self, offset: usize, bytes: usize) {
        let bytes = bytes + self.gaps.remove(&(offset + bytes)).unwrap_or(0);
        match self.gaps.range_mut(..offset).next_back() {
            Some((before, length)) if before + *length == offset => *length += bytes,
            _ => drop(self.gaps.insert(offset, bytes)),
        }
    }
}
