//! Mistakes that must be errors, since they would otherwise train something else in silence.

use meshloom::ir::Graph;
use meshloom::nn::{AdamW, Embedding, Sgd};
use meshloom::prelude::*;
use meshloom::runtime::Computation;

use crate::support::*;

#[test]
fn a_wrong_dimension_outside_a_trace_is_an_error_at_the_next_read() {
    start("x=1");
    let x = iota([2, 3]);
    let mean = x.sum(..) / x.dim(5);
    assert_says(mean.item::<f32>(), &["mistakes.rs", "f32[2,3]", "no dimension 5"]);
    // What rests on the wrong size stays failed, and nothing else does.
    assert_says(mean.item::<f32>(), &["no dimension 5"]);
    assert_values(&x.sum(..), [15]);

    let [rows, _, _] = x.dims();
    let zeros = Tensor::zeros([rows]);
    assert_says(compile(|x: &Tensor| -x).call(&x), &["expected 3 dimensions"]);
    assert_says(zeros.check(), &["expected 3 dimensions"]);

    x.dim(-3);
    assert_says(x.check(), &["no dimension -3"]);
    assert_says(compile(|x: &Tensor| x / x.dim(2)).call(&x), &["no dimension 2"]);
    assert_values(&x, 0..6);
}

#[test]
fn too_few_tensors_for_a_tree_or_for_a_loops_state_are_an_error() {
    start("x=1");
    let tree = vec![iota([2]), iota([2])];
    assert_says(tree.with_tensors([iota([2])])[0].check(), &["has 2 tensors", "given 1"]);

    let (state, _) = scan(&tree, &iota([3, 2]), |state, row| (state[..1].to_vec(), row.clone()));
    assert_says(state.eval(), &["state of `scan` has 2 tensors", "gives 1"]);
}

#[test]
fn an_optimizer_or_gradients_for_another_model_are_an_error() {
    start("x=1");
    let layers = |count| vec![floats([1, 2]); count];
    let adam_step = |made_for: Vec<Tensor>, gradients: Vec<Tensor>| {
        let mut model = layers(2);
        AdamW::new(&made_for, 0.1).update(&mut model, &gradients);
        model.eval()
    };
    assert_says(
        adam_step(layers(1), layers(2)),
        &["mistakes.rs", "optimizer was made for another"],
    );
    assert_says(adam_step(layers(3), layers(2)), &["3 tensors where this one has 2"]);
    assert_says(adam_step(layers(2), layers(1)), &["gradients are of another model"]);
    assert_says(adam_step(vec![floats([1]); 2], layers(2)), &["`0` has the shape [1], not [2]"]);
    assert_says(adam_step(layers(2).freeze("1").unwrap(), layers(2)), &["`1` is frozen"]);

    let mut renamed = [None, Some(floats([1]))];
    let gradients = renamed.clone();
    AdamW::new(&[Some(floats([1])), None], 0.1).update(&mut renamed, &gradients);
    assert_says(renamed.eval(), &["`0` where this one has `1`"]);

    let narrow = |size| Tensor::full(DType::BF16, [size], 1);
    let mut weight = narrow(1);
    Sgd::for_model(&narrow(3), 0.1).update(&mut weight, &narrow(1));
    assert_says(weight.check(), &["optimizer was made for another model", "[3], not [1]"]);

    let step = compile_mut(|(sgd, model): &mut (Sgd<Vec<Tensor>>, Vec<Tensor>), (): &()| {
        let gradients = model.clone();
        sgd.update(model, &gradients);
    });
    let mut state = (Sgd::with_momentum(&layers(1), 0.1, 0.9), layers(2));
    assert_says(step.call(&mut state, &()), &["optimizer was made for another model"]);
    assert_eq!(flat(&state.1), [1., 2., 1., 2.]);
}

#[test]
fn a_backend_that_loses_a_result_is_an_error() {
    let change = |graph: &Graph| graph.with_outputs([graph.outputs()[0]]);
    Altered { change, ..Altered::new() }.start(settings(&[]));
    let runtime = Runtime::current().unwrap();
    let mut b = meshloom::ir::Builder::new();
    let outputs = [b.scalar(DType::F32, 1), b.scalar(DType::F32, 2)];
    let computation = Computation::new(b.finish(outputs).unwrap(), mesh("x=1"));
    let executable = runtime.compile(computation).unwrap();
    assert_says(runtime.run(&executable, Vec::new()), &["gave [1] results, not 2"]);
}

fn start_checking(axes: &str) -> Mesh {
    Runtime::start(settings(&[("MESHLOOM_DEBUG", "check")])).unwrap().make_current();
    mesh(axes)
}

#[test]
fn checking_finds_an_id_or_a_target_out_of_range_in_a_pipelined_step() {
    let mesh = start_checking("stage=2,tensor=2");
    let table = Embedding::new(&mut Rng::new(0), 5, 4, 1.0);
    let table = table.shard(&mesh, &Layout::new().rule("weight", spec!["tensor", _])).unwrap();
    let pipeline = Pipeline::new(&mesh, "stage").microbatches(2);
    let step = compile(move |(table, batch): &(Embedding, [Tensor; 2])| {
        pipeline.value_and_grad(table, batch, |table, [ids, targets]| {
            let logits = table.attend(&remat(|| table.forward(ids)).stage_boundary());
            (logits.cross_entropy(targets).sum(..), Tensor::scalar(1f32))
        })
    });
    let call = |ids, targets| step.call(&(table.clone(), [ints(ids), ints(targets)]));
    call([0, 4], [-100, 4]).unwrap();
    assert_says(call([0, 5], [1, 1]), &["mistakes.rs", "embedding id 5", "below 5"]);
    assert_says(call([-1, 0], [1, 1]), &["embedding id -1"]);
    assert_says(call([0, 4], [5, 1]), &["mistakes.rs", "cross-entropy target 5", "below 5"]);
}

#[test]
fn checking_follows_ids_into_loops_and_the_branch_that_runs() {
    start_checking("x=1");
    let table = iota([3, 1]);
    let in_loop = |ids| scan(&(), &ints(ids), |(), id| ((), table.embedding(&(id + 1)))).1;
    assert_values(&in_loop([1, 0]), [2, 1]);
    assert_says(in_loop([1, 2]).eval(), &["embedding id 3"]);

    let guarded = |id: i32| {
        let id = Tensor::scalar(id);
        cond(&id.lt(4), || table.embedding(&id), || Tensor::zeros([1]))
    };
    assert_values(&guarded(7), [0]);
    assert_says(guarded(3).eval(), &["embedding id 3"]);
    // `take` promises to clamp.
    assert_values(&table.take(0, &ints([7])), [2]);
    assert_says(table.embedding(&ints([7])).eval(), &["embedding id 7"]);
}
