//! What stands behind one of PyTorch's storages, and views of that.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use meshloom::ir::{Builder, DType, Value};
use meshloom::pipeline::Pipelining;
use meshloom::tensor::frontend;
use meshloom::{Mesh, Spec, Tensor};

use crate::error::Result;
use crate::geometry::Geometry;
use crate::view;

/// A mutable cell for an immutable tensor. An in-place op puts a new tensor into it.
pub(crate) struct Storage(Mutex<Contents>);

pub(crate) struct Contents {
    pub(crate) base: Base,
    /// While the value is lazy, the data that it will replace. The program takes that as a donation.
    pub(crate) previous: Option<Tensor>,
    /// The layout that the user asked for, which each new value gets too.
    pub(crate) mark: Option<Mark>,
    /// For a parameter, the layout of its optimizer state, if that is not its own.
    pub(crate) state_mark: Option<Mark>,
    pub(crate) home: Option<Arc<Home>>,
    /// For a parameter, its path in its model.
    pub(crate) name: Option<Arc<str>>,
    /// Whether a gradient flows through the ops that made the value, and those are still recorded.
    pub(crate) is_tracked: bool,
    /// For a leaf of autograd, the copy of the value that the current forward pass reads.
    pub(crate) stand_in: Option<Tensor>,
    /// Whether the value is `0, 1, 2...`.
    pub(crate) is_range: bool,
    /// Whether it is a pipeline's activation, which is not kept past its step.
    pub(crate) is_transient: bool,
    /// Whether it is in the session's list of storages to compute.
    pub(crate) is_listed: bool,
    /// How often it has been written, and how often it had been when its mark was last applied.
    pub(crate) writes: usize,
    pub(crate) marked_at: usize,
}

/// A storage's value, and where its elements lie. They are dense.
#[derive(Clone)]
pub(crate) struct Base {
    pub(crate) value: Tensor,
    pub(crate) geometry: Geometry,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Mark {
    pub(crate) mesh: Mesh,
    pub(crate) spec: Spec,
}

impl Mark {
    pub(crate) fn apply(&self, value: &Tensor) -> Result<Tensor> {
        let marked = value.mark_sharding(&self.mesh, self.spec.clone());
        marked.check()?;
        Ok(marked)
    }
}

/// Where the programs that compute a tensor run. A result inherits it from its operands.
#[derive(Clone)]
pub(crate) struct Home {
    pub(crate) mesh: Mesh,
    /// Whether auto-sharding chooses the layouts that no mark fixes.
    pub(crate) is_auto: bool,
    pub(crate) pipelining: Option<Pipelining>,
}

impl Home {
    /// Of the homes of two operands, the one that says more.
    pub(crate) fn prevailing(a: Option<Arc<Self>>, b: Option<Arc<Self>>) -> Option<Arc<Self>> {
        let weight = |home: &Arc<Self>| (home.pipelining.is_some(), home.is_auto, home.mesh.size());
        // Of equals, `max_by_key` takes the last.
        b.into_iter().chain(a).max_by_key(weight)
    }
}

impl Storage {
    pub(crate) fn new(base: Base) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Contents {
            base,
            previous: None,
            mark: None,
            state_mark: None,
            home: None,
            name: None,
            is_tracked: false,
            stand_in: None,
            is_range: false,
            is_transient: false,
            is_listed: false,
            writes: 0,
            marked_at: 0,
        })))
    }

    /// Only the holder of the session calls this, so it never waits.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn value(&self) -> Tensor {
        self.lock().base.value.clone()
    }
}

/// Whether a gradient flows into an operand, as PyTorch's autograd sees it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    /// It needs none, or gradients are switched off.
    Stopped,
    /// It is a leaf, such as a parameter, or a view of one.
    Leaf,
    /// It was computed from leaves.
    Inner,
    /// The op is part of another, of which autograd sees only the whole. The storage decides.
    AsTracked,
}

/// One of PyTorch's tensors.
#[derive(Clone)]
pub(crate) struct View {
    pub(crate) storage: Arc<Storage>,
    pub(crate) geometry: Geometry,
    pub(crate) dtype: DType,
    pub(crate) flow: Flow,
}

impl View {
    /// The same view, into which no gradient flows.
    pub(crate) fn stopped(&self) -> Self {
        Self { flow: Flow::Stopped, ..self.clone() }
    }
}

/// A view of a storage's value at one time.
#[derive(Clone)]
pub(crate) struct Operand {
    pub(crate) base: Base,
    pub(crate) geometry: Geometry,
    pub(crate) dtype: DType,
    /// Whether the base is `0, 1, 2...`.
    pub(crate) is_range: bool,
}

impl Operand {
    /// All of `value`, in row-major order.
    pub(crate) fn of(value: Tensor) -> Self {
        let geometry = Geometry::contiguous(value.shape());
        let dtype = value.dtype();
        Self { base: Base { value, geometry: geometry.clone() }, geometry, dtype, is_range: false }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.geometry.shape
    }

    pub(crate) fn rank(&self) -> usize {
        self.geometry.rank()
    }

    /// The view's elements.
    pub(crate) fn read(&self) -> Result<Tensor> {
        self.read_as(&self.geometry)
    }

    /// The elements of another view of the same base.
    pub(crate) fn read_as(&self, geometry: &Geometry) -> Result<Tensor> {
        let Base { value, geometry: base } = &self.base;
        if geometry.is_same(base) && self.dtype == value.dtype() {
            return Ok(value.clone());
        }
        self.base.check_view(geometry, self.dtype)?;
        record("view", &[value], |b, x| {
            if geometry.elements() == 0 {
                return b.full(meshloom::ir::Type::new(self.dtype, &geometry.shape[..]), 0);
            }
            let elements = view::read(b, x[0], base, geometry);
            b.bitcast(elements, self.dtype)
        })
    }
}

impl Base {
    /// The value, with `new` in the place of `view`.
    pub(crate) fn written(&self, view: &Geometry, new: &Tensor) -> Result<Tensor> {
        if view.is_same(&self.geometry) && new.dtype() == self.value.dtype() {
            return Ok(new.clone());
        }
        self.check_view(view, new.dtype())?;
        record("copy_", &[&self.value, new], |b, x| {
            let new = b.bitcast(x[1], self.value.dtype());
            view::write(b, x[0], &self.geometry, view, new)
        })
    }

    fn check_view(&self, view: &Geometry, dtype: DType) -> Result<()> {
        let stored = self.value.dtype();
        if dtype.bytes() != stored.bytes() {
            return Err(format!("{stored} cannot be viewed as {dtype}, of another width").into());
        }
        if view.span() > self.geometry.elements() {
            return Err(format!("the view {:?} reaches past its storage", view.shape).into());
        }
        Ok(())
    }
}

/// Records ops of the IR that have one result.
pub(crate) fn record(
    name: &str,
    operands: &[&Tensor],
    build: impl FnOnce(&mut Builder, &[Value]) -> Value,
) -> Result<Tensor> {
    Ok(frontend::op(name, operands, None, |b, x| Ok(vec![build(b, x)]))?.remove(0))
}

/// A lazy tensor of the same value, which a search through the recorded ops can tell from `value`.
pub(crate) fn stand_in_for(value: &Tensor) -> Result<Tensor> {
    record("copy", &[value], |_, x| x[0])
}
