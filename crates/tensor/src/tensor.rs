//! The handle, and what may lie behind it.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use meshloom_ir::{Builder, DType, Graph, Origin, Type, Value};
use meshloom_mesh::Mesh;
use meshloom_runtime::{Array, DataSource, Runtime};
use meshloom_sharding::Placement;
use smallvec::SmallVec;

use crate::{Error, Result, Role, evaluate, op_name, role, trace};

/// A cheap handle to an immutable tensor, which is computed when it is needed.
///
/// An op never returns an error. A bad one gives a failed tensor, which carries the error and the
/// caller's line through every later op, to the first method that returns a `Result`.
#[derive(Clone)]
pub struct Tensor(pub(crate) Arc<Cell>, pub(crate) Role);

pub(crate) struct Cell {
    pub(crate) ty: Type,
    /// When it was made, on the [`tick`] clock.
    pub(crate) born: u64,
    failed: bool,
    state: Mutex<State>,
}

#[derive(Clone)]
pub(crate) enum State {
    /// On devices. `moved` is a copy in the placement that a program last wanted.
    Ready {
        array: Array,
        moved: Option<Box<Array>>,
    },
    /// Not read or allocated until a program says where it wants it.
    Deferred {
        source: Arc<dyn DataSource>,
        mark: Mark,
    },
    /// A result of ops that have not run.
    Pending {
        node: Arc<Node>,
        index: usize,
    },
    /// An input of a function that is being traced, and what it stands for in this call.
    Argument(Option<Tensor>),
    Failed(Box<Error>),
}

/// What has been said of where deferred data should go.
#[derive(Clone)]
pub(crate) enum Mark {
    None,
    At(Placement),
    /// Wherever on this mesh auto-sharding finds best.
    Auto(Mesh),
}

/// One call of a tensor method, as the few ops that it takes.
pub(crate) struct Node {
    pub(crate) born: u64,
    pub(crate) graph: Graph,
    pub(crate) operands: SmallVec<[Tensor; 2]>,
    /// The caller's line, and the scope around it.
    pub(crate) origin: Origin,
    /// The mesh that its constraints and collectives refer to.
    pub(crate) mesh: Option<Mesh>,
    pub(crate) results: OnceLock<SmallVec<[Weak<Cell>; 1]>>,
}

/// What an op's builder gives, or the rule that its operands break.
pub(crate) type Checked<T = Value> = std::result::Result<T, String>;

/// The rule that was broken, without the name of the IR's op, which the user did not write.
pub(crate) fn problem_of(error: meshloom_ir::Error) -> String {
    match error {
        meshloom_ir::Error::Op { problem, .. } => problem,
        other => other.to_string(),
    }
}

/// A clock that orders the making of tensors.
pub(crate) fn tick() -> u64 {
    static CLOCK: AtomicU64 = AtomicU64::new(0);
    CLOCK.fetch_add(1, Ordering::Relaxed)
}

impl Tensor {
    /// The element type and the shape.
    pub fn ty(&self) -> &Type {
        &self.0.ty
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.ty().dtype
    }

