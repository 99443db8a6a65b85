//! Ops whose kernels work on Rust's own number types. Rust has no 16-bit floats, so loops convert
//! those on the way in and out.

use meshloom_ir::{DType, IndexDims, Literal, Op, Reducer, Type};

use super::Lowering;
use super::pointwise::{fits_word, on_numbers};
use crate::compile::cumulative::Cumulative;
use crate::plan::{Kernel, Place};
use crate::run::has_wide_routine;
use crate::view::View;

impl Lowering<'_> {
    /// An elementwise op with 64-bit operands or results.
    pub(super) fn wide(&mut self, op: &Op, x: &[View], ty: &Type) -> Option<View> {
        let dtype = ty.dtype.accumulator();
        let op = if let Op::Convert(_) = op { Op::Convert(dtype) } else { op.clone() };
        if !has_wide_routine(&op, x[x.len() - 1].dtype.accumulator()) {
            return None;
        }
        let mut reads = Vec::new();
        for view in x {
            let view = self.widened(view)?;
            reads.push(if view.varies() { self.dense(&view) } else { self.stored_scalar(&view) });
        }
        let out = self.fresh(&ty.with_dtype(dtype));
        self.push(Kernel::Wide(op), reads, vec![out.clone()]);
        self.converted(&out, ty.dtype)
    }

    pub(super) fn scan(
        &mut self,
        x: &View,
        cumulative: &Cumulative,
        reducer: Reducer,
    ) -> Option<View> {
        let Cumulative { dim, reverse, ref padding } = *cumulative;
        let elements = self.widened(x)?;
        let elements = self.dense(&elements);
        let totals = self.fresh(&elements.ty());
        let kernel = Kernel::Scan { dim, reverse, reducer: on_numbers(reducer, x.dtype) };
        self.push(kernel, vec![elements], vec![totals.clone()]);
        let totals = self.converted(&totals, x.dtype)?;
        let identity = Place::Constant(Literal::scalar(x.dtype, reducer.identity(x.dtype)));
        let identity = self.placed(&Type::scalar(x.dtype), Some(identity));
        Some(self.pad(&totals, &identity, padding))
    }

    pub(super) fn scatter(
        &mut self,
        x: &[View],
        dims: &IndexDims,
        combine: Option<Reducer>,
    ) -> Option<View> {
        let dtype = x[0].dtype;
        let mut operands = x.to_vec();
        if combine.is_some() {
            operands[0] = self.widened(&x[0])?;
            operands[1] = self.widened(&x[1])?;
        }
        let combine = combine.map(|reducer| on_numbers(reducer, dtype));
        let updated = self.update(Kernel::Scatter { dims: dims.clone(), combine }, &operands);
        self.converted(&updated, dtype)
    }

    /// `x` in another element type.
    pub(super) fn converted(&mut self, x: &View, dtype: DType) -> Option<View> {
        let op = Op::Convert(dtype);
        let ty = x.ty().with_dtype(dtype);
        let operands = std::slice::from_ref(x);
        if x.dtype == dtype {
            Some(x.clone())
        } else if fits_word(x.dtype) && fits_word(dtype) {
            self.pointwise(&op, operands, &ty)
        } else {
            self.wide(&op, operands, &ty)
        }
    }

    /// `x`, as `f32` if it is a 16-bit float.
    fn widened(&mut self, x: &View) -> Option<View> {
        self.converted(x, x.dtype.accumulator())
    }

    /// A view that repeats one element, with that element in memory.
    fn stored_scalar(&mut self, view: &View) -> View {
        self.stored(&view.with_dims([])).broadcast(&view.shape, &[])
    }
}
