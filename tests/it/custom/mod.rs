//! Ops and gradients that users define, outside the crates.

mod head_lse;

use std::collections::BTreeSet;
use std::sync::Arc;

use meshloom::ir::{self, Einsum, Graph, Merge, Op, Type};
use meshloom::prelude::*;
use meshloom::tensor::{Backward, TensorOp};

use self::head_lse::HeadLse;
use crate::graphs::{check_layout, generator, graph_of, seeds};
use crate::pipelines::{differentiate, options};
use crate::support::*;

const OP: HeadLse = HeadLse { temperature: 2.0 };

/// The op, or the same as plain ops.
fn lse(fused: bool, operands: &[Tensor]) -> Tensor {
    if !fused {
        return OP.forward(operands).remove(0);
    }
    let [lse] = Tensor::custom(OP, &Vec::from_iter(operands));
    lse
}

#[test]
fn a_users_op_passes_the_random_sharding_test() {
    let mut was_split = BTreeSet::new();
    for seed in seeds(150) {
        let mut generator = generator(seed);
        generator.float = generator.pick(&[DType::F32, DType::F64]);
        let [rows, width, classes] = [(); 3].map(|()| 2 + generator.below(7));
        let shapes = [vec![rows, width], vec![classes, width], vec![classes]];
        let inputs = Vec::from_iter(shapes.map(|shape| generator.floats(&shape)));
        let step = |fused| {
            graph_of(&inputs, |x| {
                let (loss, gradients) = value_and_grad(x, |x| lse(fused, x).square().sum(..));
                [vec![loss], gradients].concat()
            })
        };
        let checked = check_layout(seed, &mut generator, &step(true));
        let plain = meshloom_eval::run(&step(false), &generator.inputs).unwrap();
        for (got, plain) in checked.answer.iter().zip(&plain) {
            assert_close(&got.to_f64s(), &plain.to_f64s(), 2e-5);
        }

        let program = checked.program;
        let node = program.nodes().iter().find(|node| node.op.name() == "head_lse");
        let [x, weight, _] = node.expect("the op stays whole").operands[..] else { unreachable!() };
        assert_eq!(program.shape(x)[1], width);
        was_split.insert([program.shape(x)[0] < rows, program.shape(weight)[0] < classes]);
    }
    assert_eq!(was_split.len(), 4, "rows and classes are split apart, together and not at all");
}

#[test]
fn a_users_op_is_pipelined() {
    let rng = &mut Rng::new(3);
    let model = vec![rng.normal([4, 4], 1.0), rng.normal([5, 4], 1.0), rng.normal([5], 1.0)];
    let x = rng.normal([7, 4], 1.0);
    let loss = |fused| {
        move |w: &Vec<Tensor>, x: &Tensor| {
            let hidden = x.einsum("rk,kj->rj", &w[0]).stage_boundary();
            (
                lse(fused, &[hidden, w[1].clone(), w[2].clone()]).sum(..),
                Tensor::scalar(x.dim(0) as f32),
            )
        }
    };
    let inputs = |mesh: &Mesh| {
        let mut model = model.clone();
        model[1] = model[1].mark_sharding(mesh, spec!["tensor", _]);
        (model, x.mark_sharding(mesh, spec!["data", _]))
    };
    let single = start("data=1,tensor=1");
    let expected = flat(
        &differentiate(options(&single, 1, "1f1b", &[]), &inputs(&single), loss(false)).unwrap(),
    );
    for (schedule, microbatches) in [("1f1b", 3), ("zero-bubble", 2), ("gpipe", 7)] {
        let mesh = mesh("stage=2,data=2,tensor=2");
        let found =
            differentiate(options(&mesh, microbatches, schedule, &[]), &inputs(&mesh), loss(true));
        assert_close(&flat(&found.unwrap()), &expected, 2e-5);
    }
}

#[test]
fn a_backend_gets_the_op_whole_and_may_claim_it() {
    /// Stands in for a vendor's kernel, which a test can tell from the decomposition.
    fn claim(program: &Graph) -> Graph {
        let claimed = ir::expand(program, &|op, _| op.name() == "head_lse").unwrap();
        let kernel = |b: &mut ir::Builder, node: &ir::Node, x: &[ir::Value]| {
            Ok::<_, ir::Error>(match node.op {
                Op::Custom(_) => [b.full(claimed.ty(node.results[0]).clone(), 42)][..].into(),
                _ => b.copy(node, x),
            })
        };
        claimed.rewrite(kernel).unwrap()
    }
    Altered { change: claim, ..Altered::new() }.start(settings(&[]));
    assert_values(&lse(true, &[iota([2, 3]), iota([4, 3]), iota([4])]), [42, 42]);
}

