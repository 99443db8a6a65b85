//! The `cpu` backend: fused loops and tuned kernels, on devices that are groups of threads.
//!
//! ```
//! use meshloom_backend::{Client, Program};
//! use meshloom_backend_cpu::Cpu;
//! use meshloom_ir::{Builder, DType, Literal, Type};
//!
//! let mut b = Builder::new();
//! let x = b.input(Type::new(DType::F32, [2]));
//! let square = b.mul(x, x);
//! let total = b.sum(square, &[0]);
//!
//! let cpu = Cpu::new();
//! let devices = cpu.devices(1)?;
//! let executable = cpu.compile(&Program::new(b.finish([total])?, devices.clone()))?;
//! let input = cpu.put(devices[0], &Literal::new([2], &[3f32, 4.])?)?;
//! let outputs = executable.run(vec![vec![input]])?;
//! assert_eq!(cpu.get(&outputs[0][0])?.to_f64s(), [25.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Each task of a run is a `tracing` span with the target `meshloom::device`, at the trace level,
//! with the fields `device` and `op`.

#![allow(unsafe_code)]

mod client;
mod compile;
mod executable;
mod network;
mod order;
mod plan;
mod pool;
mod run;
#[cfg(test)]
mod tests;
mod threads;
mod view;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use client::Cpu;
use meshloom_backend::{Backend, Client, ClientOptions, Result, inventory};

const NAME: &str = "cpu";

inventory::submit!(Backend::new(NAME, |_| Ok(()), start));

fn start(options: &ClientOptions) -> Result<Box<dyn Client>> {
    Ok(Box::new(match &options.communicator {
        Some(communicator) => Cpu::new().joined(communicator.clone()),
        None => Cpu::new(),
    }))
}

/// Locks a mutex whose data stays valid if a holder panics, as all in this crate do.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
