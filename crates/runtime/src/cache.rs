//! The executables in memory.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use hashbrown::HashMap;

use crate::{Computation, Executable, Result};

/// Past so many executables, the one that was used longest ago is dropped.
const CAPACITY: usize = 256;

/// Threads that ask for one computation at once wait for a single compilation.
type Slot = Arc<OnceLock<Result<Arc<Executable>>>>;

#[derive(Default)]
pub(crate) struct Cache(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    /// Each slot, and the `clock` when it was last used.
    slots: HashMap<Arc<Computation>, (Slot, u64)>,
    clock: u64,
}

impl Cache {
    /// The executable, and whether it was already there.
    pub(crate) fn get_or_compile(
        &self,
        computation: Computation,
        compile: impl FnOnce(Arc<Computation>) -> Result<Executable>,
    ) -> Result<(Arc<Executable>, bool)> {
        let computation = Arc::new(computation);
        let mut cached = true;
        let slot = self.lock().slot(computation.clone());
        let result = slot.get_or_init(|| {
            cached = false;
            compile(computation.clone()).map(Arc::new)
        });
        if result.is_err() {
            self.lock().slots.remove(&computation);
        }
        Ok((result.clone()?, cached))
    }

    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Entries {
    fn slot(&mut self, computation: Arc<Computation>) -> Slot {
        self.clock += 1;
        let (slot, used) = self.slots.entry(computation).or_default();
        *used = self.clock;
        let slot = slot.clone();
        if self.slots.len() > CAPACITY {
            let oldest = self.slots.values().map(|&(_, used)| used).min();
            self.slots.retain(|_, (_, used)| Some(*used) != oldest);
        }
        slot
    }
}
