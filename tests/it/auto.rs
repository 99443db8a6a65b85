//! What auto-sharding finds, unprompted.

use meshloom::compiler::{CompileOptions, Plan};
use meshloom::ir::Type;
use meshloom::mesh::{Link, Target};
use meshloom::nn::{AdamW, Conv, Linear};
use meshloom::prelude::*;

use crate::support::*;

#[derive(Clone, Tree)]
struct Block {
    up: Linear,
    down: Linear,
}

fn blocks(count: usize, width: usize) -> Vec<Block> {
    let rng = &mut Rng::new(0);
    (0..count)
        .map(|_| Block {
            up: Linear::without_bias(rng, width, 4 * width),
            down: Linear::without_bias(rng, 4 * width, width),
        })
        .collect()
}

fn mlp(blocks: &impl AsRef<[Block]>, x: &Tensor) -> Tensor {
    blocks
        .as_ref()
        .iter()
        .fold(x.clone(), |x, block| block.down.forward(&block.up.forward(&x).relu()) + x)
}

#[derive(Clone, Tree)]
struct State<M: Tree> {
    optimizer: AdamW<M>,
    model: M,
}

/// A training step on a batch of `shape`, planned without any data.
fn plan<M: Tree + 'static>(
    (model, forward): (M, fn(&M, &Tensor) -> Tensor),
    shape: &[usize],
    (mesh, target): (&Mesh, &Target),
    change: impl FnOnce(&mut CompileOptions),
) -> meshloom::compiler::Result<Plan> {
    let step = compile_mut(move |state: &mut State<M>, x: &Tensor| {
        let loss = |model: &M, x: &Tensor| {
            (forward(model, x).square().sum(..), Tensor::scalar(x.shape()[0] as f32))
        };
        let (loss, gradients) = value_and_grad_batched(&state.model, x, loss);
        state.optimizer.update(&mut state.model, &gradients);
        loss
    });
    let state = State { optimizer: AdamW::new(&model, 1e-3), model };
    let batch = Tensor::deferred(
        Type::new(DType::F32, shape),
        |_: &meshloom::runtime::Region, _: &mut [u8]| unreachable!(),
    );
    let mut computation =
        step.with(CaptureOptions::new().mesh(mesh).auto()).computation(&state, &batch).unwrap();
    change(&mut computation.options);
    Plan::new(&computation, target)
}

fn mlp_plan(
    width: usize,
    rows: usize,
    axes: &str,
    limit: Option<u64>,
) -> meshloom::compiler::Result<Plan> {
    plan((blocks(4, width), mlp), &[rows, width], (&start(axes), &Target::cpu()), |options| {
        options.memory_limit = limit
    })
}

/// The layouts of the tensors whose names end so, each once.
fn layouts(plan: &Plan, suffix: &str) -> String {
    let mut specs: Vec<_> = plan
        .tensors
        .iter()
        .filter(|own| own.name.ends_with(suffix))
        .map(|own| own.placement.spec().to_string())
        .collect();
    specs.dedup();
    specs.join(" ").replace("None", "_")
}

#[test]
fn a_large_batch_and_small_weights_give_data_parallelism() {
    let plan = mlp_plan(32, 65536, "x=4", None).unwrap();
    assert_eq!(layouts(&plan, "input"), "(x,_)");
    let weight_bytes = (4 * 2 * 32 * 128 * 4) as f64;
    assert!(
        plan.estimate.bytes_sent <= 2.3 * weight_bytes,
        "only weights and gradients should travel: {plan}"
    );
}

#[test]
fn a_small_batch_and_large_weights_give_columns_then_rows() {
    let plan = mlp_plan(1024, 8, "x=4", None).unwrap();
    assert_eq!(
        [layouts(&plan, "up.weight"), layouts(&plan, "down.weight")],
        ["(x,_)", "(_,x)"],
        "{plan}"
    );
}

#[test]
fn a_tighter_limit_buys_memory_with_time_until_nothing_fits() {
    let roomy = mlp_plan(256, 2048, "x=4", None).unwrap();
    let Err(error) = mlp_plan(256, 2048, "x=4", Some(1000)) else {
        panic!("nothing fits in 1000 bytes")
    };
    let needed: u64 = error.to_string().split(' ').rev().nth(1).unwrap().parse().unwrap();
    let tight = mlp_plan(256, 2048, "x=4", Some(needed)).unwrap();
    assert!(
        tight.estimate.peak_bytes <= needed && 2 * needed < roomy.estimate.peak_bytes,
        "{tight}"
    );
    assert!(tight.estimate.seconds > roomy.estimate.seconds);
    let state = || tight.tensors.iter().filter(|own| own.name.contains("weight"));
    assert!(
        state().count() == 24 && state().all(|own| 4 * own.shard_bytes == own.ty.bytes() as u64),
        "{tight}"
    );
}

#[test]
fn stages_lie_along_slow_links() {
    let mesh = start("hosts=2,cores=2");
    let mut target = Target::cpu();
    let stages = |target: &Target| {
        plan((blocks(8, 512), mlp), &[512, 512], (&mesh, target), |_| {}).unwrap().candidates[0]
            .stage_axis
            .clone()
    };
    assert_eq!(stages(&target), None);
    (target.island, target.slow) = (2, Link { bandwidth: 1e8, latency: 1e-4 });
    assert_eq!(stages(&target).as_deref(), Some("hosts"));
}

