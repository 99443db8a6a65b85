//! The `xla-cpu` backend, which runs anywhere the code that GPUs and TPUs go through.

use meshloom_backend::{Backend, Client, ClientOptions, Error, Result, inventory};
use meshloom_mesh::Target;

use crate::{PjrtClient, Session, Value, Wheel};

const NAME: &str = "xla-cpu";
/// The plugin fixes its number of devices when it starts.
const DEVICES: i64 = 64;

const WHEEL: Wheel = Wheel {
    package: "xla-cpu-pjrt",
    library: "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so",
    command: "cargo xtask plugins",
};

inventory::submit!(Backend::new(NAME, probe, start));

fn probe(options: &ClientOptions) -> Result<(), String> {
    WHEEL.find(options).map(drop).map_err(|error| error.to_string())
}

fn start(options: &ClientOptions) -> Result<Box<dyn Client>> {
    let failed = |reason: String| Error::Start { name: NAME.into(), reason };
    if options.communicator.as_ref().is_some_and(|all| all.processes() > 1) {
        return Err(failed("its plugin runs in one process only; use the backend `cpu`".into()));
    }
    let client = || {
        let session = Session::start(
            WHEEL.load(options)?,
            &[("cpu_device_count", Value::Int(DEVICES))],
            None,
        )?;
        PjrtClient::new(NAME, "cpu", session, Target::cpu())
    };
    Ok(Box::new(client().map_err(|error| failed(error.to_string()))?))
}
