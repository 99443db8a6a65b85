//! A compiled computation, and launching it.

use std::fmt;
use std::sync::Arc;

use meshloom_backend::Program;
use meshloom_sharding::Placement;

use crate::array::Kind;
use crate::lower::lower;
use crate::{Array, Computation, Error, Result, Runtime};

/// A computation that is ready to [run](Runtime::run).
pub struct Executable {
    computation: Arc<Computation>,
    inputs: Vec<Placement>,
    outputs: Vec<Arc<Kind>>,
    program: Arc<dyn meshloom_backend::Executable>,
    /// For each buffer of an array, its device's place among the program's local devices.
    slots: Vec<usize>,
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

    /// An estimate of the most memory that one device needs, its inputs included.
    pub fn peak_bytes_per_device(&self) -> u64 {
        self.peak_bytes
    }

    pub(crate) fn new(runtime: &Runtime, computation: Arc<Computation>) -> Result<Self> {
        let Computation { graph, mesh, .. } = &*computation;
        let lowered = lower(&computation, runtime.client().target())?;
        let place = |sharding| Placement::new(mesh, sharding);
        let inputs = lowered.inputs.into_iter().map(place).collect();
        let outputs = graph.types(graph.outputs()).into_iter().zip(lowered.outputs);
        let outputs =
            outputs.map(|(ty, sharding)| Kind::new(runtime, ty, place(sharding))).collect();
        let peak_bytes = meshloom_spmd::peak_memory(&lowered.graph, &computation.aliases).total();
        let mut program = Program::new(lowered.graph, mesh.devices().to_vec());
        program.aliases.clone_from(&computation.aliases);
        let program = runtime.compile_program(&program, &computation.options)?;
        let local = runtime.local_devices(mesh);
        let mut positions: Vec<_> = local.iter().map(|&(_, position)| position).collect();
        positions.sort_unstable();
        let slots = local.iter().map(|own| positions.partition_point(|&at| at < own.1)).collect();
        Ok(Self { computation, inputs, outputs, program, slots, peak_bytes })
    }

    pub(crate) fn check_inputs(&self, inputs: &[Array]) -> Result<()> {
        let Computation { graph, names, .. } = self.computation();
        if inputs.len() != self.inputs.len() {
            let (wanted, given) = (self.inputs.len(), inputs.len());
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
    pub(crate) fn launch(&self, _runtime: &Runtime, inputs: Vec<Array>) -> Result<Vec<Array>> {
        let mut arguments: Vec<_> =
            self.slots.iter().map(|_| Vec::with_capacity(inputs.len())).collect();
        for array in inputs {
            array
                .buffers
                .into_iter()
                .zip(&self.slots)
                .for_each(|(buffer, &slot)| arguments[slot].push(buffer));
        }
        let mut results: Vec<_> =
            self.program.run(arguments)?.into_iter().map(Vec::into_iter).collect();
        let output = |kind: &Arc<Kind>| {
            let buffers = self.slots.iter().filter_map(|&slot| results[slot].next()).collect();
            Array { kind: kind.clone(), buffers }
        };
        Ok(self.outputs.iter().map(output).collect())
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executable").field("inputs", &self.inputs).finish_non_exhaustive()
    }
}
