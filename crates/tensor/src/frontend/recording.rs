//! For a front end that does not trace: it records ops as they come, and decides later which of them
//! form a program, or the body of a gradient.

use std::sync::{Arc, OnceLock};

use meshloom_ir::{Builder, Graph, Origin, Source, Value};
use meshloom_mesh::Mesh;
use smallvec::smallvec;

use crate::flatten::Ancestry;
use crate::tensor::{Node, State, tick};
use crate::trace::LINE;
use crate::{Result, Tensor};

/// A point in the order in which tensors are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Moment(u64);

impl Moment {
    /// After every tensor so far, and before any other.
    pub fn now() -> Self {
        Self(tick())
    }
}

/// When `tensor` was made. Only its clones have the same.
pub fn identity(tensor: &Tensor) -> Moment {
    Moment(tensor.0.born)
}

/// Whether `tensor` is a result of ops that have not run.
pub fn is_lazy(tensor: &Tensor) -> bool {
    matches!(*tensor.state(), State::Pending { .. })
}

/// Runs `body`, whose ops and errors get `line` in place of a line of Rust.
pub fn at_line<R>(line: Source, body: impl FnOnce() -> R) -> R {
    struct Restore(Option<Source>);
    impl Drop for Restore {
        fn drop(&mut self) {
            LINE.set(self.0.take());
        }
    }
    let _restore = Restore(LINE.replace(Some(line)));
    body()
}

/// Records any ops of the IR. `build` gives the results, or the rule that the operands break, for an
/// error that names `name`. Its constraints refer to `mesh`.
#[track_caller]
pub fn op(
    name: &str,
    operands: &[&Tensor],
    mesh: Option<Mesh>,
    build: impl FnOnce(&mut Builder, &[Value]) -> Result<Vec<Value>, String>,
) -> Result<Vec<Tensor>> {
    Tensor::try_apply(name, operands, mesh, build)
}

/// Makes `tensor`, its clones and all ops that read it take their value from `to`, which must have the
/// same value or have failed. Whatever `tensor` was made from is let go.
pub fn redirect(tensor: &Tensor, to: &Tensor) {
    let state = to.state().clone();
    match state {
        State::Ready { array, .. } => tensor.hold(array),
        State::Pending { .. } => {
            let graph = Graph::build(std::slice::from_ref(to.ty()), |_, x| x.to_vec());
            let node = Node {
                born: tick(),
                graph: graph.expect("a tensor's type is valid"),
                operands: smallvec![to.clone()],
                origin: Origin::default(),
                mesh: None,
                results: OnceLock::from(smallvec![Arc::downgrade(&tensor.0)]),
            };
            tensor.set(State::Pending { node: Arc::new(node), index: 0 });
        }
        other => tensor.set(other),
    }
}

/// The recorded ops that some tensors depend on.
///
/// ```
/// use meshloom_ir::Op;
/// use meshloom_tensor::Tensor;
/// use meshloom_tensor::frontend::{self, Recording};
///
/// let _current = meshloom_runtime::Runtime::new("reference")?.enter();
/// let x = Tensor::scalar(3f32);
/// let square = [x.square()];
///
/// // Differentiate after the fact.
/// let recording = Recording::new(&square, None, |_| false)?;
/// let body = recording.graph(recording.leaves(), &square)?;
/// let results = frontend::op("gradient", &[&x], None, |b, x| {
///     Ok(b.node(Op::Gradient { wrt: 1 }, x, vec![body.into()]).into_vec())
/// })?;
/// assert_eq!(results[1].item::<f32>()?, 6.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Recording(Ancestry);

impl Recording {
    /// Searches back from `outputs`. It stops at data, at the results of ops from before `since`, and
    /// at each tensor that `is_leaf`.
    #[track_caller]
    pub fn new(
        outputs: &[Tensor],
        since: Option<Moment>,
        is_leaf: impl Fn(&Tensor) -> bool,
    ) -> Result<Self> {
        Ancestry::up_to(outputs, since.map(|moment| moment.0), &is_leaf).map(Self)
    }

    /// The tensors at which the search stopped.
    pub fn leaves(&self) -> &[Tensor] {
        &self.0.leaves
    }

    /// Whether the outputs depend on `tensor`, and it is no leaf.
    pub fn computes(&self, tensor: &Tensor) -> bool {
        self.0.computes(tensor)
    }

    /// The results of these ops that anything else still holds, the outputs among them.
    pub fn held_results(&self) -> Vec<Tensor> {
        self.0.held_elsewhere()
    }

    /// The mesh of the marks, or an error if they are on different devices.
    pub fn mesh(&self) -> Result<Option<Mesh>> {
        self.0.only_mesh()
    }

    /// The graph from `inputs`, which include the leaves, to `outputs`, which the search has met.
    pub fn graph(&self, inputs: &[Tensor], outputs: &[Tensor]) -> Result<Graph> {
        let inputs: Vec<_> = inputs.iter().map(|input| (input.clone(), None)).collect();
        self.0.graph(&inputs, outputs)
    }
}
