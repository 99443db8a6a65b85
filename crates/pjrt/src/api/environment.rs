//! The environment in which plugins are loaded.

use std::path::Path;

/// Whether this machine has a TPU, going by its PCI devices alone.
pub fn has_tpu() -> bool {
    const GOOGLE: &str = "0x1ae0";
    // Google's network cards and disks share the vendor, so the chips are listed.
    const CHIPS: [&str; 7] = ["0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"];
    let read = |device: &Path, name| std::fs::read_to_string(device.join(name)).unwrap_or_default();
    let mut devices = std::fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten();
    devices.any(|device| {
        read(&device.path(), "vendor").trim() == GOOGLE
            && CHIPS.contains(&read(&device.path(), "device").trim())
    })
}

/// Sets the variables that plugins read, which have no other way in.
///
/// Unless told about its host, libtpu asks a cloud metadata server. Any path may turn out to be
/// libtpu, so on a machine without a TPU every plugin is loaded with those answers given.
pub(super) fn prepare() {
    let is_unset = |(name, _): &(&str, _)| std::env::var_os(name).is_none();
    let quiet = [("TF_CPP_MIN_LOG_LEVEL", Some("2"))].into_iter().filter(is_unset);
    let offline = [
        ("TPU_SKIP_MDS_QUERY", Some("1")),
        ("TPU_WORKER_HOSTNAMES", Some("localhost")),
        ("TPU_WORKER_ID", Some("0")),
        ("TPU_ACCELERATOR_TYPE", Some("v5litepod-4")),
        ("ENABLE_RUNTIME_UPTIME_TELEMETRY", None),
        ("ALLOW_MULTIPLE_LIBTPU_LOAD", Some("1")),
        ("TPU_LOG_DIR", Some("disabled")),
    ];
    let on_tpu_host = has_tpu();
    for (name, value) in quiet.chain(offline.into_iter().filter(|_| !on_tpu_host)) {
        if std::env::var(name).ok().as_deref() == value {
            continue;
        }
        // SAFETY: Rust's own readers take a lock. That leaves C code on other threads, which
        // `Plugin::load` rules out in its documentation; later loads find nothing to change.
        unsafe {
            match value {
                Some(value) => std::env::set_var(name, value),
                None => std::env::remove_var(name),
            }
        }
    }
}
