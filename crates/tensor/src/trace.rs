//! Running a function on stand-in tensors to get its graph. `compile` and the transforms such as
//! `value_and_grad` are built on this; a model needs none of it.

use std::cell::RefCell;
use std::sync::Arc;

use meshloom_ir::{Builder, DType, Graph, Op, Source, Type, Value};
use meshloom_mesh::Mesh;

use crate::flatten::Ancestry;
use crate::tensor::{State, tick};
use crate::{Error, Result, Tensor, Tree};

/// Runs `body` with `path` as the path of its ops, instead of their latest parameter's. Pipeline
/// cuts, recomputation by layer and plans go by these paths. Scopes nest.
pub fn scope<R>(path: &str, body: impl FnOnce() -> R) -> R {
    struct Restore(Option<Arc<str>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            SCOPE.set(self.0.take());
        }
    }
    let path = current_scope().map_or(path.into(), |outer| format!("{outer}.{path}").into());
    let _restore = Restore(SCOPE.replace(Some(path)));
    body()
}

/// Whether this thread is tracing a function.
pub fn is_tracing() -> bool {
    FRAMES.with_borrow(|frames| !frames.is_empty())
}

/// A trace in progress on this thread. Ops from its start to its end go into its graph.
pub struct Trace {
    start: u64,
    arguments: Vec<(Tensor, Option<Arc<str>>)>,
    not_send: std::marker::PhantomData<*const ()>,
}

/// A traced function.
#[non_exhaustive]
pub struct Traced {
    /// It takes the trace's arguments, and then `captured`.
    pub graph: Graph,
    /// The tensors that the function used without being given them.
    pub captured: Vec<Tensor>,
    /// The mesh of its marks.
    pub mesh: Option<Mesh>,
    /// The first line at which it read a value. The graph then holds for this call only.
    pub first_read: Option<Source>,
}

#[derive(Default)]
struct Frame {
    error: Option<Error>,
    first_read: Option<Source>,
    forbids_reads: bool,
    /// If the trace is of a loop's body, the number of the iteration.
    iteration: Option<Iteration>,
}

/// A loop whose body is being traced.
#[derive(Clone)]
pub(crate) struct Iteration {
    /// When its trace began, on the [`tick`] clock.
    pub(crate) start: u64,
    /// An `i32` scalar that counts the iterations from 0.
    pub(crate) index: Tensor,
}

thread_local! {
    static FRAMES: RefCell<Vec<Frame>> = const { RefCell::new(Vec::new()) };
    static SCOPE: RefCell<Option<Arc<str>>> = const { RefCell::new(None) };
    /// The line that ops get in place of their Rust caller's.
    pub(crate) static LINE: RefCell<Option<Source>> = const { RefCell::new(None) };
    /// An error that arose outside any trace, and that no tensor carries.
    static STRAY_ERROR: RefCell<Option<Error>> = const { RefCell::new(None) };
}

impl Trace {
    /// Starts a trace.
    pub fn begin() -> Self {
        FRAMES.with_borrow_mut(|frames| frames.push(Frame::default()));
        Self { start: tick(), arguments: Vec::new(), not_send: std::marker::PhantomData }
    }

    /// Starts a trace in which reading a value is an error.
    pub fn begin_full_graph() -> Self {
        let trace = Self::begin();
        FRAMES.with_borrow_mut(|frames| {
            for frame in frames {
                frame.forbids_reads = true;
            }
        });
        trace
    }

    /// A copy of `tree` whose tensors are the graph's next inputs.
    pub fn arguments<T: Tree>(&mut self, tree: &T) -> T {
        tree.map(|tensor| self.argument(tensor, None))
    }

    /// Like [`arguments`](Self::arguments), and each op gets the path of the latest of these
    /// tensors that it depends on.
    pub fn parameters<T: Tree>(&mut self, tree: &T) -> T {
        tree.map_named(|path, tensor| self.argument(tensor, Some(path)))
    }

    /// Ends the trace. It fails if any op in it did, even one that `outputs` do not depend on.
    #[track_caller]
    pub fn finish(self, outputs: &[Tensor]) -> Result<Traced> {
        let frame = FRAMES.with_borrow_mut(|frames| frames.last_mut().map(std::mem::take));
        let Frame { error, first_read, .. } = frame.unwrap_or_default();
        error.map_or(Ok(()), Err)?;
        let ancestry = Ancestry::of(outputs, Some(self.start))?;
        let is_own =
            |leaf: &Tensor| leaf.0.born > self.start && matches!(*leaf.state(), State::Argument(_));
        let captured: Vec<_> =
            ancestry.leaves.iter().filter(|leaf| !is_own(leaf)).cloned().collect();
        let inputs: Vec<_> = self
            .arguments
            .iter()
            .cloned()
            .chain(captured.iter().map(|t| (t.clone(), None)))
            .collect();
        Ok(Traced {
            graph: ancestry.graph(&inputs, outputs)?,
            captured,
            mesh: ancestry.only_mesh()?,
            first_read,
        })
    }

