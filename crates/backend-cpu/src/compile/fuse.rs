//! Joins tasks, so that values pass through the cache instead of memory.
//!
//! A joined task runs where the later of its parts did, and only if nothing between them needs
//! the earlier. So fusion cannot make a cycle.

use meshloom_kernels::Routine;

use super::Draft;
use crate::plan::{Instruction, Kernel, Store, Task};
use crate::view::View;

/// Loops stop growing here, which bounds their working memory and the time to compile them.
const MAX_INSTRUCTIONS: usize = 96;
/// The most loops that compute one value again. Batch norm reads its centred input in this many.
const MAX_COPIES: usize = 5;

/// Turns `dot + x` into a product that starts from `x`: a bias, a residual or an accumulator.
pub(super) fn add_into_dots(draft: &mut Draft) {
    let readers = draft.readers();
    let mut writers = draft.writers();
    let mut is_gone = vec![false; draft.tasks.len()];
    for add in 0..draft.tasks.len() {
        let task = &draft.tasks[add];
        let instructions = task.as_loop().map(|body| &body.instructions[..]);
        if !matches!(instructions, Some([_, _, Instruction::Apply(Routine::Add, _)])) {
            continue;
        }
        // Of two products, the later one starts from the earlier.
        let candidates =
            (0..2).filter_map(|side| absorbing_product(draft, &readers, &writers, add, side));
        let Some(Absorber { dot, addend }) = candidates.max_by_key(|absorber| absorber.dot) else {
            continue;
        };
        let sum = task.writes[0].slot;
        let addend_comes_later = writers[addend.slot].last() > Some(&dot);
        draft.tasks[dot].reads.push(addend);
        draft.tasks[dot].writes[0].slot = sum;
        if addend_comes_later {
            // The product moves to the addition's place.
            draft.tasks.swap(dot, add);
            is_gone[dot] = true;
            writers[sum] = vec![add];
        } else {
            is_gone[add] = true;
            writers[sum] = vec![dot];
        }
    }
    draft.reorder((0..is_gone.len()).filter(|&index| !is_gone[index]));
}

/// A product that can take over an addition.
struct Absorber {
    dot: usize,
    /// The addition's other operand, in the product's shape.
    addend: View,
}

/// The product that operand `side` of the task `add` is, if nothing else needs that product.
fn absorbing_product(
    draft: &Draft,
    readers: &[Vec<usize>],
    writers: &[Vec<usize>],
    add: usize,
    side: usize,
) -> Option<Absorber> {
    let operands = &draft.tasks[add].reads;
    let product = &operands[side];
    let other = &operands[1 - side];
    let &[dot] = &writers[product.slot][..] else { return None };
    let Task { kernel: Kernel::Dot { limited, .. }, reads, writes } = &draft.tasks[dot] else {
        return None;
    };
    let result = &writes[0];
    let is_private = readers[result.slot] == [add]
        && other.slot != result.slot
        && !draft.slots[result.slot].returned;
    let has_addend = reads.len() > 2 + usize::from(*limited);
    let sum = &draft.tasks[add].writes[0];
    if !is_private || has_addend || ![result, product, sum].iter().all(|view| draft.is_whole(view))
    {
        return None;
    }
    let addend = other.reshaped(&result.shape)?;
    (addend.has_dense_rows() && !draft.is_counter(&addend)).then_some(Absorber { dot, addend })
}

/// Moves each elementwise loop into the first loop that reads its result, or into all of them if
/// that is cheaper than storing it.
pub(super) fn producers_into_consumers(draft: &mut Draft) {
    let readers = draft.readers();
    let writers = draft.writers();
    // For each task, the tasks that it is now part of.
    let mut homes: Vec<_> = (0..draft.tasks.len()).map(|index| vec![index]).collect();
    for index in (0..draft.tasks.len()).rev() {
        let producer = &draft.tasks[index];
        let slot = producer.writes[0].slot;
        let elementwise = producer.as_loop().is_some_and(|body| body.stores[0].reducer.is_none());
        if !elementwise || writers[slot].len() > 1 {
            continue;
        }
        let mut consumers: Vec<_> =
            readers[slot].iter().flat_map(|&reader| &homes[reader]).copied().collect();
        consumers.sort_unstable();
        consumers.dedup();
        let copies =
            if consumers.len() <= MAX_COPIES && is_cheap(producer) { MAX_COPIES } else { 1 };
        let try_join = |&home: &usize| Some((home, join(producer, &draft.tasks[home])?));
        let joined: Vec<_> = consumers.iter().take(copies).filter_map(try_join).collect();
        // Any other reader needs it stored: by the first consumer if that has it, or else as before.
        let is_stored = joined.len() < consumers.len() || draft.slots[slot].returned;
        if !joined.is_empty() && joined[0].0 == consumers[0] {
            homes[index].clear();
        }
        for (home, mut task) in joined {
            if !is_stored || home != consumers[0] {
                drop_first_store(&mut task);
            }
            draft.tasks[home] = task;
            homes[index].push(home);
        }
    }
    draft.reorder((0..homes.len()).filter(|&index| homes[index].contains(&index)));
}

