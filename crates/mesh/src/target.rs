//! Hardware as the cost model sees it.

use crate::Axis;

/// How fast a device exchanges data with its peers along an axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// Bytes a second that one device sends.
    pub bandwidth: f64,
    /// Seconds that a collective takes however small it is.
    pub latency: f64,
}

/// The figures of one kind of device and its network.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Target {
    /// The name, as `--target` spells it.
    pub name: String,
    /// The number of devices, if the hardware fixes it.
    pub devices: Option<usize>,
    /// Bytes of memory on a device, if known.
    pub memory: Option<u64>,
    /// FLOP/s of a device's contractions on f32 operands.
    pub flops_f32: f64,
    /// FLOP/s of a device's contractions on 16-bit operands.
    pub flops_bf16: f64,
    /// Bytes a second between a device and its memory.
    pub memory_bandwidth: f64,
    /// How many consecutive devices share the fast links: a host, or a slice.
    pub island: usize,
    /// The links within an island.
    pub fast: Link,
    /// The links between islands.
    pub slow: Link,
}

impl Target {
    /// CPU devices of one core each, in one process.
    pub fn cpu() -> Self {
        Self {
            name: "cpu".into(),
            devices: None,
            memory: None,
            flops_f32: 100e9,
            flops_bf16: 100e9,
            memory_bandwidth: 25e9,
            island: usize::MAX,
            fast: Link { bandwidth: 6e9, latency: 5e-6 },
            slow: Link { bandwidth: 1e9, latency: 50e-6 },
        }
    }

    /// The slowest link that a collective along `axes` crosses.
    pub fn link(&self, axes: &[Axis]) -> Link {
        if axes.iter().all(|axis| axis.period() <= self.island) { self.fast } else { self.slow }
    }
}
