//! Attention's variants against plain ops, forwards and backwards, on random layouts.

use std::collections::BTreeSet;

use meshloom::ir::{Graph, Literal, Type};
use meshloom::prelude::*;
use meshloom::tensor::Attention;

use crate::graphs::{Generator, check_layout, generator, graph_of, seeds};
use crate::pipelines::{differentiate, options};
use crate::support::*;

const SCALE: f64 = 0.9;
const CAP: f64 = 0.7;
const RATE: f64 = 0.3;

/// One random use of attention.
struct Case {
    batch: usize,
    queries: usize,
    keys: usize,
    groups: usize,
    heads: usize,
    /// Every setting but the bias, which is an input, and the dropout.
    settings: Attention,
    /// What the masks amount to, worked out here: by row, head, query and key.
    visible: Vec<bool>,
    is_capped: bool,
    drops: bool,
    /// The queries, the keys, the values, and perhaps a bias.
    inputs: Vec<Tensor>,
}

/// A place in the scores.
#[derive(Clone, Copy)]
struct Pair {
    row: usize,
    head: usize,
    query: usize,
    key: usize,
}

impl Case {
    fn new(g: &mut Generator, is_long: bool) -> Self {
        // The long ones span several of the kernel's blocks and tiles.
        let length = |g: &mut Generator| if is_long { 33 + g.below(70) } else { 1 + g.below(7) };
        let queries = length(g);
        let keys = if g.below(2) == 0 { queries } else { length(g) };
        let [batch, groups, per_group] = [(); 3].map(|()| 1 + g.below(if is_long { 2 } else { 3 }));
        let heads = groups * per_group;
        let [size, value_size] = [2, 3].map(|most| 1 + g.below(most));
        let mut inputs = vec![
            g.floats(&[batch, queries, heads, size]),
            g.floats(&[batch, keys, groups, size]),
            g.floats(&[batch, keys, groups, value_size]),
        ];
        if g.below(3) == 0 {
            let shape = [batch, heads, queries, keys].map(|size| g.pick(&[size, size, 1]));
            inputs.push(g.floats(&shape));
        }
        let mut case = Self {
            batch,
            queries,
            keys,
            groups,
            heads,
            settings: Attention::new().scale(SCALE),
            visible: vec![true; batch * heads * queries * keys],
            is_capped: g.below(3) == 0,
            drops: g.below(3) == 0,
            inputs,
        };
        if case.is_capped {
            case.settings = case.settings.soft_cap(CAP);
        }
        case.draw_masks(g);
        case
    }

    fn draw_masks(&mut self, g: &mut Generator) {
        let Self { batch, queries, keys, heads, .. } = *self;
        let distance = |at: Pair| (at.query + keys) as i64 - (at.key + queries) as i64;
        if g.below(2) == 0 {
            self.hide(Attention::causal, |at| distance(at) >= 0);
        }
        if g.below(3) == 0 {
            let size = 1 + g.below(keys);
            self.hide(|a| a.window(size), |at| distance(at).abs() < size as i64);
        }
        if g.below(4) == 0 {
            let starts = Vec::from_iter((0..batch).map(|_| g.below(keys + 1)));
            self.hide(|a| a.starts(&constant([batch, 1], &starts)), |at| at.key >= starts[at.row]);
        }
        if g.below(4) == 0 {
            let ends = Vec::from_iter((0..batch * queries).map(|_| g.below(keys + 2)));
            let is_seen = |at: Pair| at.key < ends[at.row * queries + at.query];
            self.hide(|a| a.ends(&constant([batch, queries], &ends)), is_seen);
        }
        if queries == keys && g.below(2) == 0 {
            // Neighbouring documents have different ids, and others may have the same.
            let mut documents = vec![0; batch * keys];
            for at in 1..documents.len() {
                documents[at] = documents[at - 1] + usize::from(g.below(1 + keys / 2) == 0);
            }
            let ids = Vec::from_iter(documents.iter().map(|document| document % 2));
            let is_seen =
                |at: Pair| documents[at.row * keys + at.query] == documents[at.row * keys + at.key];
            self.hide(|a| a.documents(&constant([batch, keys], &ids)), is_seen);
        }
        if g.below(4) == 0 {
            // A long gap, so that whole tiles are skipped between visible ones.
            let gap = g.below(keys / 4 + 1)..keys - g.below(keys / 4 + 1);
            let real = Vec::from_iter(
                (0..batch * keys).map(|at| usize::from(!gap.contains(&(at % keys)))),
            );
            self.hide(|a| a.key_mask(&constant([batch, keys], &real)), |at| !gap.contains(&at.key));
        }
        if g.below(4) == 0 {
            let mask = Vec::from_iter((0..heads * queries * keys).map(|_| g.below(3)));
            let is_seen = |at: Pair| mask[(at.head * queries + at.query) * keys + at.key] > 0;
            self.hide(|a| a.mask(&constant([heads, queries, keys], &mask).gt(0)), is_seen);
        }
    }

