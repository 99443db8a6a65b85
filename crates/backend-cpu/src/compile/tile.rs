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
            assign_registers(body);
        }
        is_epilogue = matches!(task.kernel, Kernel::Dot { epilogue: true });
    }
}

/// Gives the views few dimensions, of which the last two are the rows and columns of tiles, and
/// returns the most columns that a tile should have.
fn order_dims(views: &mut [View]) -> usize {
    let permute = |views: &mut [View], order: &[usize]| {
        views.iter_mut().for_each(|view| *view = view.permuted(order))
    };
    coalesce(views);
    for view in &mut *views {
        while view.rank() < 2 {
            view.shape.insert(0, 1);
            view.strides.insert(0, 0);
        }
    }
    let last = views[0].rank() - 1;
    let strided = views.iter().filter(|view| view.strides[last].abs() > 1);
    let Some(across) =
        strided.filter_map(|view| view.strides.iter().position(|&stride| stride == 1)).next()
    else {
        return TILE;
    };
    let order: Vec<_> = (0..last).filter(|&dim| dim != across).chain([across, last]).collect();
    permute(views, &order);
    TRANSPOSING_COLS.max(TILE / views[0].shape[last - 1])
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
        if let Step::Apply(_, operands) = step {
            operands.iter().for_each(|&value| last_uses[value] = index);
        }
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
