//! Chooses how each loop walks its elements, and where it keeps its values.

use meshloom_kernels::Routine;

use crate::plan::{Instruction, Kernel, Loop, Plan, TILE};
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
    let shape = views[0].shape.clone();
    // A view that is strided along the columns is read well if its contiguous dimension is the rows.
    let mut strided = views.iter().filter(|view| view.strides[last].abs() > 1);
    let transposed = strided.find_map(|view| view.strides.iter().position(|&stride| stride == 1));
    let rows = match transposed {
        Some(contiguous) => contiguous,
        // A plane that is much smaller than a tile takes a longer dimension for its rows.
        None if shape[last - 1] * shape[last] < TILE / 2 => {
            (0..last).max_by_key(|&dim| shape[dim]).expect("a loop has two dimensions")
        }
        None => last - 1,
    };
    let order: Vec<_> = (0..last).filter(|&dim| dim != rows).chain([rows, last]).collect();
    for view in views.iter_mut() {
        *view = view.permuted(&order);
    }
    if transposed.is_some() { TRANSPOSING_COLS.max(TILE / shape[rows]) } else { TILE }
}

/// Lets sums and differences compute the products that only they use, which saves passes over the
/// tile.
fn absorb_products(body: &mut Loop) {
    let mut uses = vec![0; body.instructions.len()];
    let operands = body.instructions.iter().flat_map(Instruction::operands).copied();
    for value in operands.chain(body.stores.iter().map(|store| store.value)) {
        uses[value] += 1;
    }
    for index in 0..body.instructions.len() {
        let Instruction::Apply(routine, operands) = &body.instructions[index] else { continue };
        let &[left, right] = &operands[..] else { continue };
        let factors = |value: usize| match &body.instructions[value] {
            Instruction::Apply(Routine::Multiply, factors) if uses[value] == 1 => {
                Some(&factors[..])
            }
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
        body.instructions[index] = Instruction::Apply(routine, operands.into());
        // A constant that nothing reads costs nothing, and keeps the other values' numbers.
        for value in absorbed {
            body.instructions[value] = Instruction::Word(0);
        }
    }
}

fn assign_registers(body: &mut Loop) {
    // A loaded tile may still be in its operand's memory, which another store may overwrite.
    if body.stores.len() > 1 {
        for store in &mut body.stores {
            if matches!(body.instructions[store.value], Instruction::Load(_)) {
                body.instructions.push(Instruction::Apply(Routine::Copy, [store.value][..].into()));
                store.value = body.instructions.len() - 1;
            }
        }
    }
    let mut last_uses: Vec<_> = (0..body.instructions.len()).collect();
    for (index, instruction) in body.instructions.iter().enumerate() {
        for &value in instruction.operands().iter() {
            last_uses[value] = index;
        }
    }
    for store in body.stores.iter() {
        last_uses[store.value] = usize::MAX;
    }
    // For each register, the last instruction that needs what it holds.
    let mut busy_until: Vec<usize> = Vec::new();
    for (index, last_use) in last_uses.into_iter().enumerate() {
        let register =
            busy_until.iter().position(|&until| until < index).unwrap_or(busy_until.len());
        busy_until.resize(busy_until.len().max(register + 1), 0);
        busy_until[register] = last_use;
        body.registers.push(register);
    }
}
