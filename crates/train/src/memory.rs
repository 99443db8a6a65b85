//! How much memory there is, and how much a run takes.

use std::collections::BTreeMap;
use std::fs::read_to_string;

use meshloom_runtime::{Executable, Runtime};
use meshloom_tensor::Tensor;

use crate::{Error, Result};

/// Refuses a step that cannot fit. Devices without memory of their own share the host's.
pub fn check_memory(runtime: &Runtime, step: &Executable) -> Result<()> {
    let devices = step.computation().mesh.devices().iter();
    let sharers =
        devices.filter(|device| device.process() == runtime.client().process()).count() as u64;
    let (needed, available) = match runtime.client().target().memory {
        Some(own) => (step.peak_bytes_per_device(), Some(own)),
        None => (step.peak_bytes_per_device().saturating_mul(sharers), available()),
    };
    match available {
        Some(available) if needed > available => Err(Error::OutOfMemory { needed, available }),
        _ => Ok(()),
    }
}

/// The most bytes of `tensors`, padding included, that one device holds.
pub(crate) fn bytes_per_device(tensors: &[&Tensor]) -> usize {
    let mut held = BTreeMap::new();
    for (ty, placement) in
        tensors.iter().filter_map(|tensor| Some((tensor.ty(), tensor.placement()?)))
    {
        let bytes = ty.with_shape(placement.sharding().padded_shape(&ty.shape)).bytes();
        placement
            .mesh()
            .devices()
            .iter()
            .for_each(|&device| *held.entry(device).or_insert(0) += bytes);
    }
    held.into_values().max().unwrap_or(0)
}

/// The most memory that this process has had resident, where the system tells.
pub(crate) fn peak_resident() -> Option<u64> {
    kibibytes("/proc/self/status", "VmHWM:")
}

fn available() -> Option<u64> {
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limits =
        limits.into_iter().filter_map(|path| read_to_string(path).ok()?.trim().parse().ok());
    limits.chain(kibibytes("/proc/meminfo", "MemAvailable:")).min()
}

fn kibibytes(path: &str, label: &str) -> Option<u64> {
    let text = read_to_string(path).ok()?;
    Some(text.split_once(label)?.1.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
