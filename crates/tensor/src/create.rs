//! Making tensors. Nothing is allocated on a device until a program needs it there.

use std::sync::Arc;

use meshloom_ir::{DType, Element, Literal, Op, Scalar, Shape, Type};
use meshloom_runtime::{DataSource, Region};

use crate::tensor::{Mark, State};
use crate::{OpName, Tensor, trace};

/// Constructors.
impl Tensor {
    /// A tensor of `values` in row-major order.
    #[track_caller]
    pub fn new<T: Element>(shape: impl Into<Shape>, values: &[T]) -> Self {
        match Literal::new(shape, values) {
            Ok(data) => data.into(),
            Err(error) => Self::invalid(error),
        }
    }

    /// A tensor without dimensions. As an argument of a compiled function it is data, so a new
    /// value never recompiles.
    pub fn scalar<T: Element>(value: T) -> Self {
        Literal::scalar(T::DTYPE, value).into()
    }

    /// A tensor of type `ty` whose elements `source` gives when a device needs them.
    #[track_caller]
    pub fn deferred(ty: Type, source: impl DataSource + 'static) -> Self {
        if let Err(error) = trace::stray_error() {
            return Self::fail(error);
        }
        match ty.check() {
            Ok(()) => {
                Self::with_state(ty, State::Deferred { source: Arc::new(source), mark: Mark::None })
            }
            Err(error) => Self::invalid(error),
        }
    }

    /// One number everywhere.
    #[track_caller]
    pub fn full(dtype: DType, shape: impl Into<Shape>, value: impl Into<Scalar>) -> Self {
        let ty = Type::new(dtype, shape);
        if trace::is_tracing() {
            return Self::apply("full", &[], |b, _| Ok(b.full(ty, value)));
        }
        let element = Literal::scalar(dtype, value);
        Self::deferred(ty, move |_: &Region, out: &mut [u8]| {
            let bytes = element.bytes();
            if bytes.iter().all(|&byte| byte == 0) {
                out.fill(0);
            } else {
                for slot in out.chunks_exact_mut(bytes.len()) {
                    slot.copy_from_slice(bytes);
                }
            }
            Ok(())
        })
    }

    /// Zeros in `f32`.
    #[track_caller]
    pub fn zeros(shape: impl Into<Shape>) -> Self {
        let _name = OpName::enter("zeros", &[]);
        Self::full(DType::F32, shape, 0)
    }

    /// Ones in `f32`.
    #[track_caller]
    pub fn ones(shape: impl Into<Shape>) -> Self {
        let _name = OpName::enter("ones", &[]);
        Self::full(DType::F32, shape, 1)
    }

    /// Zeros of this tensor's type, in its placement.
    #[must_use]
    #[track_caller]
    pub fn zeros_like(&self) -> Self {
        if self.intact().is_err() {
            return self.clone();
        }
        let zeros = Self::full(self.dtype(), self.shape(), 0);
        match self.placement() {
            Some(placement) => zeros.reshard(&placement),
            None => zeros,
        }
    }

    /// Each element's index along `dim`.
    #[track_caller]
    pub fn iota(dtype: DType, shape: impl Into<Shape>, dim: usize) -> Self {
        Self::apply(
            "iota",
            &[],
            |b, _| Ok(b.op(Op::Iota { ty: Type::new(dtype, shape), dim }, &[])),
        )
    }

    /// `0, 1, ..., count - 1` in `i32`.
    #[track_caller]
    pub fn arange(count: usize) -> Self {
        let _name = OpName::enter("arange", &[]);
        Self::iota(DType::I32, [count], 0)
    }

    /// Data that becomes part of every program that uses it, for small tables that never change.
    #[track_caller]
    pub fn constant(data: Literal) -> Self {
        Self::apply("constant", &[], |b, _| Ok(b.constant(data)))
    }
}

impl From<Literal> for Tensor {
    fn from(data: Literal) -> Self {
        Self::deferred(data.ty().clone(), data)
    }
}
