//! Damages a sound plan in one way at a time.

use meshloom_ir::{Builder, DType, Literal, Op, Padding, Reducer, Type, WindowDim};

use super::verify;
use crate::compile::compile;
use crate::plan::{Kernel, Place, Plan, Task};

/// Three products: `x c` and `x x` into the arena, and then the product of those.
fn sound_plan() -> Plan {
    let ty = Type::new(DType::F32, [4, 4]);
    let mut b = Builder::new();
    let x = b.input(ty.clone());
    let constant = b.constant(Literal::from_fn(ty, |at| at));
    let left = b.dot(x, constant, &[], &[(1, 0)]);
    let right = b.dot(x, x, &[], &[(1, 0)]);
    let product = b.dot(left, right, &[], &[(1, 0)]);
    compile(&b.finish([product]).unwrap(), &[]).unwrap()
}

#[track_caller]
fn check(damage: impl FnOnce(&mut Plan), expected: &str) {
    let mut plan = sound_plan();
    damage(&mut plan);
    let error = verify(&plan).unwrap_err().to_string();
    assert!(error.contains(expected), "{error}");
}

fn result_of(plan: &Plan, task: usize) -> usize {
    plan.tasks[task].writes[0].slot
}

#[test]
fn a_view_must_stay_within_its_slot() {
    check(|plan| plan.tasks[0].reads[0].offset = 1, "leaves its slot");
    check(|plan| plan.tasks[0].reads[0].offset = -1, "leaves its slot");
    // Three of these steps wrap around to a small offset.
    let wraps = (usize::MAX / 3 + 1) as isize;
    check(|plan| plan.tasks[0].reads[0].strides[0] = wraps, "leaves its slot");
}

#[test]
fn a_slot_must_have_room() {
    check(|plan| plan.arena_bytes -= 1, "does not lie within its memory");
    check(|plan| plan.fresh[0] -= 4, "does not lie within its memory");
    let unplace = |plan: &mut Plan| {
        let slot = result_of(plan, 0);
        plan.places[slot] = Place::Unused;
    };
    check(unplace, "has no place");
}

#[test]
fn live_slots_must_be_disjoint() {
    let overlap = |plan: &mut Plan| {
        let slot = result_of(plan, 1);
        plan.places[slot] = Place::Arena(32);
    };
    check(overlap, "which is not live");
    let onto_a_factor = |plan: &mut Plan| plan.tasks[2].writes[0].slot = result_of(plan, 0);
    check(onto_a_factor, "while it reads it");
}

#[test]
fn constants_and_borrowed_arguments_must_not_be_written() {
    check(|plan| plan.tasks[1].writes[0].slot = plan.tasks[0].reads[1].slot, "read-only");
    check(|plan| plan.tasks[2].writes[0].slot = 0, "read-only");
}

#[test]
fn views_must_suit_their_kernel() {
    check(|plan| plan.tasks[0].reads[1].shape[0] = 3, "is not");
    check(|plan| plan.tasks[0].writes[0].strides[0] = 2, "cannot write");
}

/// Damages the task called `name` of a plan with a top-k, a running sum and a conversion to `f64`.
#[track_caller]
fn check_task(name: &str, damage: impl FnOnce(&mut Task), expected: &str) {
    let mut b = Builder::new();
    let x = b.input(Type::new(DType::F32, [4]));
    let mut outputs = b.node(Op::TopK(2), &[x], Vec::new());
    let window = vec![WindowDim { padding: Padding::edges(3, 0), ..WindowDim::new(4) }];
    outputs.push(b.op(Op::ReduceWindow { window, reducer: Reducer::Sum }, &[x]));
    outputs.push(b.convert(x, DType::F64));
    let mut plan = compile(&b.finish(outputs).unwrap(), &[]).unwrap();
    damage(plan.tasks.iter_mut().find(|task| task.name().starts_with(name)).unwrap());
    let error = verify(&plan).unwrap_err().to_string();
    assert!(error.contains(expected), "{error}");
}

#[test]
fn sorts_scans_and_wide_ops_must_have_their_operands() {
    check_task("sort", |task| task.reads[0].shape[0] = 3, "mixes shapes");
    check_task("sort", |task| task.reads[0].dtype = DType::F32, "no word");
    check_task("sort", |task| task.writes[0].dtype = DType::U16, "changes types");
    check_task("scan", |task| task.writes[0].shape[0] = 3, "cannot give");
    let by_region = Kernel::Scan { dim: 0, reverse: false, reducer: Reducer::Region };
    check_task("scan", |task| task.kernel = by_region, "no kernel combines");
    check_task("convert", |task| task.reads[0].dtype = DType::F16, "no routine");
    check_task("convert", |task| task.reads[0].shape[0] = 3, "other types");
}
