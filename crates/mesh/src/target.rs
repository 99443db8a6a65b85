//! Hardware as the cost model sees it.

use std::str::FromStr;

use crate::{Axis, Error, MAX_DEVICES, MeshShape, Result, suggest};

/// How fast a device exchanges data with its peers along an axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// Bytes a second that one device sends.
    pub bandwidth: f64,
    /// Seconds that a collective takes however small it is.
    pub latency: f64,
}

/// The seconds that a collective is assumed to take at least, within an island and between islands.
const FAST_LATENCY: f64 = 5e-6;
const SLOW_LATENCY: f64 = 50e-6;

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
            flops_f32: 170e9,
            flops_bf16: 170e9,
            memory_bandwidth: 25e9,
            island: usize::MAX,
            fast: Link { bandwidth: 10e9, latency: FAST_LATENCY },
            slow: Link { bandwidth: 1e9, latency: SLOW_LATENCY },
        }
    }

    /// The slowest link that a collective along `axes` crosses.
    pub fn link(&self, axes: &[Axis]) -> Link {
        if axes.iter().all(|axis| axis.period() <= self.island) { self.fast } else { self.slow }
    }

    /// The backend that runs on this hardware.
    pub fn backend(&self) -> &str {
        self.name.split(':').next().unwrap_or_default()
    }

    /// The same named axes, with those that carry the most `traffic` last. Backends list their
    /// devices island by island and neighbours together, so those axes get the fastest links, and
    /// only the quietest cross between islands.
    pub fn arrange(&self, shape: &MeshShape, traffic: impl Fn(&str) -> f64) -> Result<MeshShape> {
        if !shape.is_named() || self.island == usize::MAX {
            return Ok(shape.clone());
        }
        let mut axes = shape.axes().to_vec();
        axes.sort_by(|a, b| traffic(&a.0).total_cmp(&traffic(&b.0)));
        MeshShape::new(axes)
    }
}

/// Reads `cpu`, `gpu:CARD:HOSTSxDEVICES`, `tpu:CHIP:TOPOLOGY` or `tpu:CHIP:TOPOLOGY:SLICES`.
///
/// ```
/// let target: meshloom_mesh::Target = "tpu:v5e:4x4:2".parse()?;
/// assert_eq!((target.devices, target.island), (Some(32), 16));
/// assert!("gpu:h100:8".parse::<meshloom_mesh::Target>().is_err());
/// # Ok::<(), meshloom_mesh::Error>(())
/// ```
impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wrong = |cause: String| Error::Target { text: text.into(), cause };
        let parts: Vec<_> = text.split(':').collect();
        let (kind, chip, grid, slices) = match parts[..] {
            ["cpu"] => return Ok(Self::cpu()),
            [kind, chip, grid] => (kind, chip, grid, "1"),
            ["tpu", chip, grid, slices] => ("tpu", chip, grid, slices),
            _ => return Err(wrong("write it like `cpu`, `tpu:v5e:8x8` or `gpu:h100:2x8`".into())),
        };
        let name = format!("{kind}:{chip}");
        let Some(chip) = CHIPS.iter().find(|chip| chip.name == name) else {
            let names = CHIPS.map(|chip| chip.name);
            return Err(wrong(format!(
                "`{name}` is none of {}{}",
                names.join(", "),
                suggest(&name, names)
            )));
        };
        let count = |text: &str| text.parse().ok().filter(|&count: &usize| count > 0);
        let sizes = grid.split('x').chain([slices]).map(count).collect::<Option<Vec<_>>>();
        let Some(sizes) = sizes.filter(|sizes| sizes.len() == chip.rank + 1) else {
            let example = ["2", "2x4", "2x2x4"][chip.rank - 1];
            return Err(wrong(format!(
                "`{name}` takes {} positive sizes, like `{example}`",
                chip.rank
            )));
        };
        let devices = sizes.iter().fold(1, |total: usize, &size| total.saturating_mul(size));
        if devices > MAX_DEVICES {
            return Err(Error::TooManyDevices);
        }
        Ok(Self {
            name: text.into(),
            devices: Some(devices),
            memory: Some(chip.memory),
            flops_f32: chip.flops_f32,
            flops_bf16: chip.flops_bf16,
            memory_bandwidth: chip.memory_bandwidth,
            island: if kind == "gpu" { sizes[1] } else { devices / sizes[chip.rank] },
            fast: Link { bandwidth: chip.fast_bandwidth, latency: FAST_LATENCY },
            slow: Link { bandwidth: chip.slow_bandwidth, latency: SLOW_LATENCY },
        })
    }
}

/// One device's figures. `docs/backends.md` gives their sources.
struct Chip {
    name: &'static str,
    /// How many sizes its topology has.
    rank: usize,
    memory: u64,
    flops_f32: f64,
    flops_bf16: f64,
    memory_bandwidth: f64,
    /// Bytes a second sent within an island.
    fast_bandwidth: f64,
    /// Bytes a second sent between islands.
    slow_bandwidth: f64,
}

/// A TPU takes so many passes of bfloat16 for a product in full `f32`.
const TPU_F32_PASSES: f64 = 6.0;

const CHIPS: [Chip; 6] = [
    Chip {
        name: "tpu:v4",
        rank: 3,
        memory: 32_700_000_000,
        flops_f32: 275e12 / TPU_F32_PASSES,
        flops_bf16: 275e12,
        memory_bandwidth: 1.2e12,
        fast_bandwidth: 90e9,
        slow_bandwidth: 6.25e9,
    },
    Chip {
        name: "tpu:v5e",
        rank: 2,
        memory: 16_900_000_000,
        flops_f32: 197e12 / TPU_F32_PASSES,
        flops_bf16: 197e12,
        memory_bandwidth: 0.81e12,
        fast_bandwidth: 90e9,
        slow_bandwidth: 3.125e9,
    },
    Chip {
        name: "tpu:v5p",
        rank: 3,
        memory: 102_800_000_000,
        flops_f32: 459e12 / TPU_F32_PASSES,
        flops_bf16: 459e12,
        memory_bandwidth: 2.8e12,
        fast_bandwidth: 180e9,
        slow_bandwidth: 6.25e9,
    },
    Chip {
        name: "tpu:v6e",
        rank: 2,
        memory: 33_500_000_000,
        flops_f32: 920e12 / TPU_F32_PASSES,
        flops_bf16: 920e12,
        memory_bandwidth: 1.6e12,
        fast_bandwidth: 180e9,
        slow_bandwidth: 3.125e9,
    },
    Chip {
        name: "gpu:a100",
        rank: 2,
        memory: 85_100_068_864,
        flops_f32: 19.5e12,
        flops_bf16: 312e12,
        memory_bandwidth: 2.039e12,
        fast_bandwidth: 300e9,
        slow_bandwidth: 25e9,
    },
    Chip {
        name: "gpu:h100",
        rank: 2,
        memory: 84_942_979_072,
        flops_f32: 66.9e12,
        flops_bf16: 990e12,
        memory_bandwidth: 3.352e12,
        fast_bandwidth: 450e9,
        slow_bandwidth: 50e9,
    },
];
