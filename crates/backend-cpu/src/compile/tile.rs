//! Chooses how each loop walks its elements, and where it keeps its values.

use meshloom_kernels::Routine;

use crate::plan::{Kernel, Loop, Plan, Step, TILE};
use crate::view::{View, coalesce};

/// The columns of a tile whose operands disagree on which dimension is contiguous.
const TRANSPOSING_COLS: usize = 32;

pub(super) fn finish_loops(plan: &mut Plan) {
    let mut is_epilogue = false;
    for task in &mut plan.tasks {
        if let Kernel::Loop(body) = &mut task.kernel {
            body.max_cols = TILE;
            if !is_epilogue {
                let mut views = [&task.reads[..], &task.writes].concat();
                body.max_cols = order_dims(&mut views);
                task.writes = views.split_off(task.reads.len());
                task.reads = views;
            }
            absorb_products(body);
            assign_registers(body);
        }
        is_epilogue = task.has_epilogue();
    }
}

/// Gives the views few dimensions, of which the last two are the rows and columns of tiles, and
/// returns the most columns that a tile should have.
fn order_dims(views: &mut [View]) -> usize {
    coalesce(views);
    for view in &mut *views {
        while view.rank() < 2 {
            view.shape.insert(0, 1);
            view.strides.insert(0, 0);
        }
    }
    let last = views[0].rank() - 1;
    let (shape, strided) =
        (views[0].shape.clone(), views.iter().filter(|view| view.strides[last].abs() > 1));
    let transposed =
        strided.filter_map(|view| view.strides.iter().position(|&stride| stride == 1)).next();
    // A plane that is much smaller than a tile takes a longer dimension for its rows.
    let longest = || {
        (0..last).max_by_key(|&dim| shape[dim]).filter(|_| shape[last - 1] * shape[last] < TILE / 2)
    };
    let rows = transposed.or_else(longest).unwrap_or(last - 1);
    let order: Vec<_> = (0..last).filter(|&dim| dim != rows).chain([rows, last]).collect();
    views.iter_mut().for_each(|view| *view = view.permuted(&order));
    if transposed.is_some() { TRANSPOSING_COLS.max(TILE / shape[rows]) } else { TILE }
}

/// Lets sums and differences compute the products that only they use, which saves passes over the
/// tile.
fn absorb_products(body: &mut Loop) {
    let mut uses = vec![0; body.steps.len()];
    let operands = body.steps.iter().flat_map(Step::operands).copied();
    operands.chain(body.stores.iter().map(|store| store.value)).for_each(|value| uses[value] += 1);
    for index in 0..body.steps.len() {
        let Step::Apply(routine, operands) = &body.steps[index] else { continue };
        let &[left, right] = &operands[..] else { continue };
        let factors = |value: usize| match &body.steps[value] {
            Step::Apply(Routine::Multiply, factors) if uses[value] == 1 => Some(&factors[..]),
            _ => None,
        };
        let (routine, operands, absorbed) = match (routine, factors(left), factors(right)) {
            (Routine::Add, Some(a), Some(b)) => {
                (Routine::SumOfProducts, [a, b].concat(), [left, right])
            }
            (Routine::Subtract, Some(a), Some(b)) => {
                (Routine::DifferenceOfProducts, [a, b].concat(), [left, right])
            }
            (Routine::Add, Some(a), None) => {
                (Routine::ProductPlus, [a, &[right]].concat(), [left; 2])
            }
            (Routine::Add, None, Some(b)) => {
                (Routine::ProductPlus, [b, &[left]].concat(), [right; 2])
            }
            (Routine::Subtract, None, Some(b)) => {
                (Routine::MinusProduct, [b, &[left]].concat(), [right; 2])
            }
            _ => continue,
        };
        body.steps[index] = Step::Apply(routine, operands.into());
        // A constant that nothing reads costs nothing, and keeps the other values' numbers.
        absorbed.into_iter().for_each(|value| body.steps[value] = Step::Word(0));
    }
}

fn assign_registers(body: &mut Loop) {
    // A loaded tile may still be in its operand's memory, which another store may overwrite.
    if body.stores.len() > 1 {
        for store in &mut body.stores {
            if matches!(body.steps[store.value], Step::Load(_)) {
                body.steps.push(Step::Apply(Routine::Copy, [store.value][..].into()));
                store.value = body.steps.len() - 1;
            }
        }
    }
    let mut last_uses: Vec<_> = (0..body.steps.len()).collect();
    for (index, step) in body.steps.iter().enumerate() {
        step.operands().iter().for_each(|&value| last_uses[value] = index);
    }
    body.stores.iter().for_each(|store| last_uses[store.value] = usize::MAX);
    // For each register, the last step that needs what it holds.
    let mut busy_until: Vec<usize> = Vec::new();
    for (index, last_use) in last_uses.into_iter().enumerate() {
        let register =
            busy_until.iter().position(|&until| until < index).unwrap_or(busy_until.len());
        busy_until.resize(busy_until.len().max(register + 1), 0);
        busy_until[register] = last_use;
        body.registers.push(register);
    }
}