/// Whether computing a loop again costs no more than reading its result.
fn is_cheap(task: &Task) -> bool {
    use Routine::*;
    // What is repeated, such as a mean for each channel, stays in the cache.
    let mut streams = task.reads.iter().filter(|view| view.is_full());
    let first = streams.next();
    let simple = |instruction: &Instruction| !matches!(instruction, Instruction::Apply(routine, _) if !matches!(routine, Add | Subtract | Multiply | Negate));
    streams.all(|view| Some(view) == first)
        && task.as_loop().is_some_and(|body| body.instructions.iter().all(simple))
}

fn drop_first_store(task: &mut Task) {
    if let Kernel::Loop(body) = &mut task.kernel {
        body.stores.remove(0);
        task.writes.remove(0);
    }
}

/// Joins loops that run one after the other on the same data, then makes a loop that follows a
/// product its epilogue.
pub(super) fn neighbours(draft: &mut Draft) {
    let mut tasks: Vec<Task> = Vec::new();
    for task in std::mem::take(&mut draft.tasks) {
        if let Some(last) = tasks.last_mut()
            && shares_data(last, &task)
            && let Some(joined) = join(last, &task)
        {
            *last = joined;
        } else {
            tasks.push(task);
        }
    }
    for index in 1..tasks.len() {
        if let Some(over_product) = as_epilogue(&tasks[index - 1], &tasks[index]) {
            tasks[index] = over_product;
            if let Kernel::Dot { epilogue, .. } = &mut tasks[index - 1].kernel {
                *epilogue = true;
            }
        }
    }
    draft.tasks = tasks;
}

/// Whether `second` streams through a slot that `first` has just had in the cache.
fn shares_data(first: &Task, second: &Task) -> bool {
    let mut streams = second.reads.iter().filter(|view| view.varies());
    streams.any(|view| first.views().any(|other| other.slot == view.slot))
}

/// `next` as a loop over the rows and columns of the product, if it reads that element by element.
fn as_epilogue(dot: &Task, next: &Task) -> Option<Task> {
    let c = &dot.writes[0];
    if !matches!(dot.kernel, Kernel::Dot { .. }) || c.rank() != 2 || next.is_copy() {
        return None;
    }
    let next = reshaped(next, &c.shape)?;
    let mut of_product = next.reads.iter().filter(|view| view.slot == c.slot).peekable();
    let aligned = of_product.peek().is_some() && of_product.all(|view| view.same_layout(c));
    let along_rows =
        next.reads.iter().chain(&next.writes).all(|view| matches!(view.strides[1], 0 | 1));
    (aligned && along_rows).then_some(next)
}

/// The same loop over another shape of as many elements.
fn reshaped(task: &Task, shape: &[usize]) -> Option<Task> {
    let body = task.as_loop()?;
    if task.writes[0].elements() != shape.iter().product() {
        return None;
    }
    let all = |views: &[View]| views.iter().map(|view| view.reshaped(shape)).collect::<Option<_>>();
    Some(Task {
        reads: all(&task.reads)?,
        writes: all(&task.writes)?,
        kernel: Kernel::Loop(body.clone()),
    })
}

/// `first` as a loop over the shape of `second`. If that reads its result transposed, so that the
/// two go through it in different orders, `first` takes the order of `second`.
fn in_step_with(first: &Task, second: &Task) -> Option<Task> {
    let is_result = |read: &&View| first.writes.iter().any(|write| write.slot == read.slot);
    let Some(read) = second.reads.iter().find(is_result) else {
        return reshaped(first, &second.writes[0].shape);
    };
    let order = read.memory_order();
    let mut task = reshaped(first, &read.permuted(&order).shape)?;
    for view in task.reads.iter_mut().chain(&mut task.writes) {
        *view = view.unpermuted(&order);
    }
    Some(task)
}

/// One loop that does `first` and then `second`, if each element of `second` needs only the same
/// element of `first`.
fn join(first: &Task, second: &Task) -> Option<Task> {
    let later = second.as_loop()?;
    let Task { kernel: Kernel::Loop(mut body), mut reads, mut writes } =
        in_step_with(first, second)?
    else {
        return None;
    };
    let rewrites =
        second.writes.iter().any(|view| writes.iter().any(|other| other.slot == view.slot));
    if rewrites || body.instructions.len() + later.instructions.len() > MAX_INSTRUCTIONS {
        return None;
    }
    let mut values = Vec::with_capacity(later.instructions.len());
    for instruction in &later.instructions {
        let instruction = match instruction {
            Instruction::Load(read) => {
                let view = &second.reads[*read];
                if let Some(write) = writes.iter().position(|written| written.slot == view.slot) {
                    let store = body.stores[write];
                    let written = &writes[write];
                    let same_words = written.dtype == view.dtype || view.dtype.bytes() == 4;
                    if store.reducer.is_some() || !written.same_layout(view) || !same_words {
                        return None;
                    }
                    values.push(store.value);
                    continue;
                }
                Instruction::Load(intern(&mut reads, view.clone()))
            }
            Instruction::Word(word) => Instruction::Word(*word),
            Instruction::Apply(routine, operands) => {
                Instruction::Apply(*routine, operands.iter().map(|&x| values[x]).collect())
            }
        };
        values.push(intern(&mut body.instructions, instruction));
    }
    body.stores
        .extend(later.stores.iter().map(|store| Store { value: values[store.value], ..*store }));
    writes.extend_from_slice(&second.writes);
    Some(Task { kernel: Kernel::Loop(body), reads, writes })
}

/// The index of `item`, which is added if it is new.
fn intern<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|known| *known == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}
