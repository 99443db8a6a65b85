//! Running a traced graph on tensors: what a front end, such as `compile` or a binding for another
//! language, needs beside [`trace`](crate::trace). A model needs none of it.
//!
//! ```
//! use meshloom_runtime::{CompileOptions, Runtime};
//! use meshloom_tensor::{Tensor, frontend, trace::Trace};
//!
//! let runtime = Runtime::new("reference")?;
//! let _current = runtime.enter();
//! let x = Tensor::new([2], &[3f32, 4.]);
//!
//! // Once: trace the function, and compile it for where its inputs are.
//! let mut trace = Trace::begin();
//! let square = trace.arguments(&x).square();
//! let traced = trace.finish(&[square])?;
//! let options = CompileOptions::default();
//! let computation = frontend::computation(traced.graph, &[&x], traced.mesh, options)?;
//! let executable = runtime.compile(computation)?;
//!
//! // For each call: bind the inputs, and run.
//! let input = frontend::bind(&x, &runtime, &executable.input_placements()[0])?;
//! let output = runtime.run(&executable, vec![input])?.remove(0);
//! assert_eq!(Tensor::from(output).to_vec::<f32>()?, [9.0, 16.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod recording;

use meshloom_ir::{DType, Graph, Type};
use meshloom_mesh::Mesh;
use meshloom_runtime::{Array, CompileOptions, Computation, Runtime};
use meshloom_sharding::Placement;

pub use self::recording::{Moment, Recording, at_line, identity, is_lazy, op, redirect};
pub use crate::reach::reached_inputs;
use crate::tensor::{Mark, State};
use crate::{Error, Result, Tensor, Tree};

/// Where a tensor is, in a form that is cheap enough to compare for every input of every call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// In the placement with this [`id`](Placement::id).
    Placed(u32),
    /// Left to auto-sharding; see [`Layout::auto`](crate::Layout::auto).
    Auto,
    /// Nowhere yet: data that is not marked and has not been used, or a lazy result.
    Unplaced,
}

/// Where `tensor` is or will be put.
pub fn location(tensor: &Tensor) -> Location {
    match &*tensor.state() {
        State::Ready { array, .. } => Location::Placed(array.placement().id()),
        State::Deferred { mark: Mark::At(placement), .. } => Location::Placed(placement.id()),
        State::Deferred { mark: Mark::Auto(_), .. } => Location::Auto,
        _ => Location::Unplaced,
    }
}

/// `graph` on `inputs`, each where it is. Without a `mesh` it runs where its inputs are, and if
/// none of them is anywhere yet, at the current runtime's home.
pub fn computation(
    graph: Graph,
    inputs: &[&Tensor],
    mesh: Option<Mesh>,
    mut options: CompileOptions,
) -> Result<Computation> {
    let placements: Vec<_> = inputs.iter().map(|tensor| tensor.placement()).collect();
    let searched = inputs.iter().find_map(|tensor| tensor.auto_mesh());
    // A plan for devices that do not exist needs no backend.
    let runtime = Runtime::current();
    options.auto |= searched.is_some() || runtime.as_ref().is_ok_and(Runtime::is_auto);
    let mesh = match mesh.or(searched).or_else(|| Computation::mesh_for(&placements).cloned()) {
        Some(mesh) => mesh,
        None => {
            let runtime = runtime?;
            options.auto_mesh |= runtime.is_auto_mesh();
            runtime.home().clone()
        }
    };
    let mut computation = Computation::new(graph, mesh);
    computation.options = options;
    computation.place_inputs(&placements);
    Ok(computation)
}

/// The tensor's data in `placement`, for a program that wants it there. Deferred data is made there
/// and stays. Other data is copied once, and the copy is kept beside it.
pub fn bind(tensor: &Tensor, runtime: &Runtime, placement: &Placement) -> Result<Array> {
    let state = match &*tensor.state() {
        State::Ready { array, .. } if array.placement() == placement => return Ok(array.clone()),
        other => other.clone(),
    };
    match state {
        State::Ready { moved: Some(moved), .. } if moved.placement() == placement => Ok(*moved),
        State::Ready { array, .. } => {
            let moved = array.to(runtime, placement)?;
            tensor.set(State::Ready { array, moved: Some(moved.clone().into()) });
            Ok(moved)
        }
        State::Deferred { source, .. } => {
            let array = Array::from_source(runtime, tensor.ty(), &*source, placement)?;
            tensor.hold(array.clone());
            Ok(array)
        }
        State::Pending { .. } => {
            tensor.eval()?;
            Ok(tensor.held()?.to(runtime, placement)?)
        }
        State::Argument(_) => Err(Error::Escaped),
        State::Failed(error) => Err(*error),
    }
}

/// A stand-in for a tensor whose buffers a running step may overwrite. Using it is an error.
pub fn donated() -> Tensor {
    Tensor::with_state(Type::scalar(DType::F32), State::Failed(Error::Donated.into()))
}
