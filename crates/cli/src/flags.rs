//! Flags that several subcommands share.

use anyhow::{Result, ensure};
use meshloom_mesh::{Device, Mesh, MeshShape};

/// The mesh and the order of its devices.
#[derive(clap::Args)]
pub(crate) struct MeshFlags {
    /// The mesh's axes, as in `x=2,y=4`, or `2,4` without names
    #[arg(long, value_name = "AXES")]
    pub(crate) mesh: Option<MeshShape>,
    /// The devices that fill the mesh row-major, as in `2,0,3,1`
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    pub(crate) device_ids: Option<Vec<usize>>,
}

impl MeshFlags {
    /// Fills `shape` from `devices`, which are listed by id, in the order that the flags ask for.
    pub(crate) fn arrange(&self, shape: &MeshShape, devices: &[Device]) -> Result<Mesh> {
        let size = shape.size();
        ensure!(devices.len() >= size, "`{shape}` needs {size} devices, not {}", devices.len());
        let ids = self.device_ids.clone().unwrap_or_else(|| (0..size).collect());
        for id in &ids {
            ensure!(*id < size, "--device-ids has {id}, but the devices are 0 to {}", size - 1);
        }
        Ok(Mesh::with_shape(ids.into_iter().map(|id| devices[id]), shape.clone())?)
    }

    /// A mesh of `shape` whose devices are only named, for commands that run nothing.
    pub(crate) fn imagine(&self, shape: &MeshShape, backend: &'static str) -> Result<Mesh> {
        let devices: Vec<_> = (0..shape.size()).map(|id| Device::new(backend, id)).collect();
        self.arrange(shape, &devices)
    }
}
