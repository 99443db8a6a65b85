//! What the compiler is asked to compile.

use std::cmp::Reverse;

use meshloom_ir::Graph;
use meshloom_mesh::Mesh;
use meshloom_sharding::{Constraint, Placement, Sharding};

use crate::CompileOptions;

/// A graph for one device, and how to spread it over a mesh.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Computation {
    /// What to compute. It may still ask for gradients.
    pub graph: Graph,
    /// The devices, whose positions the graph's constraints refer to.
    pub mesh: Mesh,
    /// For each input, the name that messages and plans give it.
    pub names: Vec<String>,
    /// For each input, what is fixed of its layout.
    pub inputs: Vec<Constraint>,
    /// The same for each output.
    pub outputs: Vec<Constraint>,
    /// Pairs of an input and the output that replaces it, in the same layout and perhaps in place.
    pub aliases: Vec<(usize, usize)>,
    /// What else the compiler is told.
    pub options: CompileOptions,
}

impl Computation {
    /// `graph` on `mesh`, with the layout of every input left to the compiler.
    pub fn new(graph: Graph, mesh: Mesh) -> Self {
        let open = |values: &[_]| {
            values.iter().map(|&x| Constraint::open(graph.ty(x).rank())).collect::<Vec<_>>()
        };
        let inputs = open(graph.inputs());
        let outputs = open(graph.outputs());
        let names = (0..inputs.len()).map(|index| format!("arg{index}")).collect();
        Self {
            graph,
            mesh,
            names,
            inputs,
            outputs,
            aliases: Vec::new(),
            options: CompileOptions::default(),
        }
    }

    /// The mesh on which to combine tensors in these placements: the largest, and of those the
    /// first that splits something.
    pub fn mesh_for(placements: &[Option<Placement>]) -> Option<&Mesh> {
        let merit = |at: &&Placement| (Reverse(at.mesh().size()), at.sharding().is_replicated());
        placements.iter().flatten().min_by_key(merit).map(Placement::mesh)
    }

    /// Fixes each input where it is. One without a placement is replicated, unless `auto` is set.
    /// One whose placement the mesh cannot express is left to the compiler, and will have to move.
    pub fn place_inputs(&mut self, placements: &[Option<Placement>]) {
        for (constraint, placement) in self.inputs.iter_mut().zip(placements) {
            let sharding = match placement {
                Some(placement) => self.options.pipeline.sharding_of(placement, &self.mesh),
                None => (!self.options.auto).then(|| Sharding::replicated(constraint.dims.len())),
            };
            if let Some(sharding) = sharding {
                *constraint = (&sharding).into();
            }
        }
    }
}
