//! SPMD mode, which decides only where tensors without a device of their own live.

use std::sync::{Mutex, PoisonError, Weak};

use meshloom_mesh::Mesh;

use crate::{Result, Runtime, RuntimeGuard};

/// How to enter SPMD mode.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SpmdOptions {
    auto: bool,
    replicate_existing_tensors: bool,
    mesh: Option<Mesh>,
}

impl SpmdOptions {
    /// Plain SPMD mode over the runtime's default mesh.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets the compiler search for the layout of every tensor that is not marked.
    #[must_use]
    pub fn auto(self) -> Self {
        Self { auto: true, ..self }
    }

    /// Copies the runtime's live single-device tensors to all devices of the default mesh.
    #[must_use]
    pub fn replicate_existing_tensors(self) -> Self {
        Self { replicate_existing_tensors: true, ..self }
    }

    /// Sets the default mesh.
    #[must_use]
    pub fn mesh(self, mesh: &Mesh) -> Self {
        Self { mesh: Some(mesh.clone()), ..self }
    }
}

/// Puts this thread in SPMD mode. No tensor moves unless the options say so.
pub fn use_spmd(options: SpmdOptions) -> Result<()> {
    Runtime::current()?.with_spmd(options)?.make_current();
    Ok(())
}

/// Takes this thread out of SPMD mode. No tensor moves.
pub fn disable_spmd() -> Result<()> {
    Runtime::current()?.without_spmd().make_current();
    Ok(())
}

/// Whether this thread is in SPMD mode.
pub fn is_spmd() -> bool {
    Runtime::current().is_ok_and(|runtime| runtime.is_spmd())
}

/// Puts this thread in SPMD mode until the guard is dropped.
pub fn spmd_scope(options: SpmdOptions) -> Result<RuntimeGuard> {
    Ok(Runtime::current()?.with_spmd(options)?.enter())
}

impl Runtime {
    /// The same runtime in SPMD mode.
    pub fn with_spmd(&self, options: SpmdOptions) -> Result<Self> {
        let mut runtime = options.mesh.map_or_else(|| self.clone(), |mesh| self.with_mesh(&mesh));
        (runtime.spmd, runtime.auto) = (true, options.auto || self.settings().auto);
        if options.replicate_existing_tensors {
            let listed =
                self.shared.residents.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
            for resident in listed.iter().filter_map(Weak::upgrade) {
                resident.replicate(runtime.default_mesh())?;
            }
        }
        Ok(runtime)
    }

    /// The same runtime outside SPMD mode.
    #[must_use]
    pub fn without_spmd(&self) -> Self {
        let mut runtime = self.clone();
        (runtime.spmd, runtime.auto) = (false, false);
        runtime
    }

    /// Whether this handle is in SPMD mode.
    pub fn is_spmd(&self) -> bool {
        self.spmd
    }

    /// Whether this handle leaves unmarked tensors to auto-sharding.
    pub fn is_auto(&self) -> bool {
        self.auto
    }

    /// Whether auto-sharding may choose the mesh's shape too, because nobody has set one.
    pub fn is_auto_mesh(&self) -> bool {
        self.auto && !self.mesh_is_chosen
    }
}

/// A front end's tensor, as [`SpmdOptions::replicate_existing_tensors`] sees it.
///
/// An [`Array`](crate::Array) never changes, so the runtime cannot move one itself. A front end that
/// wants its tensors to follow that option [registers](crate::Array::register) whatever holds
/// their arrays. The runtime keeps only a weak reference.
pub trait Resident: Send + Sync {
    /// Replaces the array by a copy on every device of `mesh`.
    fn replicate(&self, mesh: &Mesh) -> Result<()>;
}

#[derive(Default)]
pub(crate) struct Residents(Mutex<Vec<Weak<dyn Resident>>>);

impl Residents {
    pub(crate) fn add(&self, resident: Weak<dyn Resident>) {
        let mut list = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if list.len() == list.capacity() {
            list.retain(|resident| resident.strong_count() > 0);
            // As much room again keeps the sweeps to a constant cost an entry.
            let live = list.len();
            list.reserve(live);
        }
        list.push(resident);
    }
}
