//! A placement drawn in text.

use meshloom_mesh::Device;

use crate::Placement;

/// Rows or columns past this many are left out of a picture.
const MOST_CELLS: usize = 16;

/// A cell names so many of its devices, and counts the others.
const MOST_DEVICES: usize = 4;

/// The two lines of text in a shard's box.
struct Cell {
    devices: String,
    indices: String,
}

impl Placement {
    /// Draws a tensor of `shape` as a grid of shards, each with its indices and its devices.
    /// Columns are the parts of the last dimension, and rows those of all the others.
    pub fn picture(&self, shape: &[usize]) -> String {
        let holders = self.holders();
        let columns = self.sharding().dims.last().map_or(1, |axes| axes.size());
        let mut rows: Vec<Vec<Cell>> = Vec::new();
        for row in holders.chunks(columns).take(MOST_CELLS) {
            rows.push(
                row.iter().take(MOST_CELLS).map(|devices| self.cell(shape, devices)).collect(),
            );
        }
        let longest = rows.iter().flatten().map(|cell| cell.devices.len().max(cell.indices.len()));
        let width = longest.max().unwrap_or(0) + 2;
        let border = |left: char, middle: &str, right: char| {
            format!("{left}{}{right}\n", vec!["─".repeat(width); rows[0].len()].join(middle))
        };

        let mut picture = border('┌', "┬", '┐');
        for (index, row) in rows.iter().enumerate() {
            if index > 0 {
                picture += &border('├', "┼", '┤');
            }
            picture += &text_line(row.iter().map(|cell| &cell.devices), width);
            picture += &text_line(row.iter().map(|cell| &cell.indices), width);
        }
        picture += &border('└', "┴", '┘');
        match holders.len() - rows.len() * rows[0].len() {
            0 => picture,
            hidden => format!("{picture}and {hidden} more shards\n"),
        }
    }

    /// The box of the shard that all of `devices` hold.
    fn cell(&self, shape: &[usize], devices: &[Device]) -> Cell {
        let position = self.mesh().position(devices[0]).expect("a holder is in the mesh");
        let region = self.sharding().region(shape, position);
        let ranges: Vec<_> = region.iter().map(|r| format!("{}:{}", r.start, r.end)).collect();
        Cell { devices: device_list(devices), indices: format!("[{}]", ranges.join(", ")) }
    }
}

fn text_line<'a>(texts: impl Iterator<Item = &'a String>, width: usize) -> String {
    let centred: Vec<_> = texts.map(|text| format!("{text:^width$}")).collect();
    format!("│{}│\n", centred.join("│"))
}

fn device_list(devices: &[Device]) -> String {
    let ids: Vec<_> =
        devices.iter().take(MOST_DEVICES).map(|device| device.id().to_string()).collect();
    let list = format!("{} {}", devices[0].backend(), ids.join(","));
    if devices.len() > ids.len() { format!("{list} +{}", devices.len() - ids.len()) } else { list }
}

#[cfg(test)]
mod tests {
    use meshloom_mesh::Mesh;

    use super::*;

    #[test]
    fn uneven_columns_show_their_replicas() {
        let mesh = Mesh::unnamed((0..4).map(|id| Device::new("cpu", id)), [2, 2]).unwrap();
        let sharding = crate::spec![_, 1].resolve(&mesh, 2).unwrap().closed();
        let expected = "┌────────────┬────────────┐\n\
                        │  cpu 0,2   │  cpu 1,3   │\n\
                        │ [0:2, 0:3] │ [0:2, 3:5] │\n\
                        └────────────┴────────────┘\n";
        assert_eq!(Placement::new(&mesh, sharding).picture(&[2, 5]), expected);
    }
}
