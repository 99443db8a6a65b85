//! Pipelines and microbatches, on raw gradients.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use meshloom::backend::{self, Buffer, Client, Executable, Fill, Program};
use meshloom::compiler::{CompileOptions, Plan};
use meshloom::ir::{Literal, Type};
use meshloom::mesh::Target;
use meshloom::nn::{AdamW, Embedding, Linear, Sgd, clip_by_norm, global_max_norm, global_norm};
use meshloom::pipeline::schedule_named;
use meshloom::prelude::*;
use meshloom::tensor::Peers;

use crate::support::*;

const SCHEDULES: [&str; 5] = ["gpipe", "1f1b", "interleaved", "zero-bubble", "zero-bubble-v"];

/// Stages along the mesh's axis `stage`, if it has one.
pub(crate) fn options(
    mesh: &Mesh,
    microbatches: usize,
    schedule: &str,
    cuts: &[&str],
) -> CaptureOptions {
    let mut compiler = CompileOptions::default();
    compiler.pipeline.axis = mesh.find_axis("stage").ok().map(|_| "stage".into());
    compiler.pipeline.microbatches = microbatches;
    compiler.pipeline.schedule = schedule_named(schedule).unwrap();
    compiler.pipeline.cuts = cuts.iter().map(|&cut| cut.into()).collect();
    CaptureOptions::new().mesh(mesh).compiler(compiler)
}

/// The mean loss and the gradients.
pub(crate) fn differentiate<M: Tree + 'static, B: Tree + 'static>(
    options: CaptureOptions,
    inputs: &(M, B),
    loss: impl Fn(&M, &B) -> (Tensor, Tensor) + Send + Sync + 'static,
) -> meshloom::Result<(Tensor, M)> {
    compile(move |(model, batch): &(M, B)| value_and_grad_batched(model, batch, &loss))
        .with(options)
        .call(inputs)
}

/// A loss for each row, all of one weight.
fn by_rows(losses: Tensor) -> (Tensor, Tensor) {
    (losses.sum(..), Tensor::scalar(losses.shape()[0] as f32))
}

#[test]
fn a_weight_that_two_stages_share_stays_one() {
    let step = compile_mut(|w: &mut Tensor, x: &Tensor| {
        let (loss, gradient) =
            value_and_grad_batched(w, x, |w, x| by_rows((x * w).stage_boundary() * w));
        Sgd::new(0.1).update(w, &gradient);
        [loss, global_norm(&gradient), gradient]
    });
    let step = step.with(options(&start("stage=2"), 2, "1f1b", &[]));
    let mut w = floats([3]);
    assert_close(
        &flat(&step.call(&mut w, &floats([2, 2])).unwrap().to_vec()),
        &[18., 12., 12.],
        1e-6,
    );
    assert_values(&w, [1.8]);
    assert_values(&step.call(&mut w, &floats([2, 2])).unwrap()[0], [6.48]);
    assert_eq!(step.traces(), 1);
}

#[test]
fn clipping_sees_all_stages() {
    let step = compile(|(model, x): &(Vec<Tensor>, Tensor)| {
        let loss =
            |w: &Vec<Tensor>, x: &Tensor| by_rows((x * &w[0] * 3).stage_boundary() + x * &w[1] * 4);
        let gradients = value_and_grad_batched(model, x, loss).1;
        [global_norm(&gradients), global_max_norm(&gradients)]
            .map(|norm| (clip_by_norm(&gradients, &norm, 1.0), norm))
            .to_vec()
    });
    let step = step.with(options(&start("stage=2"), 2, "1f1b", &[]));
    let clipped = step.call(&(vec![floats([1]), floats([1])], floats([1, 1]))).unwrap();
    assert_close(&flat(&clipped), &[0.6, 0.8, 5., 0.75, 1., 4.], 1e-6);
    let devices = |gradient: &Tensor| gradient.placement().unwrap().mesh().devices()[0].id();
    assert_eq!(Vec::from_iter(clipped[0].0.iter().map(devices)), [0, 1]);
}

