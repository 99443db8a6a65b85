//! The reports of a plan, made with no backend.

use meshloom_compile::{Computation, Error, Plan, human_bytes};
use meshloom_mesh::{Device, Mesh, Target};
use meshloom_sharding::spec;

/// Sums the rows of an input that is split over the only axis.
fn row_sum(input: &str) -> Computation {
    let graph = "(%0: f32[8,6]) {\n%1 = Reduce(dims:[0],reducer:Sum) %0\nreturn %1\n}";
    let mesh = Mesh::new((0..4).map(|id| Device::new("cpu", id)), [("data", 4)]).unwrap();
    let mut computation = Computation::new(graph.parse().unwrap(), mesh.clone());
    computation.inputs[0] = spec!["data", _].resolve(&mesh, 2).unwrap();
    computation.names[0] = input.into();
    computation
}

#[test]
fn a_name_stays_text_in_every_report() {
    let name = "<b title=\"x\">&\u{1b}[31m";
    let plan = Plan::new(&row_sum(name), &Target::cpu()).unwrap();
    assert!(plan.to_html().contains("<code>&lt;b title=&quot;x&quot;&gt;&amp;"));
    assert!(plan.to_string().contains("<b title=\"x\">&\u{fffd}[31m"));
    assert_eq!(plan.to_json()["shardings"][name], plan.tensors[0].placement.spec().to_string());
}

#[test]
fn too_few_names_are_an_error() {
    let mut computation = row_sum("x");
    computation.names.clear();
    let error = Plan::new(&computation, &Target::cpu()).unwrap_err();
    assert!(matches!(error, Error::Names { names: 0, inputs: 1 }), "{error}");
}

#[test]
fn sizes_are_in_binary_units() {
    let sizes = [0.0, 1023.0, 1024.0, 1536.0 * 1024.0 * 1024.0].map(human_bytes);
    assert_eq!(sizes, ["0 B", "1023 B", "1.00 KiB", "1.50 GiB"]);
}