    /// The sizes of the dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.ty().shape
    }

    /// The number of dimensions.
    pub fn rank(&self) -> usize {
        self.ty().rank()
    }

    /// The size of one dimension; `-1` is the last. Those of a failed tensor read as ones.
    ///
    /// A size cannot carry an error, so asking for a dimension that does not exist fails the
    /// function that is being traced. Outside one, it fails every tensor that this thread makes,
    /// until a read, a [`check`](Self::check) or a compiled call has returned the error.
    #[track_caller]
    pub fn dim(&self, dim: impl crate::Dim) -> usize {
        match dim.resolve(self.rank()) {
            Ok(dim) => self.shape()[dim],
            Err(problem) => self.complain(problem, 1),
        }
    }

    /// The sizes of exactly `N` dimensions. Those of a failed tensor read as ones. Another rank is
    /// an error, which surfaces as that of [`dim`](Self::dim) does.
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> [usize; N] {
        match self.shape().try_into() {
            Ok(sizes) => sizes,
            Err(_) => self.complain(format!("expected {N} dimensions"), [1; N]),
        }
    }

    /// The error that the tensor carries, if it has failed. Nothing is computed.
    pub fn check(&self) -> Result<()> {
        trace::report_stray_error()?;
        self.intact()
    }

    /// Like [`check`](Self::check), for a caller that cannot return the error to the user.
    pub(crate) fn intact(&self) -> Result<()> {
        match &*self.state() {
            State::Failed(error) => Err((**error).clone()),
            _ => Ok(()),
        }
    }

    /// A failed tensor, for an op of your own whose operands are wrong.
    #[track_caller]
    pub fn invalid(problem: impl ToString) -> Self {
        Self::fail(Error::invalid(problem))
    }

    pub(crate) fn with_state(ty: Type, state: State) -> Self {
        let failed = matches!(state, State::Failed(_));
        Self::of_cell(Arc::new(Cell { ty, born: tick(), failed, state: Mutex::new(state) }))
    }

    pub(crate) fn of_cell(cell: Arc<Cell>) -> Self {
        Self(cell, Role::Ordinary)
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.state()
    }

    /// Replaces the state. The old one is dropped outside the lock.
    pub(crate) fn set(&self, state: State) {
        let _old = std::mem::replace(&mut *self.state(), state);
    }

    /// A tensor that carries `error`, which a trace in progress learns of too.
    pub(crate) fn fail(error: Error) -> Self {
        assert!(!Runtime::current_debugging().strict, "{error}");
        trace::record_error(&error);
        Self::with_state(Type::scalar(DType::F32), State::Failed(error.into()))
    }

    /// One result of `operands`, which `build` computes with the IR's builder.
    #[track_caller]
    pub(crate) fn apply(
        name: &str,
        operands: &[&Self],
        build: impl FnOnce(&mut Builder, &[Value]) -> Checked,
    ) -> Self {
        let [result] = Self::apply_many(name, operands, |b, x| Ok([build(b, x)?]));
        result
    }

    #[track_caller]
    pub(crate) fn apply_many<const N: usize>(
        name: &str,
        operands: &[&Self],
        build: impl FnOnce(&mut Builder, &[Value]) -> Checked<[Value; N]>,
    ) -> [Self; N] {
        match Self::try_apply(name, operands, None, build) {
            Ok(results) => std::array::from_fn(|index| results[index].clone()),
            Err(error) => std::array::repeat(Self::fail(error)),
        }
    }

    #[track_caller]
    pub(crate) fn try_apply<R: IntoIterator<Item = Value>>(
        name: &str,
        operands: &[&Self],
        mesh: Option<Mesh>,
        build: impl FnOnce(&mut Builder, &[Value]) -> Checked<R>,
    ) -> Result<Vec<Self>> {
        trace::stray_error()?;
        operands.iter().try_for_each(|operand| operand.intact())?;
        let origin = Origin::new(trace::current_line(), trace::current_scope());
        let mut b = Builder::at(origin.clone());
        let inputs = b.inputs(operands.iter().map(|operand| operand.ty().clone()));
        let graph =
            build(&mut b, &inputs).and_then(|results| b.finish(results).map_err(problem_of));
        let graph = graph.map_err(|problem| {
            let problem = format!("{}: {problem}", op_name::describe(name, operands));
            Error::Invalid { place: origin.source.clone(), problem }
        })?;
        let roles = role::of_results(&graph, operands);
        let (types, operands) =
            (graph.types(graph.outputs()), operands.iter().copied().cloned().collect());
        let node = Arc::new(Node {
            born: tick(),
            graph,
            operands,
            origin,
            mesh,
            results: OnceLock::new(),
        });
        let mut results = Vec::with_capacity(types.len());
        for (index, ty) in types.into_iter().enumerate() {
            let state = State::Pending { node: node.clone(), index };
            results.push(Self::with_state(ty, state).with_role(roles[index]));
        }
        node.results
            .get_or_init(|| results.iter().map(|result| Arc::downgrade(&result.0)).collect());
        drop(node);
        if Runtime::current_debugging().eager && !trace::is_tracing() {
            evaluate::all(&results)?;
        }
        Ok(results)
    }

    /// Reports a wrong question about the shape to the trace or the thread, since a size cannot carry an error.
    #[track_caller]
    fn complain<T>(&self, problem: String, stand_in: T) -> T {
        if !self.0.failed {
            let error = Error::invalid(format!("the shape of {}: {problem}", self.ty()));
            Self::fail(error.clone());
            if !trace::is_tracing() {
                trace::keep_stray_error(error);
            }
        }
        stand_in
    }
}

/// A failed tensor, which hands the error on to whatever is computed from it.
impl From<Error> for Tensor {
    fn from(error: Error) -> Self {
        Self::fail(error)
    }
}

impl Cell {
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

// A long lazy chain would overflow the stack if each node dropped the next.
impl Drop for Node {
    fn drop(&mut self) {
        let mut orphans = std::mem::take(&mut self.operands);
        while let Some(tensor) = orphans.pop() {
            let state = Arc::into_inner(tensor.0).and_then(|cell| cell.state.into_inner().ok());
            if let Some(State::Pending { node, .. }) = state
                && let Some(mut node) = Arc::into_inner(node)
            {
                orphans.append(&mut node.operands);
            }
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.state() {
            State::Ready { array, .. } => write!(f, "Tensor({array:?})"),
            State::Deferred { mark: Mark::At(at), .. } => {
                write!(f, "Tensor({} as {at})", self.ty())
            }
            State::Failed(error) => write!(f, "Tensor(failed: {error})"),
            _ => write!(f, "Tensor({})", self.ty()),
        }
    }
}
