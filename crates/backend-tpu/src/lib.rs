//! The `tpu` backend: libtpu runs the per-device program, or compiles it for a slice that is not
//! there.
//!
//! ```
//! use meshloom_backend_tpu as _;
//!
//! assert!(meshloom_backend::backends().iter().any(|backend| backend.name() == "tpu"));
//! ```
//!
//! The library is started only on a machine whose PCI devices include a TPU. Elsewhere it is
//! loaded only to compile, and told not to ask the cloud's metadata server about its host.

use meshloom_backend::{Backend, Client, ClientOptions, Error, Program, Result, inventory};
use meshloom_mesh::Target;
use meshloom_pjrt::{Description, PjrtClient, Session, Topology, Value, Wheel, has_tpu};

const NAME: &str = "tpu";

const WHEEL: Wheel =
    Wheel { package: "libtpu", library: "libtpu/libtpu.so", command: "cargo xtask plugins --all" };

inventory::submit!(Backend::new(NAME, probe, start).with_cross_compiler(cross_compile));

fn probe(options: &ClientOptions) -> Result<(), String> {
    match (has_tpu(), WHEEL.find(options)) {
        (true, found) => found.map(drop).map_err(|error| error.to_string()),
        (false, Ok(_)) => Err("this machine has no TPU; `plan --compile` works without one".into()),
        (false, Err(error)) => Err(format!("this machine has no TPU, and {error}")),
    }
}

fn start(options: &ClientOptions) -> Result<Box<dyn Client>> {
    let failed = |reason: String| Error::Start { name: NAME.into(), reason };
    let session = WHEEL
        .load(options)
        .and_then(|plugin| Session::start(plugin, &[], options.communicator.clone()));
    let session = session.map_err(|error| failed(error.to_string()))?;
    let target = target_name(session.devices())
        .parse()
        .map_err(|error: meshloom_mesh::Error| failed(error.to_string()))?;
    Ok(Box::new(
        PjrtClient::new(NAME, "tpu", session, target).map_err(|error| failed(error.to_string()))?,
    ))
}

/// The target that describes these devices. A chip that Meshloom has no figures for is planned as
/// a v5p.
fn target_name(devices: &[Description]) -> String {
    let (chip, row) = match devices.first().map(|device| &*device.kind) {
        Some("TPU v4") => ("v4", "1x1"),
        Some("TPU v5 lite" | "TPU v5e") => ("v5e", "1"),
        Some("TPU v6 lite" | "TPU v6e") => ("v6e", "1"),
        _ => ("v5p", "1x1"),
    };
    let slices = devices.chunk_by(|a, b| a.slice == b.slice).count().max(1);
    format!("tpu:{chip}:{row}x{}:{slices}", devices.len() / slices)
}

fn cross_compile(target: &Target, program: &Program, options: &ClientOptions) -> Result<u64> {
    let [_, chip, grid, ..] = target.name.split(':').collect::<Vec<_>>()[..] else {
        return Err(Error::Argument(format!("`{}` names no chip and topology", target.name)));
    };
    let mut settings = Vec::new();
    if chip == "v4" {
        // One device for each chip, as on later generations, rather than one for each core.
        settings.push(("chip_config_name", Value::Text("megacore".into())));
    }
    if let Some(slices) =
        target.devices.map(|devices| devices / target.island).filter(|&slices| slices > 1)
    {
        settings.push(("num_slices", Value::Int(slices as i64)));
    }
    let compile = || {
        Topology::new(WHEEL.load(options)?, &format!("{chip}:{grid}"), &settings)?
            .peak_bytes(program, &[])
    };
    compile().map_err(|error| Error::Compile(error.to_string()))
}