    /// Adds a setting, which leaves the pairs that `is_seen`.
    fn hide(
        &mut self,
        setting: impl FnOnce(Attention) -> Attention,
        is_seen: impl Fn(Pair) -> bool,
    ) {
        self.settings = setting(std::mem::take(&mut self.settings));
        let Self { queries, keys, heads, .. } = *self;
        for (at, visible) in self.visible.iter_mut().enumerate() {
            let rest = at / keys / queries;
            *visible &= is_seen(Pair {
                row: rest / heads,
                head: rest % heads,
                query: at / keys % queries,
                key: at % keys,
            });
        }
    }

    /// The output and the log-sum-exp.
    fn fused(&self, x: &[Tensor], key: &Key) -> [Tensor; 2] {
        let mut attention = self.settings.clone().dropout(if self.drops { RATE } else { 0.0 }, key);
        if let Some(bias) = x.get(3) {
            attention = attention.bias(bias);
        }
        let attended = attention.apply_with_lse(&x[0], &x[1], &x[2]);
        [attended.out, attended.lse]
    }

    /// The same from plain ops, with every score stored.
    fn plain(&self, x: &[Tensor], key: &Key) -> [Tensor; 2] {
        let Self { batch, queries, keys, groups, heads, .. } = *self;
        let for_each_head = |x: &Tensor| {
            let repeated =
                x.unsqueeze(3).broadcast_to([batch, keys, groups, heads / groups, x.dim(3)]);
            repeated.reshape([batch, keys, heads, x.dim(3)])
        };
        let mut scores = x[0].einsum("bshd,bthd->bhst", &for_each_head(&x[1])) * SCALE;
        if self.is_capped {
            scores = (scores / CAP).tanh() * CAP;
        }
        if let Some(bias) = x.get(3) {
            scores = scores + bias;
        }
        let visible =
            Tensor::constant(Literal::new([batch, heads, queries, keys], &self.visible).unwrap());
        let weights = visible.select(scores.exp(), 0);
        let total = weights.sum(3);
        let divisor = total.gt(0).select(&total, 1);
        let mut weights = weights / divisor.unsqueeze(3);
        if self.drops {
            let kept = kept([batch, heads, queries, keys], groups, key);
            weights = kept.select(weights / (1.0 - RATE), 0);
        }
        let lse = total.gt(0).select(divisor.log(), f64::NEG_INFINITY);
        [weights.einsum("bhst,bthe->bshe", &for_each_head(&x[2])), lse.transpose(1, 2)]
    }

    /// The results of `attend`, and the gradients of a loss that reads both.
    fn step(&self, attend: fn(&Self, &[Tensor], &Key) -> [Tensor; 2]) -> Graph {
        graph_of(&self.inputs, |inputs| {
            let ((_, results), gradients) = value_and_grad_with(inputs, |x| {
                let key = Key::new(7);
                let [out, lse] = attend(self, x, &key);
                let finite_lse = lse.gt(f64::NEG_INFINITY).select(&lse, 0);
                (out.sin().sum(..) + finite_lse.cos().sum(..), [out, lse])
            });
            [results.into(), gradients].concat()
        })
    }
}

fn constant<const N: usize>(shape: [usize; N], values: &[usize]) -> Tensor {
    Tensor::constant(Literal::from_fn(Type::new(DType::I32, shape), |at| values[at]))
}

