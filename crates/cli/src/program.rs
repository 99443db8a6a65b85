//! A StableHLO file with the layouts that the flags fix, which `run` and `plan` share.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use meshloom::mesh::{Device, MeshShape, suggest};
use meshloom::runtime::Computation;
use meshloom::{Mesh, Spec};

use crate::flags::{MeshFlags, SearchFlags};

/// The most bytes that a program's text may have.
const LONGEST: u64 = 4 << 30;

/// The flags that lay a program out.
pub(crate) struct Layouts<'a> {
    pub(crate) mesh: &'a MeshFlags,
    pub(crate) shard: &'a [(String, Spec)],
    pub(crate) search: &'a SearchFlags,
    /// The number of devices if neither the flags nor the program say.
    pub(crate) devices: usize,
}

/// `devices` gives the first so many devices.
pub(crate) fn load(
    path: &Path,
    layouts: &Layouts<'_>,
    devices: impl Fn(usize) -> Result<Vec<Device>>,
) -> Result<Computation> {
    let text = meshloom::models::TextReader::read_all(path, LONGEST)?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut module = meshloom::stablehlo::read(&text, &name)?;

    let given =
        layouts.mesh.mesh.clone().or_else(|| module.mesh.as_ref().map(|own| own.shape().clone()));
    let count = layouts.search.devices.unwrap_or(layouts.devices);
    let shape = given.clone().map_or_else(|| MeshShape::new([("x", count)]), Ok)?;
    let devices = devices(shape.size())?;
    let mut mesh = layouts.mesh.arrange(&shape, &devices)?;
    if let Some(own) = &module.mesh {
        ensure!(
            own.size() == shape.size(),
            "{name} is annotated for {} devices, but --mesh has {}",
            own.size(),
            shape.size()
        );
        let ordered: Option<Vec<_>> =
            own.devices().iter().map(|device| devices.get(device.id()).copied()).collect();
        if layouts.mesh.device_ids.is_none() {
            mesh = Mesh::with_shape(
                ordered.context("the program's device ids are not 0 to their count")?,
                shape,
            )?;
        }
    }

    let (graph, mut names) = (&module.graph, Vec::new());
    names.extend((0..graph.inputs().len()).map(|at| format!("arg{at}")));
    names.extend((0..graph.outputs().len()).map(|at| format!("out{at}")));
    let mut constraints: Vec<_> = module.inputs.iter_mut().chain(&mut module.outputs).collect();
    for (target, spec) in layouts.shard {
        let Some(at) = names.iter().position(|own| own == target) else {
            let (inputs, outputs) = (graph.inputs().len(), graph.outputs().len());
            let hint = suggest(target, names.iter().map(String::as_str));
            bail!(
                "--shard names `{target}`, but `main` has {inputs} arguments and {outputs} results{hint}"
            );
        };
        *constraints[at] = spec
            .resolve(&mesh, constraints[at].dims.len())
            .with_context(|| format!("--shard {target}"))?;
    }

    let mut computation = Computation::new(module.graph, mesh);
    (computation.inputs, computation.outputs) = (module.inputs, module.outputs);
    layouts.search.apply(&mut computation.options, given.is_some());
    Ok(computation)
}
