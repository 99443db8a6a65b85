//! Where a tensor lives.

use std::sync::Arc;

use meshloom_ir::{Literal, Op, Type};
use meshloom_mesh::{Device, Mesh};
use meshloom_runtime::{Array, Resident, Runtime};
use meshloom_sharding::{Constraint, Placement, Spec};

use crate::tensor::{Cell, Mark, State};
use crate::{Error, Result, Tensor, Tree, trace};

/// Layouts. Like every op, these return a new tensor and leave the old one as it is.
impl Tensor {
    /// The same tensor, split over `mesh` as `spec` says.
    ///
    /// Data is placed or resharded. In a compiled function, and on a lazy result, it is a
    /// constraint on the compiler, which gradients inherit.
    #[must_use]
    #[track_caller]
    pub fn mark_sharding(&self, mesh: &Mesh, spec: Spec) -> Self {
        let marked = match (self.intact(), spec.resolve(mesh, self.rank())) {
            (Err(error), _) => Err(error),
            (_, Err(error)) => {
                Err(Error::invalid(format!("mark_sharding of {}: {error}", self.ty())))
            }
            (_, Ok(constraint)) => self.constrained(mesh, constraint),
        };
        marked.unwrap_or_else(Self::fail)
    }

    /// The same tensor in exactly this placement.
    #[must_use]
    #[track_caller]
    pub fn reshard(&self, placement: &Placement) -> Self {
        self.mark_sharding(placement.mesh(), placement.spec())
    }

    /// The same tensor, whole, on one device. This is how a tensor leaves SPMD mode.
    #[must_use]
    #[track_caller]
    pub fn to_device(&self, device: Device) -> Self {
        self.mark_sharding(&Mesh::single(device), Spec::replicated(self.rank()))
    }

    /// The same tensor, whole, on every device of its mesh. A lazy result is computed first.
    #[must_use]
    #[track_caller]
    pub fn clear_sharding(&self) -> Self {
        if trace::is_tracing() {
            let whole = Constraint::from(&meshloom_sharding::Sharding::replicated(self.rank()));
            return Self::apply(
                "clear_sharding",
                &[self],
                |b, x| Ok(b.op(Op::Constrain(whole), x)),
            );
        }
        match self.eval().map(|()| self.placement()) {
            Ok(Some(placement)) => {
                self.mark_sharding(placement.mesh(), Spec::replicated(self.rank()))
            }
            Ok(None) => self.clone(),
            Err(error) => Self::fail(error),
        }
    }

    /// Where the tensor is or will be put. It is `None` for data that is not marked and has not
    /// been used, and for a lazy result until it is [computed](Tree::eval).
    pub fn placement(&self) -> Option<Placement> {
        match &*self.state() {
            State::Ready { array, .. } => Some(array.placement().clone()),
            State::Deferred { mark: Mark::At(placement), .. } => Some(placement.clone()),
            _ => None,
        }
    }

    /// The mesh on which auto-sharding is to place this tensor; see [`Layout::auto`](crate::Layout::auto).
    pub(crate) fn auto_mesh(&self) -> Option<Mesh> {
        match &*self.state() {
            State::Deferred { mark: Mark::Auto(mesh), .. } => Some(mesh.clone()),
            _ => None,
        }
    }

    /// A global tensor of `shape` from one unpadded piece for each of this process's devices, in
    /// the order of the mesh.
    pub fn from_local_shards(
        mesh: &Mesh,
        spec: Spec,
        shape: impl Into<Vec<usize>>,
        pieces: &[Literal],
    ) -> Result<Self> {
        let dtype = pieces.first().map_or(meshloom_ir::DType::F32, |piece| piece.ty().dtype);
        let ty = Type::new(dtype, shape);
        let placement = Placement::new(mesh, spec.resolve(mesh, ty.rank())?.closed());
        Ok(Array::from_shards(&Runtime::current()?, &ty, pieces, &placement)?.into())
    }

    /// Leaves the tensor to auto-sharding on `mesh`, unless it is placed on several devices.
    pub(crate) fn left_open(&self, mesh: &Mesh) -> Result<Self> {
        self.eval()?;
        let source = match self.state().clone() {
            State::Deferred { source, mark: Mark::None | Mark::Auto(_) } => source,
            State::Ready { array, .. } if array.placement().mesh().size() == 1 => Arc::new(array),
            _ => return Ok(self.clone()),
        };
        Ok(Self::with_state(
            self.ty().clone(),
            State::Deferred { source, mark: Mark::Auto(mesh.clone()) },
        ))
    }

    pub(crate) fn held(&self) -> Result<Array> {
        match &*self.state() {
            State::Ready { array, .. } => Ok(array.clone()),
            State::Failed(error) => Err((**error).clone()),
            _ => Err(Error::Escaped),
        }
    }

    pub(crate) fn hold(&self, array: Array) {
        array.register(|| Arc::downgrade(&self.0) as _);
        self.set(State::Ready { array, moved: None });
    }

    #[track_caller]
    pub(crate) fn constrained(&self, mesh: &Mesh, constraint: Constraint) -> Result<Self> {
        let state = self.state().clone();
        let placement = || Placement::new(mesh, constraint.closed());
        let placed: Result<Self> = match state {
            State::Deferred { source, .. } if !trace::is_tracing() => Ok(Self::with_state(
                self.ty().clone(),
                State::Deferred { source, mark: Mark::At(placement()) },
            )),
            State::Ready { array, .. } if !trace::is_tracing() => {
                Ok(array.to(&Runtime::current()?, &placement())?.into())
            }
            _ => {
                let constrain = |b: &mut meshloom_ir::Builder, x: &[_]| {
                    Ok([b.op(Op::Constrain(constraint), x)])
                };
                Ok(Self::try_apply("mark_sharding", &[self], Some(mesh.clone()), constrain)?
                    .remove(0))
            }
        };
        Ok(placed?.with_role(self.role()))
    }
}

impl From<Array> for Tensor {
    fn from(array: Array) -> Self {
        let tensor = Self::with_state(array.ty().clone(), State::Argument(None));
        tensor.hold(array);
        tensor
    }
}

impl Resident for Cell {
    fn replicate(&self, mesh: &Mesh) -> meshloom_runtime::Result<()> {
        if let State::Ready { array, .. } = &mut *self.state() {
            *array =
                array.to(&Runtime::current()?, &Placement::replicated(mesh, self.ty.rank()))?;
        }
        Ok(())
    }
}
