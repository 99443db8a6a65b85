//! Finds backends by name.

use meshloom_mesh::suggest;

use crate::{Client, ClientOptions, Error, Result};

/// A backend's entry in the registry, made with `inventory::submit!`.
#[derive(Debug)]
pub struct Backend {
    name: &'static str,
    probe: fn(&ClientOptions) -> Result<(), String>,
    start: fn(&ClientOptions) -> Result<Box<dyn Client>>,
}

inventory::collect!(Backend);

impl Backend {
    /// `probe` says cheaply, and without starting anything, what is missing and how to get it.
    pub const fn new(
        name: &'static str,
        probe: fn(&ClientOptions) -> Result<(), String>,
        start: fn(&ClientOptions) -> Result<Box<dyn Client>>,
    ) -> Self {
        Self { name, probe, start }
    }

    /// The name that selects it.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Whether it has what it needs on this machine, or else what is missing.
    pub fn probe(&self, options: &ClientOptions) -> Result<(), String> {
        (self.probe)(options)
    }
}

/// The backends that are linked into this program, by name.
pub fn backends() -> Vec<&'static Backend> {
    let mut all: Vec<_> = inventory::iter::<Backend>().collect();
    all.sort_by_key(|backend| backend.name);
    all
}

/// Starts the backend of that name, and never another.
pub fn connect(name: &str, options: &ClientOptions) -> Result<Box<dyn Client>> {
    let Some(backend) = backends().into_iter().find(|backend| backend.name == name) else {
        return Err(missing(name));
    };
    backend.probe(options).map_err(|reason| Error::NoDevice { name: name.into(), reason })?;
    (backend.start)(options)
}

fn missing(name: &str) -> Error {
    let library = match name {
        "cpu" => "meshloom_backend_cpu",
        "gpu" => "meshloom_backend_gpu",
        "tpu" => "meshloom_backend_tpu",
        "xla-cpu" => "meshloom_pjrt",
        _ => {
            let names: Vec<_> = backends().iter().map(|backend| backend.name).collect();
            let hint =
                format!(" among {}{}", names.join(", "), suggest(name, names.iter().copied()));
            return Error::Unknown { name: name.into(), hint };
        }
    };
    Error::NotLinked { name: name.into(), library }
}