#[test]
fn microbatches_are_weighted_by_their_tokens() {
    let rows = |values| floats::<9>(values).reshape([3, 3]);
    let batch = (rows([4, 9, 9, 0, 0, 0, 9, 9, 9]), rows([1, 0, 0, 1, 1, 1, 0, 0, 0]));
    for axes in ["data=1", "data=2", "stage=2", "stage=2,data=2"] {
        let mesh = start(axes);
        let spec = if axes.contains("data") { spec!["data", _] } else { spec![_, _] };
        let inputs = (floats([1]), batch.map(|part| part.mark_sharding(&mesh, spec.clone())));
        let loss = |w: &Tensor, (x, counts): &(Tensor, Tensor)| {
            (((x * w).stage_boundary() * counts).sum(..), counts.sum(..))
        };
        assert_eq!(
            flat(&differentiate(options(&mesh, 3, "1f1b", &[]), &inputs, loss).unwrap()),
            [1., 1.],
            "{axes}"
        );
    }
}

#[test]
fn rounds_of_any_length_accumulate_without_a_stray_factor() {
    let step = compile_mut(|(w, total): &mut (Vec<Tensor>, Vec<Tensor>), x: &Tensor| {
        let (_, gradients) = value_and_grad_batched(w, x, |w, x| {
            by_rows(((x * &w[0]).stage_boundary() * &w[1]).mean(1))
        });
        *total = total.iter().zip(&gradients).map(|(total, gradient)| total + gradient).collect();
    });
    let step = step.with(options(&start("stage=2"), 4, "1f1b", &[]));
    let mut state = (vec![floats([1]); 2], vec![floats([0]); 2]);
    (0..2).for_each(|_| step.call(&mut state, &Tensor::ones([4, 8])).unwrap());
    assert_eq!(flat(&state.1), [2., 2.]);
    for (length, gradient) in [(12, 10), (8, 100)] {
        step.call(&mut state, &Tensor::full(DType::F32, [4, length], gradient)).unwrap();
    }
    assert_close(&flat(&state.1), &[112., 112.], 1e-6);
    assert_eq!(count(Metric::UncachedCompile), 2);
}

#[test]
fn a_batch_need_not_divide() {
    let mesh = start("stage=3");
    let chain = |w: &Vec<Tensor>, x: &Tensor| by_rows(x * &w[0] * &w[1] * &w[2]);
    for (microbatches, rows, mean) in [(3, 7, 4.0), (2, 7, 4.0), (4, 2, 1.5)] {
        let inputs = (vec![floats([1]); 3], iota([rows]) + 1);
        assert_eq!(
            flat(
                &differentiate(options(&mesh, microbatches, "1f1b", &[]), &inputs, chain).unwrap()
            ),
            [mean; 4]
        );
    }
}

#[test]
fn a_value_may_skip_a_stage() {
    let loss = |w: &Vec<Tensor>, x: &Tensor| {
        let h = (x * &w[0]).stage_boundary();
        let g = (&h * &w[1]).stage_boundary();
        by_rows((g * &w[2] + h).stage_boundary())
    };
    for schedule in SCHEDULES {
        let mesh =
            start(&format!("stage={}", 4 / schedule_named(schedule).unwrap().stages_per_rank()));
        let inputs = ([2, 3, 4].map(|w| floats([w])).to_vec(), Tensor::ones([4]));
        assert_eq!(
            flat(&differentiate(options(&mesh, 4, schedule, &[]), &inputs, loss).unwrap()),
            [26., 13., 8., 6.],
            "{schedule}"
        );
    }
}

#[test]
fn unused_masked_and_frozen_values_cross_stages() {
    let mesh = start("stage=2,data=2");
    let loss = |w: &Vec<Tensor>, x: &Tensor| {
        let u = x * &w[0].stop_gradient();
        let v = x * &w[1];
        let _unused = x * &w[2];
        let even = (&u.cast(DType::I32) % 2).eq(0);
        by_rows(u.stage_boundary() * &w[3] + even.select(v, 0))
    };
    let inputs = (vec![floats([1]); 4], iota([4]).mark_sharding(&mesh, spec!["data"]));
    for schedule in ["1f1b", "zero-bubble"] {
        assert_eq!(
            flat(&differentiate(options(&mesh, 2, schedule, &[]), &inputs, loss).unwrap()),
            [2., 0., 0.5, 0., 1.5]
        );
    }
}

#[derive(Clone, Tree)]
struct Net {
    embed: Embedding,
    layers: Vec<Linear>,
}

impl Net {
    fn new(layers: usize, width: usize) -> Self {
        let rng = &mut Rng::new(3);
        Self {
            embed: Embedding::new(rng, 11, width, 0.5),
            layers: (0..layers).map(|_| Linear::new(rng, width, width)).collect(),
        }
    }

