//! The handle to a backend, and each thread's current one.

use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, LazyLock};

use meshloom_backend::{Client, connect};

use meshloom_mesh::{Device, Mesh, MeshShape};

use crate::cache::Cache;
use crate::mode::Residents;
use crate::{
    Array, Computation, Debugging, Error, Executable, Metric, Metrics, Result, Settings, check,
};

/// A backend with its compiled programs and metrics, and a mode.
///
/// A handle never changes. The `with_` methods give another that shares the backend, programs and
/// metrics, so two threads can use one backend in different modes. Tensors use their thread's
/// [`current`](Self::current) handle.
#[derive(Clone)]
pub struct Runtime {
    pub(crate) shared: Arc<Shared>,
    pub(crate) spmd: bool,
    pub(crate) auto: bool,
    /// Where a tensor without a device of its own lives, outside SPMD mode and in it.
    device: Mesh,
    mesh: Mesh,
    pub(crate) mesh_is_chosen: bool,
    debugging: Debugging,
}

pub(crate) struct Shared {
    pub(crate) client: Box<dyn Client>,
    pub(crate) settings: Settings,
    pub(crate) metrics: Metrics,
    pub(crate) residents: Residents,
    cache: Cache,
}

/// Restores the thread's previous runtime when it is dropped.
#[must_use = "the runtime is current only while the guard lives"]
pub struct RuntimeGuard(Option<Runtime>, PhantomData<*const ()>);

thread_local! {
    static CURRENT: RefCell<Option<Runtime>> = const { RefCell::new(None) };
}

impl Runtime {
    /// Starts the backend of that name, with the environment's other [`Settings`].
    pub fn new(backend: &str) -> Result<Self> {
        Self::start(Settings { backend: backend.into(), ..Settings::from_env()? })
    }

    /// Starts the backend that `settings` names.
    pub fn start(settings: Settings) -> Result<Self> {
        Self::with_client(connect(&settings.backend, &settings.client)?, settings)
    }

    /// A runtime on a backend that is already started.
    pub fn with_client(client: Box<dyn Client>, settings: Settings) -> Result<Self> {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let count = client.device_count().or(settings.devices).unwrap_or_else(cores);
        let shape = settings.mesh.clone().map_or_else(|| MeshShape::unnamed([count]), Ok)?;
        let devices = client.devices(shape.size())?;
        let mesh = Mesh::with_shape(devices.iter().copied(), shape)?;
        let first_local = devices.iter().find(|device| device.process() == client.process());
        let device = Mesh::single(*first_local.unwrap_or(&devices[0]));
        let Settings { auto, debugging, .. } = settings;
        let spmd = settings.spmd || auto;
        let mesh_is_chosen = settings.mesh.is_some();
        let (metrics, residents, cache) = Default::default();
        let shared = Arc::new(Shared { client, settings, metrics, residents, cache });
        Ok(Self { shared, spmd, auto, device, mesh, mesh_is_chosen, debugging })
    }

    /// This thread's runtime. Until another is entered, it is the one that the environment
    /// describes, which starts on first use.
    pub fn current() -> Result<Self> {
        static DEFAULT: LazyLock<Result<Runtime>> =
            LazyLock::new(|| Runtime::start(Settings::from_env()?));
        CURRENT.with_borrow(Clone::clone).map_or_else(|| DEFAULT.clone(), Ok)
    }

    /// The [`current`](Self::current) runtime's switches, without starting a backend.
    pub fn current_debugging() -> Debugging {
        let of_environment = || Settings::environment().as_ref().ok().map(|s| s.debugging);
        let entered = CURRENT.with_borrow(|current| current.as_ref().map(|r| r.debugging));
        entered.or_else(of_environment).unwrap_or_default()
    }

    /// Makes this the thread's runtime until the guard is dropped.
    pub fn enter(&self) -> RuntimeGuard {
        RuntimeGuard(CURRENT.replace(Some(self.clone())), PhantomData)
    }

    /// Makes this the thread's runtime from now on.
    pub fn make_current(&self) {
        CURRENT.set(Some(self.clone()));
    }

