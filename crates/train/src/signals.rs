//! The signals that ask a run to save and stop.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::flag;

use crate::{Error, Result};

/// While one of these exists, SIGINT, SIGTERM, SIGUSR1 and SIGHUP only raise a flag. Once the last
/// is dropped, they end the process again.
///
/// Only a second SIGINT or SIGTERM ends the process at once. The others must not count: a closing
/// terminal sends SIGHUP twice, and Slurm follows its SIGUSR1 with a SIGTERM.
#[derive(Debug)]
pub struct StopSignals(());

/// Handlers cannot be removed, so they are installed once and these flags steer them.
#[derive(Default)]
struct Handlers {
    /// No `StopSignals` exists.
    idle: Arc<AtomicBool>,
    /// A SIGINT or a SIGTERM has come.
    interrupted: Arc<AtomicBool>,
    /// Any of the signals has come.
    received: Arc<AtomicBool>,
    /// How many `StopSignals` exist, once the handlers are installed.
    listeners: Mutex<Option<usize>>,
}

static HANDLERS: LazyLock<Handlers> = LazyLock::new(Handlers::default);

impl StopSignals {
    /// Starts to listen.
    pub fn listen() -> Result<Self> {
        let mut listeners = HANDLERS.listeners.lock().unwrap_or_else(PoisonError::into_inner);
        if listeners.is_none() {
            let failed = |error| Error::Setting(format!("cannot listen for signals: {error}"));
            HANDLERS.install().map_err(failed)?;
        }
        *listeners.get_or_insert(0) += 1;
        HANDLERS.idle.store(false, Ordering::SeqCst);
        Ok(Self(()))
    }

    /// Whether this process has had one of the signals. Pass it to
    /// [`Trainer::any_process`](crate::Trainer::any_process), so that all stop after the same step.
    pub fn received(&self) -> bool {
        HANDLERS.received.load(Ordering::SeqCst)
    }
}

impl Drop for StopSignals {
    fn drop(&mut self) {
        let mut listeners = HANDLERS.listeners.lock().unwrap_or_else(PoisonError::into_inner);
        *listeners = listeners.map(|count| count - 1);
        if *listeners == Some(0) {
            HANDLERS.idle.store(true, Ordering::SeqCst);
            HANDLERS.interrupted.store(false, Ordering::SeqCst);
            HANDLERS.received.store(false, Ordering::SeqCst);
        }
    }
}

impl Handlers {
    /// A signal's actions run in the order in which they are registered.
    fn install(&self) -> io::Result<()> {
        let mut signals = vec![SIGINT, SIGTERM, SIGUSR1];
        // `nohup` has the signal ignored so that the run goes on, which a handler would undo.
        if is_ignored(SIGHUP) == Some(false) {
            signals.push(SIGHUP);
        }
        for signal in signals {
            flag::register_conditional_default(signal, self.idle.clone())?;
            if matches!(signal, SIGINT | SIGTERM) {
                flag::register_conditional_shutdown(signal, 1, self.interrupted.clone())?;
                flag::register(signal, self.interrupted.clone())?;
            }
            flag::register(signal, self.received.clone())?;
        }
        Ok(())
    }
}

/// Whether this process ignores `signal`, where the system tells.
fn is_ignored(signal: i32) -> Option<bool> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    let ignored = u128::from_str_radix(mask.trim(), 16).ok()?;
    Some(ignored & (1 << (signal - 1)) != 0)
}
