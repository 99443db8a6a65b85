//! What plans look like. Their values are tested against the interpreter, in the crate's tests.

use meshloom_ir::{BinaryOp, Builder, Collective, DType, Op, Padding, Reducer, Type, WindowDim};
use meshloom_mesh::Axis;

use super::*;
use crate::plan::Kernel;

const WEIGHT_BYTES: usize = 64 * 64 * 4;

/// The backward pass of twelve layers, and after it all the updates and the gradients' norms.
fn step(norm_of_a_slice: bool) -> Plan {
    let mut b = Builder::new();
    let weights = b.inputs(vec![Type::new(DType::F32, [64, 64]); 12]);
    let mut x = b.input(Type::new(DType::F32, [8, 64]));
    let start = b.input(Type::scalar(DType::I32));
    let mut gradients = Vec::new();
    for &weight in &weights {
        gradients.push(b.dot(x, x, &[], &[(0, 0)]));
        x = b.dot(x, weight, &[], &[(1, 1)]);
    }
    let mut updated = Vec::new();
    let mut norms = vec![x];
    for (&weight, gradient) in weights.iter().zip(gradients) {
        let square = b.mul(gradient, gradient);
        let share =
            if norm_of_a_slice { b.dynamic_slice(square, &[start; 2], &[32, 64]) } else { square };
        norms.push(b.sum(share, &[0, 1]));
        let step = b.binary(BinaryOp::Div, gradient, square);
        updated.push(b.sub(weight, step));
    }
    let aliases: Vec<_> = (0..weights.len()).map(|index| (index, index)).collect();
    compile(&b.finish([updated, norms].concat()).unwrap(), &aliases).unwrap()
}

#[test]
fn weights_are_updated_in_place_and_gradients_do_not_pile_up() {
    for plan in [step(false), step(true)] {
        assert!(plan.outputs[..12].iter().map(|output| output.block).eq(0..12));
        assert!(plan.arena_bytes < 4 * WEIGHT_BYTES, "{} bytes", plan.arena_bytes);
    }
}

#[test]
fn padding_is_not_filled_long_before_it_is_used() {
    let mut b = Builder::new();
    let mut x = b.input(Type::new(DType::F32, [64, 64]));
    let zero = b.input(Type::scalar(DType::F32));
    let mut sums = Vec::new();
    for _ in 0..12 {
        x = b.dot(x, x, &[], &[(1, 0)]);
        let padded = b.op(Op::Pad(vec![Padding::edges(0, 64), Padding::default()]), &[x, zero]);
        sums.push(b.sum(padded, &[0, 1]));
    }
    let plan = compile(&b.finish(sums).unwrap(), &[]).unwrap();
    assert!(plan.arena_bytes < 8 * WEIGHT_BYTES, "{} bytes", plan.arena_bytes);
}

#[test]
fn an_update_and_its_norm_are_the_epilogue_of_the_gradient() {
    let plan = step(false);
    assert_eq!(plan.tasks.iter().filter(|task| task.has_epilogue()).count(), 12);
    assert_eq!(plan.tasks.len(), 3 * 12);
}

#[test]
fn products_convert_their_weights_as_they_read_them() {
    for (stored, used) in [(DType::F32, DType::BF16), (DType::BF16, DType::F32)] {
        let mut b = Builder::new();
        let x = b.input(Type::new(used, [1, 64]));
        let weight = b.input(Type::new(stored, [64, 64]));
        let weight = b.convert(weight, used);
        let y = b.dot(x, weight, &[], &[(1, 1)]);
        let ids = b.input(Type::new(DType::I32, [2]));
        let rows = b.take(weight, 0, ids);
        let plan = compile(&b.finish([y, rows]).unwrap(), &[]).unwrap();
        assert!(plan.arena_bytes < WEIGHT_BYTES / 8, "{} bytes", plan.arena_bytes);
    }
}

#[test]
fn layers_with_their_channels_first_copy_neither_windows_nor_transposes() {
    let sliding = WindowDim { padding: Padding::edges(1, 1), ..WindowDim::new(3) };
    let mut b = Builder::new();
    let mut x = b.input(Type::new(DType::F32, [2, 16, 16, 1, 8]));
    let kernel = b.input(Type::new(DType::F32, [3, 3, 1, 8, 8]));
    let padded_bytes = 2 * 18 * 18 * 8 * 4;
    for _ in 0..2 {
        x = b.op(Op::Conv { window: vec![sliding; 2], dtype: DType::F32 }, &[x, kernel]);
        x = b.move_dim(x, 4, 1);
        x = b.with_scalar(BinaryOp::Max, x, 0);
        let still = WindowDim::new(1);
        let window = vec![still, still, sliding, sliding, still];
        x = b.op(Op::ReduceWindow { window, reducer: Reducer::Max }, &[x]);
        x = b.move_dim(x, 1, 4);
    }
    let plan = compile(&b.finish([x]).unwrap(), &[]).unwrap();
    assert!(plan.arena_bytes <= 3 * padded_bytes, "{} bytes", plan.arena_bytes);
    let is_pool = |task: &&Task| matches!(task.kernel, Kernel::Window { .. });
    assert_eq!(plan.tasks.iter().filter(is_pool).count(), 2);
    assert_eq!(plan.tasks.iter().filter(|task| task.has_epilogue()).count(), 2);
}

#[test]
fn collectives_between_processes_run_behind_products() {
    let axes: Axes = Axis::new(1, 2).into();
    let collective = |kind| Op::Collective { axes: axes.clone(), kind };
    let mut b = Builder::new();
    let mut x = b.input(Type::new(DType::F32, [64, 64]));
    let shard = b.input(Type::new(DType::F32, [32, 64]));
    x = b.dot(x, x, &[], &[(1, 0)]);
    let weight = b.op(collective(Collective::AllGather(0)), &[shard]);
    x = b.dot(x, weight, &[], &[(1, 0)]);
    let gradient = b.op(collective(Collective::ReduceScatter(0)), &[x]);
    let updated = b.sub(shard, gradient);
    x = b.dot(x, x, &[], &[(1, 0)]);
    let graph = b.finish([updated, x]).unwrap();

    let kinds = |plan: Plan| {
        let kind = |task: &Task| task.name().split(' ').next().unwrap().to_owned();
        plan.tasks.iter().map(kind).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(
        kinds(compile_across(&graph, &[(1, 0)], std::slice::from_ref(&axes)).unwrap()),
        "all_gather dot await dot reduce_scatter dot await loop"
    );
    assert_eq!(
        kinds(compile(&graph, &[(1, 0)]).unwrap()),
        "dot all_gather dot reduce_scatter loop dot"
    );

    let mut plan = compile_across(&graph, &[(1, 0)], &[axes]).unwrap();
    plan.tasks.swap(2, 3);
    let error = verify::verify(&plan).unwrap_err().to_string();
    assert!(error.contains("uses a slot of a collective in the background"), "{error}");
}