    /// With dropout, a merged batch dimension, and a tied head.
    fn logits(&self, ids: &Tensor) -> Tensor {
        let mut x = self.embed.forward(ids);
        let shape = x.shape().to_vec();
        for (index, layer) in self.layers.iter().enumerate() {
            let kept = Key::new(7).fold_in(index as u32).uniform(shape.clone()).gt(0.25);
            let y = layer.forward(&x.reshape([shape[0] * shape[1], shape[2]])).tanh();
            x = kept.select(y.reshape(shape.clone()), 0) + x;
        }
        self.embed.attend(&x)
    }

    fn loss(&self, ids: &Tensor) -> (Tensor, Tensor) {
        by_rows(self.logits(ids).cross_entropy(&ids.flip(1)).sum(1))
    }
}

fn tokens(rows: usize) -> Tensor {
    Literal::from_fn(Type::new(DType::I32, [rows, 3]), |at| at * 7 % 11).into()
}

#[test]
fn every_schedule_and_mesh_gives_the_unpipelined_gradients() {
    start("x=1");
    let whole = flat(&value_and_grad_batched(&Net::new(4, 6), &tokens(7), Net::loss));
    for (index, schedule) in SCHEDULES.into_iter().enumerate() {
        for axes in ["stage=2,data=2,tensor=1", "data=1,stage=2,tensor=3"] {
            let mesh = start(axes);
            let layout = Layout::new()
                .rule("layers.*.weight", spec!["tensor", "data"])
                .rule("embed.weight", spec!["tensor", _]);
            let inputs = (
                Net::new(4, 6).shard(&mesh, &layout).unwrap(),
                tokens(7).mark_sharding(&mesh, spec!["data", _]),
            );
            let options = options(&mesh, 1 + index, schedule, &[]);
            let options = if index % 2 == 0 { options.remat() } else { options };
            assert_close(&flat(&differentiate(options, &inputs, Net::loss).unwrap()), &whole, 2e-5);
        }
    }
}

#[test]
fn inference_gives_the_rows_in_order() {
    let mesh = start("stage=2");
    let inputs = (Net::new(4, 6), tokens(5));
    let logits = compile(|(net, ids): &(Net, Tensor)| forward_batched(net, ids, Net::logits));
    let found = logits.with(options(&mesh, 3, "forward", &["layers.0"])).call(&inputs).unwrap();
    assert_close(&values(&found), &values(&inputs.0.logits(&inputs.1)), 1e-5);
}

#[test]
fn a_scanned_model_takes_microbatches() {
    let loss = |w: &Tensor, x: &Tensor| by_rows(scan(x, w, |x, w| ((x * w).tanh(), ())).0);
    let mesh = start("x=1");
    let inputs = (floats([0.5, 2.0, -1.0]), iota([5]) / 4);
    let found = differentiate(options(&mesh, 2, "1f1b", &[]), &inputs, loss).unwrap();
    assert_close(&flat(&found), &flat(&value_and_grad_batched(&inputs.0, &inputs.1, loss)), 1e-6);
}

fn plan(axes: &str, rows: usize, microbatches: usize, schedule: &str) -> Plan {
    let mesh = start(axes);
    let step = compile_mut(|(optimizer, net): &mut (AdamW<Net>, Net), ids: &Tensor| {
        let (loss, gradients) = value_and_grad_batched(net, ids, Net::loss);
        optimizer.update(net, &gradients);
        loss
    });
    let net = Net::new(4, 32);
    let spec = if axes.contains("data") { spec!["data", _] } else { spec![_, _] };
    let state = (AdamW::new(&net, 0.1), net);
    let ids = tokens(rows).mark_sharding(&mesh, spec);
    Plan::new(
        &step.with(options(&mesh, microbatches, schedule, &[])).computation(&state, &ids).unwrap(),
        &Target::cpu(),
    )
    .unwrap()
}

#[test]
fn only_gpipe_holds_more_activations_with_more_microbatches() {
    let held = |schedule, microbatches| {
        let estimate = plan("stage=2", 64 * microbatches, microbatches, schedule).estimate;
        (estimate.peak_bytes - estimate.input_bytes) as f64
    };
    assert!(held("1f1b", 16) < 1.05 * held("1f1b", 4));
    assert!(held("gpipe", 16) > 3.0 * held("gpipe", 4));
}

