//! Which of the training axes need the fastest links.

/// Ranks an axis by how much a step sends along it, for
/// [`Target::arrange`](meshloom_mesh::Target::arrange). Unknown axes rank lowest.
pub fn axis_traffic(name: &str) -> f64 {
    let quiet_to_talkative = ["stage", "data", "fsdp", "sequence", "tensor"];
    quiet_to_talkative.iter().position(|own| *own == name).map_or(0.0, |rank| rank as f64)
}
