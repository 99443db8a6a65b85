//! A placement drawn in text.

use meshloom_mesh::Device;

use crate::Placement;

/// Rows or columns past this many are left out of a picture.
const MOST_CELLS: usize = 16;

impl Placement {
    /// Draws a tensor of `shape` as a grid of shards, each with its indices and its devices.
    /// Columns are the parts of the last dimension, and rows those of all the others.
    pub fn picture(&self, shape: &[usize]) -> String {
        let holders = self.holders();
        let columns = self.sharding().dims.last().map_or(1, |axes| axes.size());
        let cell = |devices: &Vec<Device>| {
            let position = self.mesh().position(devices[0]).unwrap_or_default();
            let region = self.sharding().region(shape, position);
            let ranges: Vec<_> = region.iter().map(|r| format!("{}:{}", r.start, r.end)).collect();
            [device_list(devices), format!("[{}]", ranges.join(", "))]
        };
        let rows = holders.chunks(columns).take(MOST_CELLS);
        let rows: Vec<Vec<_>> =
            rows.map(|row| row.iter().take(MOST_CELLS).map(cell).collect()).collect();
        let width = rows.iter().flatten().flatten().map(|text| text.len() + 2).max().unwrap_or(0);
        let rule = |left, middle, right| {
            format!("{left}{}{right}\n", vec!["─".repeat(width); rows[0].len()].join(middle))
        };
        let line = |row: &Vec<[String; 2]>, which: usize| {
            let cells: Vec<_> = row.iter().map(|cell| format!("{:^width$}", cell[which])).collect();
            format!("│{}│\n", cells.join("│"))
        };
        let body: Vec<_> = rows.iter().map(|row| line(row, 0) + &line(row, 1)).collect();
        let picture = rule('┌', "┬", '┐') + &body.join(&rule('├', "┼", '┤')) + &rule('└', "┴", '┘');
        match holders.len() - rows.len() * rows[0].len() {
            0 => picture,
            hidden => format!("{picture}and {hidden} more shards\n"),
        }
    }
}

fn device_list(devices: &[Device]) -> String {
    let ids: Vec<_> = devices.iter().take(4).map(|device| device.id().to_string()).collect();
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