#[test]
fn a_stage_holds_only_its_own_state_and_gradients_are_reduced_once() {
    let plan = plan("stage=2,data=2", 1024, 4, "1f1b");
    assert_eq!(plan.lowered.cuts, ["layers.1"]);
    for tensor in plan.tensors.iter().filter(|tensor| tensor.name.contains("layers")) {
        assert_eq!(
            tensor.rank,
            Some(usize::from(tensor.name.contains(".2.") || tensor.name.contains(".3."))),
            "{}",
            tensor.name
        );
    }
    assert!(
        !plan.collectives.is_empty()
            && plan.collectives.iter().all(|own| own.runs == 1 && own.kind != "all_to_all"),
        "{plan}"
    );
}

#[test]
fn bad_cuts_and_batch_statistics_are_refused() {
    let inputs = (Net::new(4, 6), tokens(4));
    let cut = |axes, cuts: &[&str]| {
        differentiate(options(&start(axes), 2, "1f1b", cuts), &inputs, Net::loss)
    };
    assert_says(cut("stage=2", &["layer.1"]), &["`layer.1`", "did you mean", "layers.1"]);
    assert_says(cut("stage=3", &["layers.2", "layers.0"]), &["out of order"]);
    assert_says(cut("stage=3", &["layers.1", "layers.1"]), &["same cut"]);
    assert_says(cut("stage=3", &["layers.1"]), &["2 stages", "need 3"]);
    assert_says(cut("stage=5", &[]), &["more stages than layers"]);
    assert_says(cut("x=2", &["layers.1"]), &["mesh axis"]);
    let centred = |w: &Tensor, x: &Tensor| by_rows((x - x.mean(0)).square() * w);
    let refused =
        differentiate(options(&start("x=1"), 2, "1f1b", &[]), &(floats([1]), iota([4])), centred);
    assert_says(refused, &["pipelines.rs", "statistic over the whole batch"]);
}

/// The reference backend, whose programs on device 1 fail once they have run some number of times.
/// Its transfers copy at once, with no buffer in between.
#[derive(Clone, Debug)]
struct Fragile(Box<dyn Client>, Arc<AtomicUsize>);

#[derive(Debug)]
struct Counted(Arc<dyn Executable>, Arc<AtomicUsize>);

impl Client for Fragile {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn devices(&self, count: usize) -> backend::Result<Vec<Device>> {
        self.0.devices(count)
    }

    fn upload(&self, device: Device, ty: &Type, fill: Fill<'_>) -> backend::Result<Buffer> {
        self.0.upload(device, ty, fill)
    }

    fn get(&self, buffer: &Buffer) -> backend::Result<Literal> {
        self.0.get(buffer)
    }

    fn compile(&self, program: &Program) -> backend::Result<Arc<dyn Executable>> {
        let inner = self.0.compile(program)?;
        Ok(if program.devices[0].id() == 1 {
            Arc::new(Counted(inner, self.1.clone()))
        } else {
            inner
        })
    }
}

impl Executable for Counted {
    fn run(&self, arguments: Vec<Vec<Buffer>>) -> backend::Result<Vec<Vec<Buffer>>> {
        match self.1.fetch_sub(1, Ordering::Relaxed) {
            0 => Err(backend::Error::Run("device 1 caught fire".into())),
            _ => self.0.run(arguments),
        }
    }
}

#[test]
fn interleaving_needs_no_buffering_and_a_failing_stage_stops_the_others() {
    start("x=1");
    let inputs = (Net::new(4, 6), tokens(8));
    let whole = flat(&value_and_grad_batched(&inputs.0, &inputs.1, Net::loss));
    let run = |runs_left: usize| {
        let client = Fragile(
            backend::connect("reference", &Default::default()).unwrap(),
            Arc::new(runs_left.into()),
        );
        let _current = Runtime::with_client(Box::new(client), settings(&[])).unwrap().enter();
        differentiate(
            options(&mesh("stage=2"), 8, "interleaved", &[]),
            &(Net::new(4, 6), tokens(8)),
            Net::loss,
        )
        .map(|found| flat(&found))
    };
    assert_close(&run(usize::MAX).unwrap(), &whole, 2e-5);
    [0, 5, 20]
        .into_iter()
        .for_each(|runs_left| assert_says(run(runs_left), &["device 1 caught fire"]));
}

