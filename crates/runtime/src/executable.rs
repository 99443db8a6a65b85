//! A compiled computation, and launching it.

use std::fmt;
use std::sync::Arc;

use meshloom_compile::{Compilation, lower};
use meshloom_mesh::Mesh;
use meshloom_sharding::Placement;

use crate::array::Layout;
use crate::launch::Launcher;
use crate::{Array, Computation, Error, Result, Runtime};

/// A computation that is ready to [run](Runtime::run).
pub struct Executable {
    computation: Arc<Computation>,
    inputs: Vec<Placement>,
    outputs: Vec<Arc<Layout>>,
    launcher: Launcher,
    mesh: Mesh,
    peak_bytes: u64,
}

impl Executable {
    /// What it was compiled from.
    pub fn computation(&self) -> &Computation {
        &self.computation
    }

    /// The placement in which it takes each input.
    pub fn input_placements(&self) -> &[Placement] {
        &self.inputs
    }

    /// The mesh that it runs on, which auto-sharding may have reshaped.
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// An estimate of the most memory that one device needs, its inputs included.
    pub fn peak_bytes_per_device(&self) -> u64 {
        self.peak_bytes
    }

    pub(crate) fn new(runtime: &Runtime, computation: Arc<Computation>) -> Result<Self> {
        let Compilation { lowered, estimate, .. } =
            lower(&computation, &runtime.client().target())?;
        let inputs = lowered.inputs.iter().map(|port| port.placement.clone()).collect();
        let types = computation.graph.types(computation.graph.outputs()).into_iter();
        let outputs = types
            .zip(&lowered.outputs)
            .map(|(ty, port)| Layout::new(runtime, ty, port.placement.clone()))
            .collect();
        let mesh = lowered.mesh.clone();
        let launcher = Launcher::new(runtime, lowered, &computation.options)?;
        Ok(Self { computation, inputs, outputs, launcher, mesh, peak_bytes: estimate.peak_bytes })
    }

    pub(crate) fn check_inputs(&self, inputs: &[Array]) -> Result<()> {
        let Computation { graph, names, .. } = self.computation();
        if inputs.len() != self.inputs.len() {
            let wanted = self.inputs.len();
            let given = inputs.len();
            return Err(Error::Argument(format!("the program takes {wanted} inputs, not {given}")));
        }
        for (index, (array, placement)) in inputs.iter().zip(&self.inputs).enumerate() {
            let ty = graph.ty(graph.inputs()[index]);
            if array.placement() != placement || array.ty() != ty {
                let name = &names[index];
                return Err(Error::Argument(format!(
                    "`{name}` is {array:?}, not {ty} as {placement}"
                )));
            }
        }
        Ok(())
    }

    /// The inputs have been checked. Their buffers are donated if nothing else holds them.
    pub(crate) fn launch(&self, runtime: &Runtime, inputs: Vec<Array>) -> Result<Vec<Array>> {
        let outputs = self
            .launcher
            .launch(runtime.client(), inputs.into_iter().map(|array| array.buffers))?;
        Ok(self
            .outputs
            .iter()
            .zip(outputs)
            .map(|(layout, buffers)| Array { layout: layout.clone(), buffers })
            .collect())
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executable").field("inputs", &self.inputs).finish_non_exhaustive()
    }
}
