//! A sharding on actual devices, interned so that comparing two is comparing numbers.

use std::collections::HashMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use meshloom_mesh::{Axes, Device, Mesh};

use crate::{Sharding, Spec};

/// Which device holds which shard. Cloning and comparing are cheap.
///
/// Two placements are equal when every device holds the same shard in both, whatever the names
/// and shapes of their meshes. Equal placements may list replicas in different orders, so match
/// their shards by device and not by position.
#[derive(Clone)]
pub struct Placement {
    id: u32,
    layout: Arc<MeshSharding>,
}

struct MeshSharding {
    mesh: Mesh,
    sharding: Sharding,
}

/// What equal placements have in common, whatever their meshes.
#[derive(PartialEq, Eq, Hash)]
struct Canonical {
    /// The number of parts of each dimension, and then of the partial sum.
    part_counts: Vec<usize>,
    /// Each device with the index of its part, sorted by device.
    parts: Vec<(Device, usize)>,
}

impl Canonical {
    fn of(mesh: &Mesh, sharding: &Sharding) -> Self {
        let splits = || sharding.dims.iter().chain([&sharding.pending]);
        let mut parts = Vec::with_capacity(mesh.size());
        for (position, &device) in mesh.devices().iter().enumerate() {
            parts.push((device, part_index(splits(), position)));
        }
        parts.sort_unstable();
        Self { part_counts: splits().map(Axes::size).collect(), parts }
    }
}

/// The row-major index, in the grid of parts that `splits` make, of the device at `position`.
fn part_index<'a>(splits: impl Iterator<Item = &'a Axes>, position: usize) -> usize {
    splits.fold(0, |index, axes| index * axes.size() + axes.index(position))
}

impl Placement {
    /// `sharding` on the devices of `mesh`.
    pub fn new(mesh: &Mesh, sharding: Sharding) -> Self {
        static IDS: LazyLock<Mutex<HashMap<Canonical, u32>>> = LazyLock::new(Mutex::default);
        let canonical = Canonical::of(mesh, &sharding);
        let mut ids = IDS.lock().unwrap_or_else(PoisonError::into_inner);
        let next = ids.len() as u32;
        let id = *ids.entry(canonical).or_insert(next);
        Self { id, layout: Arc::new(MeshSharding { mesh: mesh.clone(), sharding }) }
    }

    /// A whole copy of a tensor of `rank` dimensions on every device of `mesh`.
    pub fn replicated(mesh: &Mesh, rank: usize) -> Self {
        Self::new(mesh, Sharding::replicated(rank))
    }

    /// The number that equal placements share within this process.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// The mesh that the placement was made with.
    pub fn mesh(&self) -> &Mesh {
        &self.layout.mesh
    }

    /// The sharding on [`mesh`](Self::mesh).
    pub fn sharding(&self) -> &Sharding {
        &self.layout.sharding
    }

    /// The splits, by the names of the mesh's axes.
    pub fn spec(&self) -> Spec {
        Spec::describe(self.sharding(), self.mesh())
    }

    /// The sharding that gives this very placement on another arrangement of the same devices.
    pub fn on(&self, mesh: &Mesh) -> Option<Sharding> {
        if mesh.devices() == self.mesh().devices() {
            return Some(self.sharding().clone());
        }
        // XLA's form lists each device's shard without naming any axis.
        let rank = self.sharding().dims.len();
        let sharding = crate::XlaSharding::from(self).resolve(mesh, rank).ok()?.closed();
        (Self::new(mesh, sharding.clone()) == *self).then_some(sharding)
    }

    /// The devices that hold each shard, sorted, with the shards in row-major order.
    pub(crate) fn holders(&self) -> Vec<Vec<Device>> {
        let dims = &self.sharding().dims;
        let mut holders = vec![Vec::new(); dims.iter().map(|axes| axes.size()).product()];
        for (position, &device) in self.mesh().devices().iter().enumerate() {
            holders[part_index(dims.iter(), position)].push(device);
        }
        for replicas in &mut holders {
            replicas.sort_unstable();
        }
        holders
    }
}

impl PartialEq for Placement {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Placement {}

impl Hash for Placement {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mesh = self.mesh();
        let pending = &self.sharding().pending;
        if let [device] = mesh.devices() {
            return write!(f, "{device}");
        }
        write!(f, "{} on mesh {mesh}", self.spec())?;
        let ids: Vec<_> = mesh.devices().iter().map(|device| device.id()).collect();
        if !ids.iter().copied().eq(0..ids.len()) {
            write!(f, " of devices {ids:?}")?;
        }
        if !pending.is_empty() {
            write!(f, ", to be summed over {}", mesh.axis_names(pending).join(","))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(ids: [usize; 4], mesh: &str, spec: &str) -> Placement {
        let devices = ids.map(|id| Device::new("cpu", id));
        let mesh = Mesh::with_shape(devices, mesh.parse().unwrap()).unwrap();
        Placement::new(&mesh, spec.parse::<Spec>().unwrap().resolve(&mesh, 2).unwrap().closed())
    }

    #[test]
    fn placements_are_equal_when_each_device_holds_the_same() {
        let plain = [0, 1, 2, 3];
        let mixed = [2, 0, 3, 1];
        assert_eq!(placed(plain, "x=4,y=1", "(_,y)"), placed(mixed, "2,2", "(_,_)"));
        assert_eq!(placed(plain, "x=4", "(x,_)"), placed(plain, "a=2,b=2", "((a,b),_)"));
        assert_ne!(placed(plain, "x=4", "(x,_)"), placed(mixed, "x=4", "(x,_)"));
        assert_ne!(placed(plain, "a=2,b=2", "(a,b)"), placed(plain, "a=2,b=2", "(b,a)"));
    }

    #[test]
    fn a_placement_carries_over_to_a_transposed_mesh_only() {
        let rows = placed([0, 1, 2, 3], "a=2,b=2", "(a,_)");
        let transposed = placed([0, 2, 1, 3], "b=2,a=2", "(a,_)");
        assert_eq!(rows.on(transposed.mesh()).as_ref(), Some(transposed.sharding()));
        assert_eq!(rows.on(placed([2, 0, 3, 1], "x=4", "(_,_)").mesh()), None);
    }
}
