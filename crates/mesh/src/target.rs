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
            fast: Link { bandwidth: 10e9, latency: 5e-6 },
            slow: Link { bandwidth: 1e9, latency: 50e-6 },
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
            fast: Link { bandwidth: chip.links[0], latency: 5e-6 },
            slow: Link { bandwidth: chip.links[1], latency: 50e-6 },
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
    /// Bytes a second sent within an island, and between islands.
    links: [f64; 2],
}

impl Chip {
    /// A TPU takes six passes of bfloat16 for a product in full `f32`.
    const fn tpu(
        name: &'static str,
        rank: usize,
        memory: u64,
        flops: f64,
        memory_bandwidth: f64,
        links: [f64; 2],
    ) -> Self {
        Self {
            name,
            rank,
            memory,
            flops_f32: flops / 6.0,
            flops_bf16: flops,
            memory_bandwidth,
            links,
        }
    }

    const fn gpu(
        name: &'static str,
        memory: u64,
        flops: [f64; 2],
        memory_bandwidth: f64,
        links: [f64; 2],
    ) -> Self {
        Self {
            name,
            rank: 2,
            memory,
            flops_f32: flops[0],
            flops_bf16: flops[1],
            memory_bandwidth,
            links,
        }
    }
}

const CHIPS: [Chip; 6] = [
    Chip::tpu("tpu:v4", 3, 32_700_000_000, 275e12, 1.2e12, [90e9, 6.25e9]),
    Chip::tpu("tpu:v5e", 2, 16_900_000_000, 197e12, 0.81e12, [90e9, 3.125e9]),
    Chip::tpu("tpu:v5p", 3, 102_800_000_000, 459e12, 2.8e12, [180e9, 6.25e9]),
    Chip::tpu("tpu:v6e", 2, 33_500_000_000, 920e12, 1.6e12, [180e9, 3.125e9]),
    Chip::gpu("gpu:a100", 85_100_068_864, [19.5e12, 312e12], 2.039e12, [300e9, 25e9]),
    Chip::gpu("gpu:h100", 84_942_979_072, [66.9e12, 990e12], 3.352e12, [450e9, 50e9]),
];
