//! Finds the outside backend by its name alone, and runs the conformance kit on it.

use meshloom_backend::{ClientOptions, conformance, connect};
use outside as _;

fn main() -> meshloom_backend::Result<()> {
    let report = conformance::run(&*connect("outside", &ClientOptions::default())?);
    assert!(report.failed.is_empty() && report.skipped.is_empty(), "{:?}", report.failed);
    println!("the outside backend passes {} checks", report.passed.len());
    Ok(())
}
