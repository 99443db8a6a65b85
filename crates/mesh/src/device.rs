//! The name of one device.

use std::fmt;

/// One device of a backend. It is only a name: the backend owns the hardware.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Device {
    id: usize,
    process: usize,
    backend: &'static str,
}

impl Device {
    /// Device `id` of `backend`, in the first process. Ids count across all processes.
    pub fn new(backend: &'static str, id: usize) -> Self {
        Self { id, process: 0, backend }
    }

    /// The same device, driven by `process`.
    #[must_use]
    pub fn in_process(self, process: usize) -> Self {
        Self { process, ..self }
    }

    /// The device's number among all of its backend's.
    pub fn id(self) -> usize {
        self.id
    }

    /// The index of the process that drives the device.
    pub fn process(self) -> usize {
        self.process
    }

    /// The name of the device's backend.
    pub fn backend(self) -> &'static str {
        self.backend
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.backend, self.id)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
