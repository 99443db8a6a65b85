//! One capture of a function, and running it.

use std::sync::Arc;

use hashbrown::HashMap;
use meshloom_ir::Source;
use meshloom_runtime::{Array, Computation, Executable, Runtime};
use meshloom_sharding::Placement;
use meshloom_tensor::frontend::{self, Location};
use meshloom_tensor::trace::Trace;
use meshloom_tensor::{Error, Result, Tensor, Tree};

use crate::guards::{Arguments, Guards};
use crate::{CaptureOptions, pipeline};

pub(crate) type Function<S, B, R> = dyn Fn(&mut S, &B) -> R + Send + Sync;

/// A traced function that is not compiled yet.
pub(crate) struct Capture<S, R> {
    pub(crate) computation: Computation,
    pub(crate) first_read: Option<Source>,
    captured: Vec<Tensor>,
    state: S,
    result: R,
}

/// A compiled capture.
pub(crate) struct Program<S, R> {
    executable: Arc<Executable>,
    /// Where each argument was at the capture.
    given: Vec<Option<Placement>>,
    captured: Vec<Tensor>,
    /// What the function leaves and returns, with stand-ins for the tensors.
    state: S,
    result: R,
}

impl<S: Tree, R: Tree> Capture<S, R> {
    /// The graph takes the state's tensors, the input's, and those that the function captured. It
    /// gives the new state's, and then the result's.
    #[track_caller]
    pub(crate) fn new<B: Tree>(
        function: &Function<S, B, R>,
        arguments: &Arguments<S, B>,
        options: &CaptureOptions,
    ) -> Result<Self> {
        let _span = tracing::info_span!("capture").entered();
        let mut trace = if options.full_graph { Trace::begin_full_graph() } else { Trace::begin() };
        let mut state = trace.parameters(arguments.state);
        let (result, pipeline) =
            pipeline::noting(|| function(&mut state, &trace.arguments(arguments.input)));
        let outputs: Vec<_> =
            state.tensors().into_iter().chain(result.tensors()).cloned().collect();
        let traced = trace.finish(&outputs)?;
        traced.captured.eval()?;

        let mut mesh = traced.mesh.or(options.mesh.clone());
        let mut compiler = options.compiler.clone();
        if let Some(pipeline) = pipeline {
            // A function that runs lazily would silently lose its stages.
            if let Some(place) = traced.first_read {
                return Err(Error::GraphBreak { place });
            }
            let (whole_mesh, stages) = pipeline.settings(mesh)?;
            mesh = Some(whole_mesh);
            compiler.pipeline = stages;
        }
        let inputs: Vec<_> = arguments.tensors().into_iter().chain(&traced.captured).collect();
        let mut computation = frontend::computation(traced.graph, &inputs, mesh, compiler)?;
        let captured = (0..traced.captured.len()).map(|index| format!("captured.{index}"));
        computation.names = Guards::of(arguments).names().cloned().chain(captured).collect();
        computation.aliases = aliases(arguments.state, &state);

        let gone = frontend::donated();
        let state = state.map(|tensor| gone.with_role(tensor.role()));
        let result = result.map(|tensor| gone.with_role(tensor.role()));
        Ok(Self {
            computation,
            first_read: traced.first_read,
            captured: traced.captured,
            state,
            result,
        })
    }

    pub(crate) fn compile(self, runtime: &Runtime, arguments: &[&Tensor]) -> Result<Program<S, R>> {
        let Self { computation, captured, state, result, .. } = self;
        let given = arguments.iter().map(|tensor| tensor.placement()).collect();
        Ok(Program { executable: runtime.compile(computation)?, given, captured, state, result })
    }
}

/// Pairs each tensor of the state with the one of the same path and type that replaces it.
fn aliases<S: Tree>(before: &S, after: &S) -> Vec<(usize, usize)> {
    let inputs: HashMap<_, _> =
        before.named_tensors().into_iter().map(|(path, t)| (path, t.ty())).zip(0..).collect();
    let outputs = after.named_tensors().into_iter().enumerate();
    outputs
        .filter_map(|(output, (path, tensor))| Some((*inputs.get(&(path, tensor.ty()))?, output)))
        .collect()
}

impl<S: Tree, R: Tree> Program<S, R> {
    pub(crate) fn executable(&self) -> &Arc<Executable> {
        &self.executable
    }

    /// The places of the arguments that are neither where they were at the capture nor where the
    /// executable wants them. One without a placement counts as replicated.
    pub(crate) fn layout_mismatches<'a>(
        &'a self,
        arguments: &'a [&Tensor],
    ) -> impl Iterator<Item = usize> + 'a {
        let wanted = self.executable.input_placements();
        (0..arguments.len()).filter(move |&index| {
            let given = self.given[index].as_ref();
            match frontend::location(arguments[index]) {
                Location::Placed(id) => {
                    id != wanted[index].id() && Some(id) != given.map(Placement::id)
                }
                Location::Auto if !self.executable.computation().options.auto => true,
                _ => given.is_some_and(|given| !given.sharding().is_replicated()),
            }
        })
    }

    /// The name of an argument, the layout that the program expects, and the one it has.
    pub(crate) fn describe(&self, index: usize, argument: &Tensor) -> [String; 3] {
        let expected =
            self.given[index].as_ref().unwrap_or(&self.executable.input_placements()[index]);
        let given =
            argument.placement().map_or("unmarked".into(), |placement| placement.to_string());
        [self.executable.computation().names[index].clone(), expected.to_string(), given]
    }

    /// Puts every input where the executable wants it.
    pub(crate) fn bind(&self, runtime: &Runtime, arguments: &[&Tensor]) -> Result<Vec<Array>> {
        let inputs =
            arguments.iter().copied().chain(&self.captured).zip(self.executable.input_placements());
        inputs.map(|(tensor, placement)| frontend::bind(tensor, runtime, placement)).collect()
    }

    pub(crate) fn run(&self, runtime: &Runtime, state: &mut S, inputs: Vec<Array>) -> Result<R> {
        // Letting go of the old state leaves its buffers to the backend, unless a clone holds them.
        *state = self.state.clone();
        let mut outputs = runtime.run(&self.executable, inputs)?.into_iter();
        let mut fill = |tensor: &mut Tensor| {
            let array = outputs.next().expect("the graph gives each tensor of state and result");
            *tensor = Tensor::from(array).with_role(tensor.role());
        };
        let mut result = self.result.clone();
        state.for_each_mut(&mut fill);
        result.for_each_mut(&mut fill);
        Ok(result)
    }
}
