//! Whole training steps through the vendors' compilers, for hardware that is not here.

use std::process::Command;

use meshloom::backend::{ClientOptions, Program, compile_for};
use meshloom::ir::DType;
use meshloom::mesh::{Device, Mesh, Target};
use meshloom::runtime::Plan;
use meshloom::train::capture_step;

use crate::training::runs;

/// Runs the calling test again in a namespace without a network, so that no plugin can reach one
/// whatever it tries. Only there does `body` run.
fn offline(body: impl FnOnce()) {
    const INSIDE: &str = "MESHLOOM_TEST_OFFLINE";
    if std::env::var_os(INSIDE).is_some() {
        return body();
    }
    let mut test = Command::new("unshare");
    test.args(["--map-root-user", "--net"]).arg(std::env::current_exe().unwrap()).env(INSIDE, "1");
    let output = test
        .args([std::thread::current().name().unwrap(), "--exact", "--ignored"])
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

/// Compiles a step of the tiny Llama in bf16, and checks the compiler's figure for memory.
fn compiles_a_sharded_step(target: &str) {
    let mut target: Target = target.parse().unwrap();
    let mut recipe = runs("tiny-llama").remove(0).0;
    recipe.dtype = DType::BF16;
    let mesh =
        Mesh::new((0..4).map(|id| Device::new("cpu", id)), [("fsdp", 2), ("tensor", 2)]).unwrap();
    let plan = Plan::new(&capture_step(&recipe, &mesh).unwrap(), &target).unwrap();
    let [task] = &plan.lowered.tasks[..] else { panic!("a step without stages is one program") };
    let mut program = Program::new(task.graph.clone(), mesh.devices().into());
    program.aliases.clone_from(&task.aliases);

    let arguments: usize = task.graph.types(task.graph.inputs()).iter().map(|ty| ty.bytes()).sum();
    let peak = compile_for(&target, &program, &ClientOptions::default()).unwrap();
    assert!(peak > arguments as u64, "{peak} bytes cannot hold the arguments");

    let mut b = meshloom::ir::Builder::new();
    let x = b.input(meshloom::ir::Type::new(DType::F32, [1 << 20]));
    let square = b.mul(x, x);
    program = Program::new(b.finish([square]).unwrap(), program.devices);
    target.memory = Some(1 << 20);
    let error = compile_for(&target, &program, &ClientOptions::default()).unwrap_err();
    assert!(error.to_string().contains("bytes on each device"), "{error}");
}

#[test]
#[ignore = "needs `cargo xtask plugins --all`"]
fn a_sharded_step_compiles_for_tpu_v5e() {
    offline(|| compiles_a_sharded_step("tpu:v5e:2x2"));
}

#[test]
#[ignore = "needs `cargo xtask plugins --all`"]
fn a_sharded_step_compiles_for_h100() {
    offline(|| compiles_a_sharded_step("gpu:h100:1x4"));
}
