//! The executor on XLA's CPU plugin, which `cargo xtask test` fetches.

use meshloom_backend::{Client, ClientOptions, Program, conformance, connect};
use meshloom_ir::{Builder, Collective, DType, Literal, Op, Reducer, Type};
use meshloom_mesh::Axis;
use meshloom_pjrt::Plugin;

fn client() -> Box<dyn Client> {
    connect("xla-cpu", &ClientOptions::default()).unwrap()
}

#[test]
#[ignore = "needs XLA's CPU plugin, which `cargo xtask test` fetches"]
fn xla_cpu_conforms() {
    let client = client();
    let report = conformance::run(&*client);
    assert!(report.failed.is_empty() && report.skipped.is_empty(), "{report}");
}

#[test]
#[ignore = "needs XLA's CPU plugin, which `cargo xtask test` fetches"]
fn xla_cpu_restores_a_serialized_executable_and_damage_is_an_error() {
    let first = client();
    let second = client();
    let mut b = Builder::new();
    let x = b.input(Type::scalar(DType::F32));
    let sum = b.op(
        Op::Collective { axes: Axis::new(1, 2).into(), kind: Collective::AllReduce(Reducer::Sum) },
        &[x],
    );
    let program = Program::new(b.finish([sum]).unwrap(), first.devices(3).unwrap().split_off(1));
    let bytes = first.compile(&program).unwrap().serialize().unwrap().unwrap();

    let restored = second.deserialize(&program, &bytes).unwrap();
    let arguments = |client: &dyn Client| {
        let own = |&device: &meshloom_mesh::Device| {
            vec![client.put(device, &Literal::scalar(DType::F32, device.id())).unwrap()]
        };
        program.devices.iter().map(own).collect()
    };
    for outputs in restored.run(arguments(&*second)).unwrap() {
        assert_eq!(second.get(&outputs[0]).unwrap().to_f64s(), [3.0]);
    }
    assert!(restored.run(arguments(&*first)).unwrap_err().to_string().contains("another client's"));
    assert!(second.deserialize(&program, &bytes[..bytes.len() / 2]).is_err());
}

#[test]
fn a_file_that_is_no_plugin_is_named() {
    let error = Plugin::load("Cargo.toml".as_ref()).unwrap_err();
    assert!(error.to_string().starts_with("cannot load the plugin Cargo.toml: "), "{error}");
}