#[test]
fn a_manual_region_in_a_pipeline_may_hold_weights_or_the_batch() {
    let mesh = start("stage=2,tensor=2");
    let doubled = |mesh: &Mesh, x: &Tensor| {
        shard_map(mesh, x, &[spec![_]], &[spec![_]], |peers, x| peers.sum(x, "tensor"))
    };
    let inputs = ([floats([3]), floats([5])], floats([1, 2, 3, 4]));
    let pipelined = || options(&mesh, 2, "1f1b", &[]);

    let captured = mesh.clone();
    let on_weights = differentiate(pipelined(), &inputs, move |[first, second], x| {
        by_rows((x * first).stage_boundary() * doubled(&captured, second))
    });
    assert_close(&flat(&on_weights.unwrap()), &[75., 25., 15.], 1e-6);

    let captured = mesh.clone();
    let on_rows = differentiate(pipelined(), &inputs, move |[first, second], x| {
        by_rows(doubled(&captured, &(x * first)).stage_boundary() * second)
    });
    assert_close(&flat(&on_rows.unwrap()), &[75., 25., 15.], 1e-6);
}

#[test]
fn a_manual_region_may_split_the_batch_and_exchange_its_rows() {
    type Body = fn(&Peers, &Tensor) -> Tensor;
    // Each gives rows that are split over `data`, or whole rows, or a sum over the batch.
    let bodies: [(Body, Spec); 5] = [
        (|peers, x| x.sin() * (peers.index("data") + 1).cast(DType::F32), spec!["data", _]),
        (|peers, x| peers.all_gather(&x.sin(), "data", 0), spec![_, _]),
        (|peers, x| peers.sum(&x.sin(), "data") * x, spec!["data", _]),
        (|peers, x| peers.all_to_all(&x.sin(), "data", 1, 0), spec![_, "data"]),
        (|peers, x| peers.sum(&x.sin().sum(0), "data").unsqueeze(0), spec![_, _]),
    ];
    start("x=1");
    let inputs = ([floats([0.3, -0.2]), floats([0.5, 2.0])], iota([12, 2]));
    let run = |axes: &str, microbatches: usize, body: Body, output: &Spec| {
        let mesh = mesh(axes);
        let options = options(&mesh, microbatches, "1f1b", &[]);
        let output = output.clone();
        differentiate(options, &inputs, move |[first, second], x| {
            let y = shard_map(
                &mesh,
                &(x * first),
                &[spec!["data", _]],
                std::slice::from_ref(&output),
                body,
            );
            // Weighting by row would show rows in the wrong order.
            let rows = Tensor::arange(y.dim(0)).cast(DType::F32).unsqueeze(1);
            let y = if y.dim(0) > 1 { y * rows } else { y };
            ((y.stage_boundary() * second).sum(..), Tensor::scalar(12f32))
        })
    };
    for (body, output) in &bodies {
        let expected = flat(&run("data=2", 1, *body, output).unwrap());
        for (axes, microbatches) in [("data=2", 2), ("stage=2,data=2", 3), ("stage=2,data=2", 6)] {
            assert_close(&flat(&run(axes, microbatches, *body, output).unwrap()), &expected, 2e-5);
        }
    }
    let (body, output) = &bodies[0];
    assert_says(
        run("data=2", 4, *body, output),
        &["pipelines.rs", "must divide the rows that each device has"],
    );
}

#[test]
fn a_step_returns_further_sums_and_rows_beside_its_loss() {
    for (axes, microbatches) in [("data=1", 1), ("data=2", 2), ("stage=2,data=2", 3)] {
        let mesh = start(axes);
        let step = compile(|(w, x): &([Tensor; 2], Tensor)| {
            value_and_grad_batched_with(w, x, |[first, second], x| {
                let hidden = x * first;
                let y = hidden.stage_boundary() * second;
                let positive = y.gt(0).cast(DType::I32).sum(..);
                (by_rows(y.clone()), (positive, [hidden.sum(..), y]))
            })
        });
        let x = floats([1, -2, 3, 4, -1]).mark_sharding(&mesh, spec!["data"]);
        let step = step.with(options(&mesh, microbatches, "zero-bubble", &[]));
        let ((loss, further), gradients) = step.call(&([floats([2]), floats([3])], x)).unwrap();
        assert_close(&flat(&(loss, gradients)), &[6., 3., 2.], 1e-6);
        assert_eq!(flat(&further), [3., 10., 6., -12., 18., 24., -6.], "{axes}");
    }
}
