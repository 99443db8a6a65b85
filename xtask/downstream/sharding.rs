//! `meshloom-sharding` alone.

use meshloom_sharding::mesh::{Device, Mesh};
use meshloom_sharding::{Placement, spec};

fn main() -> Result<(), meshloom_sharding::Error> {
    let mesh = Mesh::new((0..4).map(|id| Device::new("cpu", id)), [("x", 2), ("y", 2)])?;
    let placement = Placement::new(&mesh, spec!["y", "x"].resolve(&mesh, 2)?.closed());
    assert_eq!(placement.to_xla(), "{devices=[2,2]0,2,1,3}");
    print!("{}", placement.picture(&[5, 8]));
    Ok(())
}
