//! Ctrl-C, and the other signals that ask the benchmark to end.
//!
//! The timed programs have process groups of their own, which the terminal does not signal. So the
//! benchmark must outlive the signal for long enough to kill them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

pub(super) struct Interrupt {
    /// While this is set, a signal ends the process at once, as usual.
    is_idle: Arc<AtomicBool>,
    received: Arc<AtomicBool>,
}

impl Interrupt {
    pub(super) fn listen() -> Result<Self> {
        let interrupt = Self { is_idle: Arc::new(true.into()), received: Arc::default() };
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, interrupt.is_idle.clone())?;
            flag::register(signal, interrupt.received.clone())?;
        }
        Ok(interrupt)
    }

    /// While `work` runs, a signal only sets the flag that it is given.
    pub(super) fn defer<T>(&self, work: impl FnOnce(&AtomicBool) -> T) -> T {
        self.is_idle.store(false, Ordering::SeqCst);
        let result = work(&self.received);
        self.is_idle.store(true, Ordering::SeqCst);
        result
    }

    pub(super) fn is_received(&self) -> bool {
        self.received.load(Ordering::SeqCst)
    }
}