    /// The same runtime with another default mesh, over which SPMD mode spreads tensors.
    #[must_use]
    pub fn with_mesh(&self, mesh: &Mesh) -> Self {
        Self { mesh: mesh.clone(), mesh_is_chosen: true, ..self.clone() }
    }

    /// The same runtime with another default device, which holds tensors outside SPMD mode.
    #[must_use]
    pub fn with_device(&self, device: Device) -> Self {
        Self { device: Mesh::single(device), ..self.clone() }
    }

    /// The same runtime with other debugging switches.
    #[must_use]
    pub fn with_debugging(&self, debugging: Debugging) -> Self {
        Self { debugging, ..self.clone() }
    }

    /// The backend.
    pub fn client(&self) -> &dyn Client {
        &*self.shared.client
    }

    /// What the runtime was started with.
    pub fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    /// The counters and timers of every handle to this runtime.
    pub fn metrics(&self) -> &Metrics {
        &self.shared.metrics
    }

    /// The first `count` devices, over all processes.
    pub fn devices(&self, count: usize) -> Result<Vec<Device>> {
        Ok(self.client().devices(count)?)
    }

    /// A mesh such as `data=2,tensor=4` over the first devices.
    pub fn mesh(&self, axes: &str) -> Result<Mesh> {
        let shape: MeshShape = axes.parse()?;
        Ok(Mesh::with_shape(self.devices(shape.size())?, shape)?)
    }

    /// The mesh that SPMD mode uses. Unless one is set, it is a line of all devices.
    pub fn default_mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// Where a tensor with no device of its own lives: on the default mesh in SPMD mode, and
    /// otherwise on the default device.
    pub fn home(&self) -> &Mesh {
        if self.spmd { &self.mesh } else { &self.device }
    }

    /// Whether a function that was captured under `other` would be captured alike under this.
    pub fn same_mode(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
            && self.auto == other.auto
            && self.home() == other.home()
    }

    /// Runs the compiler's passes and the backend's compiler, unless the result is cached.
    pub fn compile(&self, computation: Computation) -> Result<Arc<Executable>> {
        self.owns(&computation.mesh)?;
        let (executable, cached) =
            self.shared.cache.get_or_compile(computation, |computation| {
                let _span = tracing::info_span!("compile", nodes = computation.graph.nodes().len())
                    .entered();
                self.metrics().time(Metric::CompileTime, || Executable::new(self, computation))
            })?;
        self.metrics().count(if cached { Metric::CachedCompile } else { Metric::UncachedCompile });
        Ok(executable)
    }

    /// Launches a program. An input that is not in the placement that the program
    /// [wants](Executable::input_placements) is refused, so none is ever misread.
    pub fn run(&self, executable: &Executable, inputs: Vec<Array>) -> Result<Vec<Array>> {
        let _span = tracing::debug_span!("execute").entered();
        executable.check_inputs(&inputs)?;
        let kept = self.debugging.check.then(|| inputs.clone());
        let replicated = executable.computation().mesh.size() > 1;
        let metric = if replicated { Metric::ExecuteReplicatedTime } else { Metric::ExecuteTime };
        let outputs = self.metrics().time(metric, || executable.launch(self, inputs))?;
        if let Some(inputs) = kept {
            check::against_reference(self, executable.computation(), &inputs, &outputs)?;
        }
        Ok(outputs)
    }

    pub(crate) fn owns(&self, mesh: &Mesh) -> Result<()> {
        let placed = mesh.devices()[0].backend();
        let current = self.client().name();
        if placed == current { Ok(()) } else { Err(Error::OtherBackend { placed, current }) }
    }

    /// This process's devices in `mesh`, sorted, each with its position.
    pub(crate) fn local_devices(&self, mesh: &Mesh) -> Vec<(Device, usize)> {
        let all = mesh.devices().iter().copied().zip(0..);
        let mut local: Vec<_> =
            all.filter(|(device, _)| device.process() == self.client().process()).collect();
        local.sort_unstable();
        local
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Runtime({}, home {:?})", self.client().name(), self.home())
    }
}

impl Drop for RuntimeGuard {
    fn drop(&mut self) {
        CURRENT.set(self.0.take());
    }
}
