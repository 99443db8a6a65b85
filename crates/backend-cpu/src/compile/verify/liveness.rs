//! Live slots are disjoint, and only the run's own memory is written.
//!
//! The check plays the plan, and tracks which slot occupies each byte. The first write to a slot
//! evicts whatever was there, and an evicted slot may never be used again. So if two slots overlap
//! while both are live, the next use of the older one fails.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Checked, require};
use crate::plan::{Kernel, Place, Plan, Task};
use crate::view::{Slot, View};

pub(super) fn check(plan: &Plan) -> Checked {
    let mut memory = Memory::new(plan)?;
    for (index, task) in plan.tasks.iter().enumerate() {
        let product = index.checked_sub(1).map(|before| &plan.tasks[before]);
        let product = product.filter(|product| product.has_epilogue());
        memory.play(task, product).map_err(|problem| format!("task {index}: {problem}"))?;
    }
    for output in &plan.outputs {
        let is_there = plan.slot_bytes[output.slot] == 0 || memory.is_live(output.slot);
        require!(is_there, "output slot {} is overwritten or never written", output.slot);
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Unwritten,
    Live,
    Evicted,
}

/// An address space for the check: the arena, followed by each block.
struct Memory<'a> {
    plan: &'a Plan,
    block_starts: Vec<u128>,
    /// By slot.
    states: Vec<State>,
    /// The live slots that are in the address space, by their first byte.
    occupants: BTreeMap<u128, Slot>,
}

impl<'a> Memory<'a> {
    /// The memory at the start of a run: arguments, constants and counters are live.
    fn new(plan: &'a Plan) -> Checked<Self> {
        let mut block_starts = Vec::new();
        let mut end = plan.arena_bytes as u128;
        for &bytes in plan.arguments.iter().chain(&plan.fresh) {
            block_starts.push(end);
            end += bytes as u128;
        }
        let states = vec![State::Unwritten; plan.places.len()];
        let mut memory = Self { plan, block_starts, states, occupants: BTreeMap::new() };
        for (slot, place) in plan.places.iter().enumerate() {
            if slot < plan.arguments.len() {
                require!(
                    matches!(*place, Place::Block(block) if block == slot),
                    "argument {slot} has moved"
                );
                memory.occupy(slot)?;
            } else if matches!(place, Place::Constant(_) | Place::Counter) {
                memory.states[slot] = State::Live;
            }
        }
        Ok(memory)
    }

    /// Plays `task`, which is the epilogue of `product` if there is one.
    fn play(&mut self, task: &Task, product: Option<&Task>) -> Checked {
        for view in task.reads.iter().filter(|view| view.elements() > 0) {
            require!(self.is_live(view.slot), "it reads slot {}, which is not live", view.slot);
        }
        for (position, write) in task.writes.iter().enumerate() {
            require!(
                self.is_writable(write.slot),
                "it writes slot {}, which is read-only",
                write.slot
            );
            self.check_reads_survive(task, position)?;
            self.occupy(write.slot)?;
            let is_shared = task.writes[..position].iter().any(|other| self.overlap(other, write));
            require!(!is_shared, "two of its writes share the memory of slot {}", write.slot);
        }
        // An epilogue runs while the product still reads its factors and its addend.
        if let Some(product) = product {
            let result = &product.writes[0];
            for read in product.reads.iter().filter(|read| !self.overlap(read, result)) {
                require!(
                    self.is_live(read.slot),
                    "it overwrites slot {} of its product",
                    read.slot
                );
            }
            for view in task.views().filter(|view| self.overlap(view, result)) {
                require!(self.coincide(view, result), "it uses its product out of step");
            }
        }
        Ok(())
    }

    /// A write may share memory with a read only where the kernel works in place.
    fn check_reads_survive(&self, task: &Task, position: usize) -> Checked {
        let write = &task.writes[position];
        for (index, read) in task.reads.iter().enumerate() {
            let in_place =
                task.overwritable(position).contains(&index) && self.coincide(read, write);
            let survives = in_place || !self.overlap(read, write);
            require!(survives, "it overwrites slot {} while it reads it", read.slot);
        }
        // These kernels change what an earlier task has put there.
        let updates = matches!(task.kernel, Kernel::DynamicUpdate | Kernel::Scatter { .. });
        require!(
            !updates || self.is_live(write.slot),
            "it updates slot {}, which is not live",
            write.slot
        );
        Ok(())
    }

    /// Makes `slot` live, and evicts the slots that it overlaps.
    fn occupy(&mut self, slot: Slot) -> Checked {
        require!(
            self.states[slot] != State::Evicted,
            "slot {slot} is overwritten while it is live"
        );
        let bytes = self.bytes_of(slot);
        if self.states[slot] == State::Unwritten && !bytes.is_empty() {
            while let Some((&start, &other)) = self.occupants.range(..bytes.end).next_back()
                && self.bytes_of(other).end > bytes.start
            {
                self.occupants.remove(&start);
                self.states[other] = State::Evicted;
            }
            self.occupants.insert(bytes.start, slot);
        }
        self.states[slot] = State::Live;
        Ok(())
    }

    fn is_live(&self, slot: Slot) -> bool {
        self.states[slot] == State::Live
    }

    /// A run has its arena and its fresh blocks to itself, and the arguments that it was told to
    /// copy if they are shared.
    fn is_writable(&self, slot: Slot) -> bool {
        match self.plan.places[slot] {
            Place::Arena(_) => true,
            Place::Block(block) => {
                block >= self.plan.arguments.len()
                    || self.plan.overwritten.binary_search(&block).is_ok()
            }
            Place::Constant(_) | Place::Counter | Place::Unused => false,
        }
    }

    /// Where a slot is in the address space. Constants and counters take none of it.
    fn bytes_of(&self, slot: Slot) -> Range<u128> {
        let start = match self.plan.places[slot] {
            Place::Arena(offset) => offset as u128,
            Place::Block(block) => self.block_starts[block],
            Place::Constant(_) | Place::Counter | Place::Unused => return 0..0,
        };
        start..start + self.plan.slot_bytes[slot] as u128
    }

    /// Whether the slots of two views share a byte.
    fn overlap(&self, a: &View, b: &View) -> bool {
        let [a, b] = [a, b].map(|view| self.bytes_of(view.slot));
        a.start.max(b.start) < a.end.min(b.end)
    }

    /// Whether each index has the same address in both views.
    fn coincide(&self, a: &View, b: &View) -> bool {
        self.bytes_of(a.slot) == self.bytes_of(b.slot) && a.same_layout(b)
    }
}
