//! Devices arranged along axes.

use std::fmt;
use std::sync::Arc;

use crate::{Axis, Device, Error, MAX_DEVICES, MeshShape, Result, suggest};

/// Any set of devices, in any order, laid out row-major along axes. Cloning is cheap.
///
/// A device's *position* is its index in [`devices`](Self::devices).
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Mesh(Arc<Grid>);

#[derive(PartialEq, Eq, Hash)]
struct Grid {
    shape: MeshShape,
    devices: Vec<Device>,
}

impl Mesh {
    /// Lays `devices` out along named axes, major first.
    pub fn new(
        devices: impl IntoIterator<Item = Device>,
        axes: impl IntoIterator<Item = (impl Into<String>, usize)>,
    ) -> Result<Self> {
        Self::with_shape(devices, MeshShape::new(axes)?)
    }

    /// Lays `devices` out along axes that are known only by their indices.
    pub fn unnamed(
        devices: impl IntoIterator<Item = Device>,
        sizes: impl IntoIterator<Item = usize>,
    ) -> Result<Self> {
        Self::with_shape(devices, MeshShape::unnamed(sizes)?)
    }

    /// Lays `devices` out along the axes of `shape`.
    pub fn with_shape(devices: impl IntoIterator<Item = Device>, shape: MeshShape) -> Result<Self> {
        let devices: Vec<_> = devices.into_iter().take(MAX_DEVICES + 1).collect();
        if devices.len() != shape.size() {
            return Err(Error::DeviceCount {
                shape: shape.to_string(),
                needed: shape.size(),
                given: devices.len(),
            });
        }
        if let Some(&other) = devices.iter().find(|d| d.backend() != devices[0].backend()) {
            return Err(Error::MixedBackends(devices[0], other));
        }
        let mut sorted = devices.clone();
        sorted.sort_unstable();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0].id() == pair[1].id()) {
            return Err(Error::RepeatedDevice(pair[0]));
        }
        Ok(Self(Arc::new(Grid { shape, devices })))
    }

    /// The mesh of one device and no axes.
    pub fn single(device: Device) -> Self {
        let shape = MeshShape::unnamed([]).expect("no axes break no rule");
        Self(Arc::new(Grid { shape, devices: vec![device] }))
    }

    /// A mesh over islands of fast links (hosts or slices), which `devices` lists one by one.
    ///
    /// Each axis is `(name, across, within)`: it spans `across` islands and `within` devices of
    /// each, so an axis with `across == 1` never uses a slow link.
    pub fn hybrid(
        devices: impl IntoIterator<Item = Device>,
        axes: impl IntoIterator<Item = (impl Into<String>, usize, usize)>,
    ) -> Result<Self> {
        struct Extent {
            across: usize,
            within: usize,
        }
        let mut sizes = Vec::new();
        let mut extents = Vec::new();
        for (name, across, within) in axes {
            sizes.push((name.into(), across.saturating_mul(within)));
            extents.push(Extent { across, within });
        }
        let listed = Self::new(devices, sizes)?;
        let island_size: usize = extents.iter().map(|extent| extent.within).product();

        let mut arranged = Vec::new();
        for position in 0..listed.size() {
            // The major part of each coordinate picks the island, and the minor part its member.
            let mut island = 0;
            let mut member = 0;
            for (axis, Extent { across, within }) in listed.axes().zip(&extents) {
                let coordinate = axis.index(position);
                island = island * across + coordinate / within;
                member = member * within + coordinate % within;
            }
            arranged.push(listed.devices()[island * island_size + member]);
        }
        Self::with_shape(arranged, listed.shape().clone())
    }

    /// The names and sizes of the axes.
    pub fn shape(&self) -> &MeshShape {
        &self.0.shape
    }

    /// The number of devices.
    pub fn size(&self) -> usize {
        self.0.devices.len()
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape().axes().len()
    }

    /// The devices, by position.
    pub fn devices(&self) -> &[Device] {
        &self.0.devices
    }

    /// Where `device` lies, if it is in the mesh.
    pub fn position(&self, device: Device) -> Option<usize> {
        self.devices().iter().position(|&member| member == device)
    }

    /// Axis `index`, which must be less than the rank.
    pub fn axis(&self, index: usize) -> Axis {
        let axes = self.shape().axes();
        Axis::new(axes[index + 1..].iter().map(|(_, size)| size).product(), axes[index].1)
    }

    /// All axes, major first.
    pub fn axes(&self) -> impl Iterator<Item = Axis> + '_ {
        (0..self.rank()).map(|index| self.axis(index))
    }

    /// The name of axis `index`, or the index as text if it has none.
    pub fn axis_name(&self, index: usize) -> &str {
        &self.shape().axes()[index].0
    }

    /// The index of the axis that `name` names or numbers.
    pub fn find_axis(&self, name: &str) -> Result<usize> {
        let names = || (0..self.rank()).map(|index| self.axis_name(index));
        let numbered = name.parse().ok().filter(|&index| index < self.rank());
        names().position(|known| known == name).or(numbered).ok_or_else(|| Error::UnknownAxis {
            name: name.into(),
            shape: self.to_string(),
            // Any name of one letter is close to any other, so a suggestion would be a guess.
            hint: if name.len() > 1 { suggest(name, names()) } else { String::new() },
        })
    }

    /// The axis or sub-axis that `name` stands for, as [`axis_names`](Self::axis_names) spells it.
    pub fn named_axis(&self, name: &str) -> Result<Axis> {
        match self.sub_axis(name) {
            Some(axis) => Ok(axis),
            None => Ok(self.axis(self.find_axis(name)?)),
        }
    }

    /// Reads `axis:before:size`.
    fn sub_axis(&self, name: &str) -> Option<Axis> {
        let [whole, before, size] = name.split(':').collect::<Vec<_>>()[..] else { return None };
        let whole = self.axis(self.find_axis(whole).ok()?);
        let before: usize = before.parse().ok()?;
        let size: usize = size.parse().ok()?;
        if !whole.size().is_multiple_of(before.checked_mul(size)?) {
            return None;
        }
        let (_, rest) = whole.split(before);
        let (sub_axis, _) = rest.split(size);
        Some(sub_axis)
    }

    /// Names for `axes`, major first. A run of joined axes gives one name for each, and
    /// `x:2:4` is the sub-axis of size 4 in axis `x` that follows a major one of size 2.
    pub fn axis_names(&self, axes: &[Axis]) -> Vec<String> {
        let mesh_axes: Vec<_> = self.axes().collect();
        let mut names = Vec::new();
        for piece in axes.iter().flat_map(|axis| axis.pieces(&mesh_axes)) {
            names.push(match mesh_axes.iter().position(|&axis| piece.within(axis)) {
                Some(index) if mesh_axes[index] == piece => self.axis_name(index).to_owned(),
                Some(index) => {
                    let before = mesh_axes[index].period() / piece.period();
                    format!("{}:{before}:{}", self.axis_name(index), piece.size())
                }
                None => format!("{piece:?}"),
            });
        }
        names
    }

    /// The devices at `index` along axis `axis`, as a mesh without that axis.
    ///
    /// # Panics
    /// If `axis` or `index` is out of range.
    pub fn sub_mesh(&self, axis: usize, index: usize) -> Self {
        let along = self.axis(axis);
        assert!(index < along.size(), "axis {axis} of mesh `{self}` has no index {index}");
        let members = (0..self.size()).filter(|&position| along.index(position) == index);
        let devices = members.map(|position| self.devices()[position]).collect();
        Self(Arc::new(Grid { shape: self.shape().without(axis), devices }))
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shape().fmt(f)
    }
}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mesh({self} on {:?})", self.devices())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Axes;

    fn devices(ids: impl IntoIterator<Item = usize>) -> Vec<Device> {
        ids.into_iter().map(|id| Device::new("cpu", id)).collect()
    }

    #[test]
    fn names_of_joined_axes_and_sub_axes_read_back() {
        let mesh = Mesh::new(devices(0..16), [("x", 2), ("one", 1), ("y", 8)]).unwrap();
        let axes: Axes = [mesh.axis(0), mesh.axis(2).split(4).0].into_iter().collect();
        let names = mesh.axis_names(&axes);
        assert_eq!(names, ["x", "y:1:4"]);
        assert_eq!(names.iter().map(|name| mesh.named_axis(name).unwrap()).collect::<Axes>(), axes);
        assert!(mesh.named_axis("y:0:2").is_err());
    }

    #[test]
    fn a_sub_mesh_keeps_the_device_order() {
        let mesh = Mesh::unnamed(devices([2, 0, 3, 1]), [2, 2]).unwrap();
        assert_eq!(mesh.sub_mesh(1, 0), Mesh::unnamed(devices([2, 3]), [2]).unwrap());
    }

    #[test]
    fn a_hybrid_mesh_keeps_fast_axes_within_an_island() {
        let mesh = Mesh::hybrid(devices(0..8), [("tensor", 1, 2), ("data", 2, 2)]).unwrap();
        assert_eq!(mesh.devices(), devices([0, 1, 4, 5, 2, 3, 6, 7]));
    }

    #[test]
    fn bad_meshes_say_why() {
        let refusal = |text: &str| text.parse::<MeshShape>().unwrap_err().to_string();
        assert!(refusal("x=2,4").contains("`4` lacks a name"));
        assert!(refusal("x=2,x=2").contains("two mesh axes"));
        assert!(refusal("x=0").contains("size 0"));
        assert!(refusal("99999999999,99999999999").contains("at most"));
        let repeated = Mesh::unnamed(devices([0, 1, 1]), [3]);
        assert_eq!(repeated, Err(Error::RepeatedDevice(Device::new("cpu", 1))));
        let mesh = Mesh::new(devices(0..2), [("tensor", 2)]).unwrap();
        assert!(mesh.find_axis("tensr").unwrap_err().to_string().ends_with("mean `tensor`?"));
    }
}