#[test]
fn experts_go_to_different_devices() {
    let rng = &mut Rng::new(0);
    let model = vec![
        rng.normal([64, 4], 1.0),
        rng.normal([4, 64, 2048], 0.1),
        rng.normal([4, 2048, 64], 0.1),
    ];
    // Groups of tokens are sent to the experts, each of which has room for a quarter of a group.
    let experts: fn(&Vec<Tensor>, &Tensor) -> Tensor = |w, x| {
        let gates = x.matmul(&w[0]).softmax(-1).unsqueeze(-1);
        let dispatch = gates * (Tensor::arange(32) % 8).one_hot(8).cast(DType::F32).unsqueeze(1);
        let hidden = dispatch.einsum("gsec,gsm->egcm", x).einsum("egcm,emh->egch", &w[1]).relu();
        dispatch.einsum("gsec,egcm->gsm", &hidden.einsum("egch,ehm->egcm", &w[2]))
    };
    let plan =
        plan((model, experts), &[16, 32, 64], (&start("x=4"), &Target::cpu()), |_| {}).unwrap();
    assert_eq!([layouts(&plan, "model.1"), layouts(&plan, "model.2")], ["(x,_,_)"; 2], "{plan}");
    assert!(plan.collectives.iter().any(|own| own.kind == "all_to_all"), "{plan}");
}

#[test]
fn a_convolutional_net_is_split_by_its_batch_or_else_in_space() {
    let net = || {
        let rng = &mut Rng::new(0);
        let forward: fn(&Vec<Conv>, &Tensor) -> Tensor =
            |layers, x| layers.iter().fold(x.clone(), |x, conv| conv.forward(&x).relu());
        (Vec::from_iter((0..3).map(|_| Conv::square(rng, 8, 8, 3, 1))), forward)
    };
    let batch = |shape: &[usize]| {
        layouts(&plan(net(), shape, (&start("x=4"), &Target::cpu()), |_| {}).unwrap(), "input")
    };
    assert_eq!(batch(&[64, 32, 32, 8]), "(x,_,_,_)");
    assert!(["(_,x,_,_)", "(_,_,x,_)"].contains(&&*batch(&[1, 256, 256, 8])));
}

#[test]
fn marks_are_kept_and_the_answer_is_that_of_one_device() {
    let mesh = start("x=2,y=2");
    let mut model = blocks(2, 128);
    model[0].up.weight = model[0].up.weight.mark_sharding(&mesh, spec![_, _]);
    let inputs = (model, Rng::new(1).normal([8, 128], 1.0));
    let gradients = |(model, x): &(Vec<Block>, Tensor)| {
        value_and_grad(model, |model| mlp(model, x).square().mean(..)).1
    };
    let step = compile(gradients).with(CaptureOptions::new().mesh(&mesh).auto());
    let executable = step.prepare(&inputs).unwrap().unwrap();
    let whole = Vec::from_iter(
        executable.input_placements().iter().map(|own| own.sharding().is_replicated()),
    );
    assert_eq!(whole[..4], [true, false, false, false]);
    let flat = |tree: Vec<Block>| Vec::from_iter(tree.tensors().into_iter().flat_map(values));
    assert_close(&flat(step.call(&inputs).unwrap()), &flat(gradients(&inputs)), 1e-5);
}

#[test]
fn the_report_keeps_names_as_text() {
    let mut plan = mlp_plan(32, 64, "x=2", None).unwrap();
    plan.tensors[0].name = "<script>alert(1)</script>\u{1b}[2J.weight".into();
    let page = plan.to_html();
    assert!(page.contains("&lt;script&gt;alert(1)") && !page.contains("<script"));
    assert!(!plan.to_string().contains('\u{1b}'));
}

#[test]
#[ignore = "needs Chromium"]
fn a_browser_shows_the_report_and_runs_nothing_in_it() {
    let mut plan = mlp_plan(32, 64, "x=2", None).unwrap();
    let hostile =
        "</code><script>document.title='run'</script><img src=x onerror=\"document.title='run'\">";
    plan.tensors[0].name = format!("{hostile}.weight");
    plan.collectives.iter_mut().for_each(|own| own.source = hostile.into());
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("plan.html");
    std::fs::write(&page, plan.to_html()).unwrap();

    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync --dump-dom";
    // Chromium does not start as root with its sandbox on.
    let as_root = std::os::unix::fs::MetadataExt::uid(&page.metadata().unwrap()) == 0;
    let mut browser = std::process::Command::new("chromium");
    browser
        .args(flags.split(' '))
        .args(as_root.then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}", folder.path().display()));
    let shown = String::from_utf8(browser.arg(&page).output().unwrap().stdout).unwrap();
    assert!(
        shown.contains("<title>Meshloom plan</title>")
            && !shown.contains("<script")
            && !shown.contains("<img"),
        "{shown}"
    );
    assert!(shown.contains("&lt;/code&gt;&lt;script&gt;"));
    assert_eq!(shown.matches("<svg").count(), plan.tensor_groups().len());
}
