//! `meshloom backends`.

use std::path::PathBuf;

use anyhow::Result;
use meshloom::backend::{ClientOptions, backends};
use serde_json::{Value, json};

use crate::exit::print;

/// List the backends, and what each one lacks on this machine
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The PJRT plugin to look for
    #[arg(long, value_name = "FILE")]
    plugin: Option<PathBuf>,
}

pub(crate) fn run(args: &Args, json: bool) -> Result<()> {
    let mut options = ClientOptions::default();
    options.plugin.clone_from(&args.plugin);
    let probed =
        backends().into_iter().map(|backend| (backend.name(), backend.probe(&options).err()));
    if json {
        let entry = |(name, reason): (_, Option<_>)| json!({ "name": name, "available": reason.is_none(), "reason": reason });
        return print(probed.map(entry).collect::<Value>());
    }
    probed.into_iter().try_for_each(|(name, reason)| match reason {
        None => print(format!("{name:<10} available")),
        Some(reason) => print(format!("{name:<10} not available: {reason}")),
    })
}