#[test]
fn the_key_tells_ops_apart_in_the_cache_and_in_the_text() {
    start("x=1");
    let operands = [Tensor::zeros([1, 1]), Tensor::zeros([1, 1]), floats([8])];
    operands.to_vec().eval().unwrap();
    let run = |temperature| {
        let [lse] = Tensor::custom(HeadLse { temperature }, &operands.each_ref());
        values(&lse)[0].round()
    };
    let before = count(Metric::UncachedCompile);
    assert_eq!([run(2.0), run(4.0), run(2.0)], [4.0, 2.0, 4.0]);
    assert_eq!(count(Metric::UncachedCompile) - before, 2);

    let graph = graph_of(&operands, |x| vec![lse(true, x)]);
    let Op::Custom(op) = &graph.nodes()[0].op else { panic!("{graph}") };
    let resolve = |name: &str, key: &str| {
        (name == "head_lse" && Some(key.into()) == op.0.key()).then(|| op.clone())
    };
    assert_eq!(Graph::parse_with(&graph.to_string(), &resolve).unwrap(), graph);
    assert_says(graph.to_string().parse::<Graph>(), &["line 2", "head_lse", "parse_with"]);
    // The default counts the product in the forward pass.
    assert_eq!(
        graph_of(&[iota([2, 3]), iota([4, 3]), iota([4])], |x| vec![lse(true, x)]).flops(),
        48.0
    );
}

/// Passes `x` on, and clips its gradient.
fn clipped(x: &Tensor) -> Tensor {
    custom_gradient(x, Tensor::clone, |_, _, dy| dy.clamp(-1, 1))
}

#[test]
fn a_gradient_of_ones_own_is_the_same_in_every_layout() {
    // The cotangents 0.5, 3, -4 and 0.25, 2 are clipped to a sum of 1.75, over a weight of 5.
    let inputs = (vec![floats([2]), floats([1])], floats([0.5, 3.0, -4.0, 0.25, 2.0]));
    for (axes, microbatches) in [("data=1", 1), ("data=2", 1), ("data=2", 2), ("stage=2,data=2", 3)]
    {
        let mesh = start(axes);
        let inputs = (inputs.0.clone(), inputs.1.mark_sharding(&mesh, spec!["data"]));
        let found = differentiate(options(&mesh, microbatches, "1f1b", &[]), &inputs, |w, x| {
            let spread = clipped(&(x * 0.0 + &w[0])).stage_boundary();
            ((spread * x * &w[1]).sum(..), Tensor::scalar(x.dim(0) as f32))
        });
        assert_close(&flat(&found.unwrap()), &[0.7, 0.35, 0.7], 1e-6);
    }
}

#[test]
fn a_gradient_of_ones_own_may_sum_over_the_batch_but_not_clip_that_sum() {
    let mesh = start("data=1");
    let inputs = (floats([2]), floats([1, 2, 3]));
    let run = |finish: fn(Tensor) -> Tensor| {
        differentiate(options(&mesh, 2, "1f1b", &[]), &inputs, move |w, x| {
            let product = custom_gradient(
                &(w.clone(), x.clone()),
                |(w, x)| w * x,
                |(w, x), _, dy| (finish((dy * x).sum(0).reshape([1])), dy * w),
            );
            (product.sum(..), Tensor::scalar(x.dim(0) as f32))
        })
    };
    // The term that does not depend on the batch counts once: (6 + 3) / 3.
    assert_close(&flat(&run(|sum| sum + 3).unwrap()), &[4.0, 3.0], 1e-6);
    assert_says(
        run(|sum| sum.clamp(-1, 1)),
        &["`custom_gradient`", "statistic over the whole batch"],
    );
}

#[test]
fn a_gradient_of_ones_own_holds_in_loops_recomputation_and_within_another() {
    start("x=1");
    let gradient = |loss: fn(&Tensor) -> Tensor| values(&value_and_grad(&floats([2]), loss).1);
    assert_eq!(gradient(|x| (remat(|| clipped(x)) * 5).sum(..)), [1.0]);
    assert_eq!(gradient(|x| scan(x, &iota([3]), |x, _| (clipped(x) * 5, ())).0.sum(..)), [1.0]);
    // The backward pass is the gradient of another function, 3 x², at 2.
    let as_cube = |x: &Tensor| {
        let slope =
            |x: &Tensor, _: &Tensor, dy: &Tensor| value_and_grad(x, |x| (x * x * x).sum(..)).1 * dy;
        custom_gradient(x, Tensor::clone, slope).sum(..)
    };
    assert_eq!(gradient(as_cube), [12.0]);
}

