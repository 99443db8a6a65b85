//! Joins tasks, so that values pass through the cache instead of memory.
//!
//! A joined task runs where the later of its parts did, and only if nothing between them needs
//! the earlier. So fusion cannot make a cycle.

use meshloom_kernels::Routine;

use super::Draft;
use crate::plan::{Kernel, Step, Store, Task};
use crate::view::View;

/// Loops stop growing here, which bounds their working memory and the time to compile them.
const MAX_STEPS: usize = 96;
/// The most loops that compute one value again.
const MAX_COPIES: usize = 3;

/// Turns `dot + x` into a product that starts from `x`: a bias, a residual or an accumulator.
pub(super) fn add_into_dots(draft: &mut Draft) {
    let (readers, mut writers) = (draft.readers(), draft.writers());
    let mut gone = vec![false; draft.tasks.len()];
    for add in 0..draft.tasks.len() {
        let task = &draft.tasks[add];
        let adds = task
            .as_loop()
            .is_some_and(|body| matches!(body.steps[..], [_, _, Step::Apply(Routine::Add, _)]));
        let candidate = |side: usize| {
            let product = &task.reads[side];
            let &[dot] = &writers[product.slot][..] else { return None };
            let Task { kernel: Kernel::Dot { limited, .. }, reads, writes } = &draft.tasks[dot]
            else {
                return None;
            };
            let (c, other) = (&writes[0], &task.reads[1 - side]);
            let private =
                readers[c.slot] == [add] && other.slot != c.slot && !draft.slots[c.slot].returned;
            let fits = private
                && reads.len() == 2 + usize::from(*limited)
                && draft.is_whole(c)
                && draft.is_whole(product);
            let addend = fits.then(|| other.reshaped(&c.shape))??;
            (addend.has_dense_rows() && !draft.is_counter(&addend)).then_some((dot, addend))
        };
        let later_dot = || (0..2).filter_map(candidate).max_by_key(|(dot, _)| *dot);
        let Some((dot, addend)) = adds.then(later_dot).flatten() else { continue };
        let (sum, waits) = (task.writes[0].slot, writers[addend.slot].last() > Some(&dot));
        draft.tasks[dot].reads.push(addend);
        draft.tasks[dot].writes[0].slot = sum;
        let (kept, dropped) = if waits { (add, dot) } else { (dot, add) };
        draft.tasks.swap(dot, kept);
        gone[dropped] = true;
        writers[sum] = vec![kept];
    }
    draft.reorder((0..gone.len()).filter(|&index| !gone[index]));
}

/// Moves each elementwise loop into the first loop that reads its result, or into all of them if
/// that is cheaper than storing it.
pub(super) fn producers_into_consumers(draft: &mut Draft) {
    let (readers, writers) = (draft.readers(), draft.writers());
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
    let mut streams = task.reads.iter().filter(|view| view.varies());
    let first = streams.next();
    let simple = |step: &Step| !matches!(step, Step::Apply(routine, _) if !matches!(routine, Add | Subtract | Multiply | Negate));
    streams.all(|view| Some(view) == first)
        && task.as_loop().is_some_and(|body| body.steps.iter().all(simple))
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
        let shares = |last: &&mut Task| {
            let mut varying = task.reads.iter().filter(|view| view.varies());
            varying.any(|view| {
                last.reads.iter().chain(&last.writes).any(|other| other.slot == view.slot)
            })
        };
        match tasks.last_mut().filter(shares).and_then(|last| Some((join(last, &task)?, last))) {
            Some((joined, last)) => *last = joined,
            None => tasks.push(task),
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
    let body = task.as_loop().filter(|_| task.writes[0].elements() == shape.iter().product())?;
    let all = |views: &[View]| views.iter().map(|view| view.reshaped(shape)).collect::<Option<_>>();
    Some(Task {
        reads: all(&task.reads)?,
        writes: all(&task.writes)?,
        kernel: Kernel::Loop(body.clone()),
    })
}

/// One loop that does `first` and then `second`, if each element of `second` needs only the same
/// element of `first`.
fn join(first: &Task, second: &Task) -> Option<Task> {
    let later = second.as_loop()?;
    let Task { kernel: Kernel::Loop(mut body), mut reads, mut writes } =
        reshaped(first, &second.writes[0].shape)?
    else {
        return None;
    };
    let rewrites =
        second.writes.iter().any(|view| writes.iter().any(|other| other.slot == view.slot));
    if rewrites || body.steps.len() + later.steps.len() > MAX_STEPS {
        return None;
    }
    let mut values = Vec::with_capacity(later.steps.len());
    for step in &later.steps {
        let step = match step {
            Step::Load(read) => {
                let view = &second.reads[*read];
                if let Some(write) = writes.iter().position(|written| written.slot == view.slot) {
                    let (store, written) = (body.stores[write], &writes[write]);
                    let same_words = written.dtype == view.dtype || view.dtype.bytes() == 4;
                    if store.reducer.is_some() || !written.same_layout(view) || !same_words {
                        return None;
                    }
                    values.push(store.value);
                    continue;
                }
                Step::Load(intern(&mut reads, view.clone()))
            }
            Step::Word(word) => Step::Word(*word),
            Step::Apply(routine, operands) => {
                Step::Apply(*routine, operands.iter().map(|&x| values[x]).collect())
            }
        };
        values.push(intern(&mut body.steps, step));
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