/// Which weights dropout keeps: with equal scores, and a value of its own for each key, the output
/// is the weights.
fn kept([batch, heads, queries, keys]: [usize; 4], groups: usize, key: &Key) -> Tensor {
    let identity =
        Tensor::arange(keys).reshape([keys, 1, 1]).eq(Tensor::arange(keys)).cast(DType::F32);
    let weights = Attention::new().dropout(RATE, key).apply(
        &Tensor::zeros([batch, queries, heads, 1]),
        &Tensor::zeros([batch, keys, groups, 1]),
        &identity.broadcast_to([batch, keys, groups, keys]),
    );
    weights.transpose(1, 2).gt(0)
}

#[test]
fn every_variant_equals_plain_ops_forwards_and_backwards_on_random_layouts() {
    let mut were_split = BTreeSet::new();
    for seed in seeds(100) {
        let mut generator = generator(seed);
        // The CPU backend runs f32 in its kernel, and the reference f64 as the decomposition.
        generator.float = generator.pick(&[DType::F32, DType::F32, DType::F64]);
        let case = Case::new(&mut generator, seed % 10 == 0);
        let checked = check_layout(seed, &mut generator, &case.step(Case::fused));
        let plain = meshloom_eval::run(&case.step(Case::plain), &generator.inputs).unwrap();
        for (got, plain) in checked.answer.iter().zip(&plain) {
            assert_close(&got.to_f64s(), &plain.to_f64s(), 2e-5);
        }

        let program = checked.program;
        for node in program.nodes().iter().filter(|node| node.op.name().starts_with("attention")) {
            let mut local = program.shape(node.operands[0])[..4].to_vec();
            local.push(program.shape(node.operands[1])[1]);
            let whole =
                [case.batch, case.queries, case.groups, case.heads / case.groups, case.keys];
            were_split.extend(
                (0..5).filter(|&dim| local[dim] < whole[dim]).map(|dim| (node.op.name(), dim)),
            );
        }
    }
    assert_eq!(were_split.len(), 10, "both passes are split in five ways: {were_split:?}");
}

#[test]
fn the_decomposition_holds_across_its_blocks() {
    // 600 queries are two blocks. The kernel, which has other blocks, is the second opinion.
    let rng = &mut Rng::new(1);
    let shapes =
        [vec![1, 600, 2, 2], vec![1, 9, 1, 2], vec![1, 9, 1, 2], vec![2, 1, 9], vec![600, 9]];
    let inputs = Vec::from_iter(shapes.map(|shape| rng.normal(shape, 1.0)));
    let run = |backend: &str, bias: usize| {
        let runtime = Runtime::new(backend).unwrap();
        let _current = runtime.enter();
        let inputs = inputs.map(|x| x.to_literal().unwrap().into());
        flat(&value_and_grad(&inputs, |x| {
            let ends = Tensor::arange(600) / 60;
            let attention = Attention::new().ends(&ends).bias(&x[bias]).dropout(RATE, &Key::new(2));
            attention.apply(&x[0], &x[1], &x[2]).sin().mean(..) * 100
        }))
    };
    for bias in [3, 4] {
        assert_close(&run("cpu", bias), &run("reference", bias), 2e-5);
    }
}

#[test]
fn dropout_keeps_its_share_and_no_two_rows_or_columns_alike() {
    start("x=1");
    let kept = values(&kept([2, 2, 64, 128], 1, &Key::new(5)));
    let share =
        |flags: Vec<bool>| flags.iter().filter(|&&flag| flag).count() as f64 / flags.len() as f64;
    // Of 32,768 draws, the share has a standard deviation of 0.0025.
    assert!((share(kept.iter().map(|&x| x > 0.0).collect()) - (1.0 - RATE)).abs() < 0.01);
    let agreeing = RATE * RATE + (1.0 - RATE) * (1.0 - RATE);
    for distance in [1, 128, 64 * 128, 2 * 64 * 128] {
        let agree = share(kept.iter().zip(&kept[distance..]).map(|(a, b)| a == b).collect());
        assert!((agree - agreeing).abs() < 0.02, "{agree} at a distance of {distance}");
    }
}

