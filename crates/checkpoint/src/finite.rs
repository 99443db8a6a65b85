//! Keeping the state of a diverged run off the disk.

use std::path::Path;

use meshloom_ir::Literal;

use crate::{Error, Result};

/// Refuses `data` if it holds a NaN or an infinity. The error calls it `name`, and says that
/// `destination` is not written.
pub fn check_finite(data: &Literal, name: &str, destination: &Path) -> Result<()> {
    let is_finite = match data.values::<f32>() {
        // Nearly all state is `f32`, which is far quicker to read as such.
        Some(values) => values.iter().all(|value| value.is_finite()),
        None => data.scalars().all(|value| value.float().is_finite()),
    };
    if is_finite {
        Ok(())
    } else {
        Err(Error::NotFinite { path: destination.into(), tensor: name.into() })
    }
}