    pub(crate) fn argument(&mut self, value: &Tensor, path: Option<&str>) -> Tensor {
        if let Err(error) = value.intact() {
            return Tensor::fail(error);
        }
        let argument = Tensor::with_state(value.ty().clone(), State::Argument(Some(value.clone())))
            .with_role(value.role());
        self.arguments
            .push((argument.clone(), path.filter(|path| !path.is_empty()).map(Arc::from)));
        argument
    }

    /// An input that has no one value, such as a loop's state.
    pub(crate) fn unknown(&mut self, ty: Type) -> Tensor {
        let argument = Tensor::with_state(ty, State::Argument(None));
        self.arguments.push((argument.clone(), None));
        argument
    }

    /// A copy of `tree` whose tensors are such inputs.
    pub(crate) fn unknowns<T: Tree>(&mut self, tree: &T) -> T {
        tree.map(|tensor| match tensor.intact() {
            Ok(()) => self.unknown(tensor.ty().clone()),
            Err(error) => Tensor::fail(error),
        })
    }

    /// Makes this the trace of a loop's body, whose next input is the number of the iteration.
    pub(crate) fn count_iterations(&mut self) {
        let index = self.unknown(Type::scalar(DType::I32));
        FRAMES.with_borrow_mut(|frames| {
            let frame = frames.last_mut().expect("a trace has a frame");
            frame.iteration = Some(Iteration { start: self.start, index });
        });
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        FRAMES.with_borrow_mut(Vec::pop);
        for (argument, _) in &self.arguments {
            argument.set(State::Failed(Error::Escaped.into()));
        }
    }
}

impl Traced {
    /// Adds `op`, with the graph as its region, on `operands` and the captured tensors.
    #[track_caller]
    pub(crate) fn call(self, name: &str, op: Op, operands: &[&Tensor]) -> Result<Vec<Tensor>> {
        let operands: Vec<_> = operands.iter().copied().chain(&self.captured).collect();
        let region = vec![Arc::new(self.graph)];
        let build = |b: &mut Builder, x: &[Value]| Ok(b.node(op, x, region));
        Tensor::try_apply(name, &operands, self.mesh, build)
    }
}

#[track_caller]
pub(crate) fn current_line() -> Source {
    LINE.with_borrow(Clone::clone).unwrap_or(Source::caller())
}

pub(crate) fn current_scope() -> Option<Arc<str>> {
    SCOPE.with_borrow(Clone::clone)
}

/// The loops whose bodies are being traced, from the outermost.
pub(crate) fn enclosing_loops() -> Vec<Iteration> {
    FRAMES.with_borrow(|frames| frames.iter().filter_map(|frame| frame.iteration.clone()).collect())
}

/// Keeps `error` until it is [reported](report_stray_error), unless an earlier one waits.
pub(crate) fn keep_stray_error(error: Error) {
    STRAY_ERROR.with_borrow_mut(|stray| _ = stray.get_or_insert(error));
}

/// Fails while a stray error waits, since what is made meanwhile may rest on a wrong size.
pub(crate) fn stray_error() -> Result<()> {
    STRAY_ERROR.with_borrow(Clone::clone).map_or(Ok(()), Err)
}

/// Hands the stray error to a caller that returns it to the user.
pub(crate) fn report_stray_error() -> Result<()> {
    STRAY_ERROR.take().map_or(Ok(()), Err)
}

pub(crate) fn record_error(error: &Error) {
    FRAMES.with_borrow_mut(|frames| {
        if let Some(frame) = frames.last_mut() {
            frame.error.get_or_insert_with(|| error.clone());
        }
    });
}

/// Tells every trace in progress that the caller reads a value.
#[track_caller]
pub(crate) fn note_read() -> Result<()> {
    let place = Source::caller();
    FRAMES.with_borrow_mut(|frames| {
        for frame in frames.iter_mut() {
            frame.first_read.get_or_insert_with(|| place.clone());
        }
        let Some(frame) = frames.iter_mut().find(|frame| frame.forbids_reads) else {
            return Ok(());
        };
        let error = Error::GraphBreak { place };
        frame.error.get_or_insert_with(|| error.clone());
        Err(error)
    })
}