#[test]
fn a_query_that_sees_nothing_gives_zeros_and_no_nan() {
    for backend in ["cpu", "reference"] {
        let runtime = Runtime::new(backend).unwrap();
        let _current = runtime.enter();
        let x = vec![iota([1, 2, 1, 1]); 3];
        let hidden = [
            Attention::new().ends(&ints([0, 0])),
            Attention::new().key_mask(&ints([0, 0])),
            Attention::new().soft_cap(1.0).bias(&floats([f64::NEG_INFINITY; 2])),
        ];
        for attention in hidden {
            let attended = attention.apply_with_lse(&x[0], &x[1], &x[2]);
            assert_values(&attended.lse, [f64::NEG_INFINITY; 2]);
            let step = value_and_grad(&x, |x| attention.apply(&x[0], &x[1], &x[2]).exp().sum(..));
            assert_eq!(flat(&step), [2.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
        }
    }
}

#[test]
fn masks_and_dropout_are_the_same_in_microbatches_and_stages() {
    let rng = &mut Rng::new(4);
    let model = vec![rng.normal([2, 3], 1.0), rng.normal([2, 1, 6], 1.0), rng.normal([3], 1.0)];
    let x = rng.normal([5, 6, 2, 3], 1.0);
    let documents = iota([5, 6]).cast(DType::I32) / 4;
    let run = |axes: &str, microbatches| {
        let mesh = mesh(axes);
        let batch = (x.mark_sharding(&mesh, spec!["data", "sequence", _, _]), documents.clone());
        let inputs = ((model.clone(), Key::new(1)), batch);
        let step = differentiate(
            options(&mesh, microbatches, "zero-bubble", &[]),
            &inputs,
            |(w, key), (x, ids)| {
                let attention =
                    Attention::new().causal().documents(ids).bias(&w[1]).dropout(RATE, key);
                let out = attention.apply(&(x * &w[0]), x, x).stage_boundary();
                ((out * &w[2]).sin().sum(..), Tensor::scalar(30f32))
            },
        );
        flat(&step.unwrap())
    };
    start("x=1");
    let expected = run("data=1,sequence=1", 1);
    assert_close(&run("data=2,sequence=1", 2), &expected, 2e-5);
    assert_close(&run("stage=2,data=1,sequence=4", 3), &expected, 2e-5);
}

#[test]
fn causal_attention_with_dropout_stores_no_scores() {
    let x = vec![Tensor::zeros([1, 256, 2, 4]); 3];
    let graph = graph_of(&x, |x| {
        let key = Key::new(0);
        let loss = |x: &Vec<Tensor>| {
            let pass = &mut meshloom::nn::Pass::training(DType::F32, &key);
            meshloom::nn::causal_attention([0, 1, 2].map(|i| x[i].clone()), 1.0, 0.1, pass).sum(..)
        };
        value_and_grad(x, loss).1
    });
    assert_eq!(largest_tensor_bytes(&graph), x[0].ty().bytes());
}

#[test]
fn mistakes_are_told_in_the_users_shapes() {
    let x = Tensor::zeros([2, 3, 4, 5]);
    let check = |attention: Attention, keys: &Tensor, words: &str| {
        assert_says(attention.apply(&x, keys, &x).check(), &["attention of (f32[2,3,4,5]", words]);
    };
    check(Attention::new(), &Tensor::zeros([2, 3, 4, 6]), "the keys must be f32[2,3,4,5]");
    check(Attention::new(), &Tensor::zeros([2, 3, 3, 5]), "3 groups do not divide 4 heads");
    check(Attention::new().bias(&iota([2, 3])), &x, "must broadcast to [2, 4, 3, 3], and [2, 3]");
    check(Attention::new().mask(&iota([3])), &x, "a mask holds bools");
    check(Attention::new().key_mask(&ints([1, 1])), &x, "must broadcast to [2, 3]");
    check(Attention::new().dropout(1.0, &Key::new(0)), &x, "a dropout rate of 1");
    check(Attention::new().window(0), &x, "at least one key");
}
