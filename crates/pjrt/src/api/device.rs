//! What is known of a device, present or not.

use super::sys::{Handle, Span};
use super::value::decode_integers;
use super::{Plugin, call};
use crate::Result;

/// A device of a session or a topology.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// The plugin's number for it, over all processes.
    pub id: i32,
    /// The process that can address it.
    pub process: usize,
    /// The vendor's name for the model.
    pub kind: String,
    /// The island of fast links that it belongs to.
    pub slice: i64,
    /// Its place in a TPU's grid, fastest dimension first.
    pub coordinates: Vec<i64>,
}

impl Description {
    /// # Safety
    /// `description` must be alive.
    pub(super) unsafe fn read(plugin: Plugin, description: Handle) -> Result<Self> {
        // SAFETY: the caller's promise; strings and attributes live as long as the description.
        unsafe {
            let list = call!(plugin, DeviceDescriptionAttributes { description })?;
            let list = Span { start: list.attributes, len: list.count }.get();
            let attributes: Vec<_> =
                list.iter().filter_map(|attribute| decode_integers(attribute)).collect();
            let find =
                |name| attributes.iter().find(|(key, _)| key == name).map(|(_, list)| list.clone());
            let kind = call!(plugin, DeviceDescriptionKind { description })?.kind.text();
            Ok(Self {
                id: call!(plugin, DeviceDescriptionId { description })?.id,
                process: call!(plugin, DeviceDescriptionProcessIndex { description })?.process
                    as usize,
                slice: find("slice_index").and_then(|list| list.first().copied()).unwrap_or(0),
                // GPUs have coordinates too, but a switch joins them, and XLA wants them in order.
                coordinates: if kind.starts_with("TPU") {
                    find("coords").unwrap_or_default()
                } else {
                    Vec::new()
                },
                kind,
            })
        }
    }

    /// Sorts devices slice by slice, along a path on which each is next to the one before: rows
    /// of the grid run forwards and backwards in turn.
    pub(super) fn path_key(&self) -> impl Ord + use<> {
        let mut turns = 0;
        let wind = |&coordinate: &i64| {
            let place = if turns % 2 == 0 { coordinate } else { -coordinate };
            turns += coordinate;
            place
        };
        let path: Vec<_> = self.coordinates.iter().rev().map(wind).collect();
        (self.slice, path, self.process, self.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn consecutive_chips_are_neighbours() {
        let chip = |id: i64| Description {
            coordinates: vec![id % 4, id / 4 % 3, id / 12],
            ..Description::default()
        };
        let mut chips: Vec<_> = (0..36).map(chip).collect();
        chips.sort_by_key(Description::path_key);
        for pair in chips.windows(2) {
            let steps =
                pair[0].coordinates.iter().zip(&pair[1].coordinates).map(|(a, b)| (a - b).abs());
            assert_eq!(steps.sum::<i64>(), 1, "{pair:?}");
        }
    }
}
