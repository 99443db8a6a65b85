//! The signals that ask a run to save and stop.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::flag;

/// A flag that SIGINT, SIGTERM, SIGUSR1 and SIGHUP set.
///
/// Only a second SIGINT or SIGTERM ends the process at once. The others must not count: a closing
/// terminal sends SIGHUP twice, and Slurm follows its SIGUSR1 with a SIGTERM.
pub(crate) fn stop_flag() -> Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_shutdown(signal, 1, interrupted.clone())?;
        flag::register(signal, interrupted.clone())?;
        flag::register(signal, stop.clone())?;
    }
    flag::register(SIGUSR1, stop.clone())?;
    // `nohup` has the signal ignored so that the run goes on, which a handler would undo.
    if is_ignored(SIGHUP) == Some(false) {
        flag::register(SIGHUP, stop.clone())?;
    }
    Ok(stop)
}

/// Whether this process ignores `signal`, where the system tells.
fn is_ignored(signal: i32) -> Option<bool> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    let ignored = u128::from_str_radix(mask.trim(), 16).ok()?;
    Some(ignored & (1 << (signal - 1)) != 0)
}