/// Sums its operand's last dimension, under a rule and a gradient that a test chooses.
#[derive(Debug)]
struct RowSum {
    rule: Option<Einsum>,
    gradient: Option<fn(&Backward<'_>) -> Tensor>,
}

impl TensorOp for RowSum {
    fn name(&self) -> &str {
        "row_sum"
    }

    fn forward(&self, operands: &[Tensor]) -> Vec<Tensor> {
        vec![operands[0].sum(-1)]
    }

    fn factor_rule(&self, _: &[Type]) -> Option<Einsum> {
        self.rule.clone()
    }

    fn backward(&self, call: &Backward<'_>) -> Option<Vec<Option<Tensor>>> {
        self.gradient.map(|gradient| vec![Some(gradient(call))])
    }
}

fn row_sum(rule: Option<Einsum>, x: &Tensor) -> Tensor {
    let [sum] = Tensor::custom(RowSum { rule, gradient: None }, &[x]);
    sum
}

#[test]
fn every_default_and_every_kind_of_merge_gives_the_one_device_answer() {
    let equation = || Einsum::new("x:...c -> y:...");
    let merged = equation().parallel("...").merge("c").merged_by("y", Merge::Sum).padding("x", 0.0);
    for rule in [None, Some(equation()), Some(equation().parallel("...").sum("c")), Some(merged)] {
        let mesh = start("a=2,b=3");
        let x = iota([3, 4]).mark_sharding(&mesh, spec!["a", "b"]);
        let (loss, gradient) = value_and_grad(&x, |x| row_sum(rule.clone(), x).square().sum(..));
        assert_values(&loss, [6 * 6 + 22 * 22 + 38 * 38]);
        assert_values(&gradient, [[12; 4], [44; 4], [76; 4]].concat());
    }
}

#[test]
fn a_wrong_definition_is_named() {
    start("x=1");
    let x = iota([3, 4]);
    let check = |rule: Einsum, words: &str| {
        assert_says(row_sum(Some(rule), &x).check(), &["row_sum of (f32[3,4])", words]);
    };
    let equation = || Einsum::new("x:rc -> y:r");
    check(Einsum::new("r -> r"), "`r` does not fit f32[3,4]");
    check(Einsum::new("cr -> r"), "`r` has the sizes 4 and 3");
    check(equation().parallel("rc"), "a result lacks the parallel `c`");
    check(equation().sum("k"), "no tensor has the letter `k`");
    // Either would return each device's partial result, or count the padding.
    check(equation().merge("c"), "say how it is merged");
    check(equation().merge("c").merged_by("y", Merge::Max), "needs a padding or a limit");

    assert_says(
        lse(true, std::slice::from_ref(&x)).check(),
        &["head_lse", "it takes (x, weight, bias)"],
    );
    let unspread = RowSum { rule: None, gradient: Some(|call| call.cotangents[0].clone()) };
    assert_says(
        Tensor::custom::<1>(unspread, &[&x])[0].check(),
        &["row_sum", "[f32[3]], not [f32[3,4]]"],
    );
    let captures = custom_gradient(&floats([1]), |y| y * &x, |y, _, _| y.clone());
    assert_says(captures.check(), &["f32[3,4] that is not among its inputs"]);
}

#[test]
fn an_op_with_only_a_name_and_a_decomposition_is_equal_only_to_itself() {
    #[derive(Debug)]
    struct Scale(f64);
    impl ir::CustomOp for Scale {
        fn name(&self) -> &str {
            "scale"
        }
        fn decompose(&self, operands: &[Type]) -> ir::Result<Graph> {
            Graph::build(operands, |b, x| vec![b.with_scalar(ir::BinaryOp::Mul, x[0], self.0)])
        }
    }
    let both = Graph::build(&[Type::scalar(DType::F32)], |b, x| {
        [2.0, 3.0].map(|factor| b.op(Op::Custom(ir::Extension(Arc::new(Scale(factor)))), x)).into()
    });
    let simplified = ir::simplify(&both.unwrap()).unwrap();
    let results = meshloom_eval::run(&simplified, &[ir::Literal::scalar(DType::F32, 1)]).unwrap();
    assert_eq!([results[0].to_f64s(), results[1].to_f64s()], [[2.0], [3.0]]);
}
