//! Counters and timers.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

macro_rules! metrics {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Something that a runtime counts, under PyTorch/XLA's name where it has one. Those that
        /// end in `Time` are timed too.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Metric { $($(#[$doc])* $name,)* }

        impl Metric {
            /// Every metric.
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

metrics! {
    /// The compiler's passes and the backend's compiler ran.
    CompileTime,
    /// A program was launched on one device.
    ExecuteTime,
    /// A program was launched on several devices.
    ExecuteReplicatedTime,
    /// A shard went from the host to a device.
    TransferToDeviceTime,
    /// A shard went from a device to the host.
    TransferFromDeviceTime,
    /// A shard went from one device to another.
    TransferBetweenDevicesTime,
    /// A program had to be compiled.
    UncachedCompile,
    /// A program was found in memory.
    CachedCompile,
    /// The backend's executable was found on disk.
    PersistentCacheHit,
    /// The backend's executable was not on disk, or was damaged.
    PersistentCacheMiss,
    /// A compiled function was captured.
    Traces,
    /// A compiled function read a value, and so runs lazily.
    GraphBreaks,
    /// A compiled function compared its inputs' layouts with those of its variants.
    InputShardingChecks,
    /// An input was resharded because its layout changed after the recheck threshold.
    InputReshards,
}

/// A runtime's counters and timers. It prints as a report.
#[derive(Debug, Default)]
pub struct Metrics {
    counts: [AtomicU64; Metric::ALL.len()],
    nanoseconds: [AtomicU64; Metric::ALL.len()],
}

impl Metrics {
    /// How often `metric` has happened.
    pub fn get(&self, metric: Metric) -> u64 {
        self.counts[metric as usize].load(Relaxed)
    }

    /// The time that a timed `metric` has taken in all.
    pub fn total_time(&self, metric: Metric) -> Duration {
        Duration::from_nanos(self.nanoseconds[metric as usize].load(Relaxed))
    }

    /// Counts one `metric`.
    pub fn count(&self, metric: Metric) {
        self.counts[metric as usize].fetch_add(1, Relaxed);
    }

    /// Sets everything back to zero.
    pub fn clear(&self) {
        self.counts.iter().chain(&self.nanoseconds).for_each(|value| value.store(0, Relaxed));
    }

    pub(crate) fn time<T>(&self, metric: Metric, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        self.nanoseconds[metric as usize].fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        self.count(metric);
        result
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for &metric in Metric::ALL.iter().filter(|&&metric| self.get(metric) > 0) {
            write!(f, "{:<28}{:>9}", format!("{metric:?}"), self.get(metric))?;
            match self.total_time(metric) {
                Duration::ZERO => writeln!(f)?,
                total => writeln!(f, "{total:>12.2?}")?,
            }
        }
        Ok(())
    }
}
