//! `meshloom shards`.

use anyhow::{Context, Result, ensure};
use meshloom::sharding::{Placement, Spec};
use serde_json::json;

use crate::exit::print;
use crate::flags::MeshFlags;

/// Show which device holds which part of a tensor
#[derive(clap::Args)]
#[command(after_help = "Example:\n  meshloom shards --mesh x=2,y=4 --shape 5,7 --spec '(x,y)'")]
pub(crate) struct Args {
    #[command(flatten)]
    mesh: MeshFlags,
    /// The tensor's dimensions, as in `8,8`; '' is a scalar
    #[arg(long, value_name = "SIZES")]
    shape: String,
    /// One entry a dimension, as in `(x,None)` or `((x,y),_)`
    #[arg(long)]
    spec: Spec,
}

pub(crate) fn run(args: &Args, json: bool) -> Result<()> {
    let mesh = args.mesh.imagine(args.mesh.mesh.as_ref().context("--mesh is missing")?, "cpu")?;
    let sizes = args.shape.split_terminator(',').map(|size| size.trim().parse());
    let shape: Vec<usize> = sizes
        .collect::<Result<_, _>>()
        .with_context(|| format!("--shape `{}` is not a list of sizes", args.shape))?;
    ensure!(shape.iter().all(|&size| size < 1 << 48), "a dimension must be less than 2^48");
    let placement = Placement::new(&mesh, args.spec.resolve(&mesh, shape.len())?.closed());
    let xla = placement.to_xla();
    let padded = placement.sharding().padded_shape(&shape);
    if !json {
        return print(format!("{}Each shard is {padded:?}.\n{xla}", placement.picture(&shape)));
    }
    let mut shards = vec![Vec::new(); mesh.size()];
    for (position, device) in mesh.devices().iter().enumerate() {
        let region = placement.sharding().region(&shape, position);
        shards[device.id()] = region.into_iter().map(|range| [range.start, range.end]).collect();
    }
    print(json!({ "xla": xla, "padded_shape": padded, "shards": shards }))
}
