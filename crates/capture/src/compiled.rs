//! Compiled functions.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use meshloom_runtime::{Computation, Executable, Runtime};
use meshloom_tensor::frontend::{Location, location};
use meshloom_tensor::trace::is_tracing;
use meshloom_tensor::{Result, Tree};

use crate::CaptureOptions;
use crate::cache::Cache;
use crate::guards::Arguments;
use crate::program::{Capture, Function};

/// Compiles a function of a tree of tensors, such as a tuple of a model and a batch.
///
/// The function runs once for each combination of shapes, element types, layouts and plain fields,
/// so it must depend on nothing else that changes.
pub fn compile<B: Tree, R: Tree>(
    function: impl Fn(&B) -> R + Send + Sync + 'static,
) -> Compiled<B, R> {
    Compiled(compile_mut(move |(), input| function(input)))
}

/// Like [`compile`], for a function that also updates a state, such as a training step.
///
/// The state leaves each call in the layout in which it came, and in the same memory unless a
/// clone still holds that.
pub fn compile_mut<S: Tree, B: Tree, R: Tree>(
    function: impl Fn(&mut S, &B) -> R + Send + Sync + 'static,
) -> CompiledMut<S, B, R> {
    let options = CaptureOptions::default();
    let cache = Mutex::new(Cache::new());
    CompiledMut { function: Box::new(function), options, cache }
}

/// What [`compile`] gives. Several threads may call it at once.
pub struct Compiled<B, R>(CompiledMut<(), B, R>);

/// What [`compile_mut`] gives. Several threads may call it at once.
pub struct CompiledMut<S, B, R> {
    function: Box<Function<S, B, R>>,
    options: CaptureOptions,
    cache: Mutex<Cache<S, R>>,
}

impl<S: Tree, B: Tree, R: Tree> CompiledMut<S, B, R> {
    /// The same function with other options, and nothing cached.
    #[must_use]
    pub fn with(self, options: CaptureOptions) -> Self {
        Self { options, cache: Mutex::new(Cache::new()), ..self }
    }

    /// Launches the function. If the arguments are refused, `state` is as it was.
    #[track_caller]
    pub fn call(&self, state: &mut S, input: &B) -> Result<R> {
        if is_tracing() {
            return Ok((self.function)(state, input));
        }
        if Runtime::current_debugging().eager {
            return self.call_lazily(state, input);
        }
        let runtime = Runtime::current()?;
        let arguments = Arguments { state: &*state, input };
        let tensors = ready(&arguments)?;
        let choice =
            self.cache().choose(&runtime, &*self.function, &arguments, &tensors, &self.options)?;
        let Some(program) = choice else { return self.call_lazily(state, input) };
        let inputs = program.bind(&runtime, &tensors)?;
        program.run(&runtime, state, inputs)
    }

    /// Captures and compiles for such arguments ahead of the first call, and allocates nothing.
    /// There is no executable for a function that is known to read values.
    #[track_caller]
    pub fn prepare(&self, state: &S, input: &B) -> Result<Option<Arc<Executable>>> {
        let runtime = Runtime::current()?;
        let arguments = Arguments { state, input };
        let choice = self.cache().choose(
            &runtime,
            &*self.function,
            &arguments,
            &ready(&arguments)?,
            &self.options,
        )?;
        Ok(choice.map(|program| program.executable().clone()))
    }

    /// What a call with these arguments would compile. No deferred tensor is read, and the
    /// devices need not exist.
    #[track_caller]
    pub fn computation(&self, state: &S, input: &B) -> Result<Computation> {
        let arguments = Arguments { state, input };
        ready(&arguments)?;
        Ok(Capture::new(&*self.function, &arguments, &self.options.clone().full_graph())?
            .computation)
    }

    /// How often the function has been captured.
    pub fn traces(&self) -> usize {
        self.cache().traces
    }

    /// For each capture after the first, what had changed.
    pub fn misses(&self) -> Vec<String> {
        self.cache()
            .misses
            .iter()
            .map(|miss| format!("`{}` changed {}", miss.field, miss.how))
            .collect()
    }

    #[track_caller]
    fn call_lazily(&self, state: &mut S, input: &B) -> Result<R> {
        let mut next = state.clone();
        let result = (self.function)(&mut next, input);
        let outputs = (next, result);
        outputs.eval()?;
        *state = outputs.0;
        Ok(outputs.1)
    }

    fn cache(&self) -> MutexGuard<'_, Cache<S, R>> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The arguments' tensors, none of them lazy or failed.
#[track_caller]
fn ready<'a>(
    arguments: &Arguments<'a, impl Tree, impl Tree>,
) -> Result<Vec<&'a meshloom_tensor::Tensor>> {
    let tensors = arguments.tensors();
    let unplaced = tensors.iter().filter(|tensor| !matches!(location(tensor), Location::Placed(_)));
    Vec::from_iter(unplaced.map(|&tensor| tensor.clone())).eval()?;
    Ok(tensors)
}

impl<B: Tree, R: Tree> Compiled<B, R> {
    /// The same function with other options, and nothing cached.
    #[must_use]
    pub fn with(self, options: CaptureOptions) -> Self {
        Self(self.0.with(options))
    }

    /// Launches the function.
    #[track_caller]
    pub fn call(&self, input: &B) -> Result<R> {
        self.0.call(&mut (), input)
    }

    /// See [`CompiledMut::prepare`].
    #[track_caller]
    pub fn prepare(&self, input: &B) -> Result<Option<Arc<Executable>>> {
        self.0.prepare(&(), input)
    }

    /// See [`CompiledMut::computation`].
    #[track_caller]
    pub fn computation(&self, input: &B) -> Result<Computation> {
        self.0.computation(&(), input)
    }

    /// How often the function has been captured.
    pub fn traces(&self) -> usize {
        self.0.traces()
    }

    /// For each capture after the first, what had changed.
    pub fn misses(&self) -> Vec<String> {
        self.0.misses()
    }
}
