//! Elementwise ops, reductions and copies as loops of an instruction or two.

use meshloom_ir::{
    Activation, BinaryOp, Composite, DType, Direction, Op, Reducer, Type, UnaryOp, WindowDim,
};
use meshloom_kernels::Routine;

use super::Lowering;
use crate::compile::loop_order::shared_order;
use crate::plan::{Instruction, Kernel, Loop, Store};
use crate::view::View;

/// Whether loops can hold elements of this type. A narrow integer is extended to a word, with its
/// sign if it has one.
pub(crate) fn fits_word(dtype: DType) -> bool {
    dtype.bytes() <= 4
}

/// Whether a loop holds elements of this type as `f32`.
fn is_float(dtype: DType) -> bool {
    dtype.accumulator() == DType::F32
}

impl Lowering<'_> {
    pub(super) fn copy(&mut self, from: &View, to: &View) {
        if to.elements() > 0 {
            let kernel =
                if fits_word(to.dtype) { Code::loading(1).store(0, None) } else { Kernel::Copy };
            self.push(kernel, vec![from.clone()], vec![to.clone()]);
        }
    }

    /// Along a dimension that every operand repeats, the result repeats too.
    pub(super) fn pointwise(&mut self, op: &Op, x: &[View], ty: &Type) -> Option<View> {
        self.pointwise_along(op, x, ty, |dim| x.iter().any(|view| view.strides[dim] != 0))
    }

    /// Computes the result along the dimensions that `varies` names, and repeats it along the others.
    pub(super) fn pointwise_along(
        &mut self,
        op: &Op,
        x: &[View],
        ty: &Type,
        varies: impl Fn(usize) -> bool,
    ) -> Option<View> {
        if !fits_word(ty.dtype) || !x.iter().all(|view| fits_word(view.dtype)) {
            return None;
        }
        let mut code = Code::loading(x.len());
        let value = code.op(op, x[0].dtype)?;
        let value = match ty.dtype {
            DType::BF16 => code.apply(Routine::RoundToBf16, &[value]),
            DType::F16 => code.apply(Routine::RoundToF16, &[value]),
            dtype if dtype.is_integer() && *op != Op::Select => code.wrapped(value, dtype),
            _ => value,
        };
        let dims: Vec<_> = (0..ty.rank()).collect();
        let shape: Vec<_> =
            dims.iter().map(|&dim| if varies(dim) { ty.shape[dim] } else { 1 }).collect();
        let shrink = |view: &View| view.with_dims(shape.iter().copied().zip(view.strides.clone()));
        let out = self.fresh_for(&ty.with_shape(&shape[..]), shared_order(x).as_deref());
        self.push(code.store(value, None), x.iter().map(shrink).collect(), vec![out.clone()]);
        Some(out.broadcast(&ty.shape, &dims))
    }

    pub(super) fn reduce(
        &mut self,
        x: &View,
        dims: &[usize],
        reducer: Reducer,
        ty: &Type,
    ) -> Option<View> {
        reduces(reducer, ty.dtype).then(|| {
            let reducer = on_numbers(reducer, ty.dtype);
            let kept: Vec<_> = (0..x.rank()).filter(|dim| !dims.contains(dim)).collect();
            let out = self.fresh(ty);
            let kernel = Code::loading(1).store(0, Some(reducer));
            self.push(kernel, vec![x.clone()], vec![out.broadcast(&x.shape, &kept)]);
            out
        })
    }

    pub(super) fn reduce_window(
        &mut self,
        x: &View,
        window: &[WindowDim],
        reducer: Reducer,
        ty: &Type,
    ) -> Option<View> {
        if !reduces(reducer, ty.dtype) || window.iter().any(|window| window.size == 0) {
            return None;
        }
        let rank = x.rank();
        let windows = self.windows(x, 0, window, reducer.identity(x.dtype))?;
        // With the taps outermost, the inner loops run along the result.
        let taps_first = windows.permuted(&(rank..2 * rank).chain(0..rank).collect::<Vec<_>>());
        self.reduce(&taps_first, &(0..rank).collect::<Vec<_>>(), reducer, ty)
    }
}

fn reduces(reducer: Reducer, dtype: DType) -> bool {
    fits_word(dtype) && reducer != Reducer::Region
}

/// The reducer that does the same when bools are taken as the numbers 0 and 1.
pub(super) fn on_numbers(reducer: Reducer, dtype: DType) -> Reducer {
    if dtype == DType::Bool && reducer == Reducer::Sum { Reducer::Max } else { reducer }
}

/// The instructions of a loop so far. The first values are the operands.
pub(super) struct Code(Vec<Instruction>);

impl Code {
    fn loading(operands: usize) -> Self {
        Self((0..operands).map(Instruction::Load).collect())
    }

    fn store(self, value: usize, reducer: Option<Reducer>) -> Kernel {
        Kernel::Loop(Loop {
            instructions: self.0,
            stores: vec![Store { value, reducer }],
            ..Loop::default()
        })
    }

    pub(super) fn apply(&mut self, routine: Routine, operands: &[usize]) -> usize {
        self.0.push(Instruction::Apply(routine, operands.into()));
        self.0.len() - 1
    }

    /// Applies `routine` to a value and a constant.
    pub(super) fn with_word(&mut self, routine: Routine, value: usize, word: u32) -> usize {
        self.0.push(Instruction::Word(word));
        self.apply(routine, &[value, self.0.len() - 1])
    }

    /// Adds the instructions of `op`, whose first operand is of type `dtype`.
    fn op(&mut self, op: &Op, dtype: DType) -> Option<usize> {
        let operands: Vec<_> = (0..self.0.len()).collect();
        let routine = match op {
            Op::Unary(op) if is_float(dtype) => unary(*op)?,
            Op::Unary(op) => return self.integer_unary(*op, dtype),
            Op::Binary(op) if is_float(dtype) => binary(*op)?,
            Op::Binary(op) => return self.integer_binary(*op, dtype),
            Op::Compare(direction) => {
                let flip = matches!(direction, Direction::Gt | Direction::Ge);
                return Some(
                    self.apply(compare(*direction, dtype), if flip { &[1, 0] } else { &[0, 1] }),
                );
            }
            Op::Select => Routine::Select,
            Op::Convert(to) => match (dtype, *to) {
                (from, DType::Bool) => {
                    return Some(self.with_word(compare(Direction::Ne, from), 0, 0));
                }
                (from, to) if is_float(from) == is_float(to) => return Some(0),
                (_, to) if to.is_integer() => return Some(self.float_to_integer(to)),
                (DType::U32, _) => Routine::UnsignedToFloat,
                _ => Routine::SignedToFloat,
            },
            Op::Composite(Composite::Activation(kind)) => activation(*kind)?[0],
            Op::Composite(Composite::ActivationBackward(kind)) => activation(*kind)?[1],
            Op::Composite(Composite::Threefry) => Routine::Threefry,
            _ => return None,
        };
        Some(self.apply(routine, &operands))
    }
}

fn unary(op: UnaryOp) -> Option<Routine> {
    Some(match op {
        UnaryOp::Neg => Routine::Negate,
        UnaryOp::Abs => Routine::Abs,
        UnaryOp::Floor => Routine::Floor,
        UnaryOp::Sqrt => Routine::Sqrt,
        UnaryOp::Rsqrt => Routine::Rsqrt,
        UnaryOp::Exp => Routine::Exp,
        UnaryOp::Log => Routine::Log,
        UnaryOp::Log1p => Routine::Log1p,
        UnaryOp::Logistic => Routine::Sigmoid,
        UnaryOp::Sin => Routine::Sin,
        UnaryOp::Cos => Routine::Cos,
        UnaryOp::Tanh => Routine::Tanh,
        UnaryOp::Erf => Routine::Erf,
        UnaryOp::Erfc => Routine::Erfc,
        UnaryOp::ErfInv => Routine::ErfInv,
        UnaryOp::Sign => Routine::Sign,
        UnaryOp::Ceil => Routine::Ceil,
        UnaryOp::Round => Routine::Round,
        UnaryOp::RoundEven => Routine::RoundEven,
        UnaryOp::Expm1 => Routine::Expm1,
        UnaryOp::Cbrt => Routine::Cbrt,
        UnaryOp::Tan => Routine::Tan,
        UnaryOp::Asin => Routine::Asin,
        UnaryOp::Acos => Routine::Acos,
        UnaryOp::Atan => Routine::Atan,
        UnaryOp::Sinh => Routine::Sinh,
        UnaryOp::Cosh => Routine::Cosh,
        UnaryOp::Asinh => Routine::Asinh,
        UnaryOp::Acosh => Routine::Acosh,
        UnaryOp::Atanh => Routine::Atanh,
        UnaryOp::Not | UnaryOp::Popcount | UnaryOp::LeadingZeros => return None,
    })
}

fn binary(op: BinaryOp) -> Option<Routine> {
    Some(match op {
        BinaryOp::Add => Routine::Add,
        BinaryOp::Sub => Routine::Subtract,
        BinaryOp::Mul => Routine::Multiply,
        BinaryOp::Div => Routine::Divide,
        BinaryOp::Rem => Routine::Remainder,
        BinaryOp::Pow => Routine::Power,
        BinaryOp::Max => Routine::Maximum,
        BinaryOp::Min => Routine::Minimum,
        BinaryOp::Atan2 => Routine::Atan2,
        _ => return None,
    })
}

/// The routine for a comparison whose operands are exchanged if it asks for the greater.
fn compare(direction: Direction, dtype: DType) -> Routine {
    use Routine::*;
    let [equal, unequal, less, at_most] = match dtype {
        _ if dtype.is_float() => [Equal, NotEqual, Less, LessOrEqual],
        _ if dtype.is_signed() => [IntegerEqual, IntegerNotEqual, SignedLess, SignedLessOrEqual],
        _ => [IntegerEqual, IntegerNotEqual, UnsignedLess, UnsignedLessOrEqual],
    };
    match direction {
        Direction::Eq => equal,
        Direction::Ne => unequal,
        Direction::Lt | Direction::Gt => less,
        Direction::Le | Direction::Ge => at_most,
    }
}

/// The forward and the backward routine.
fn activation(kind: Activation) -> Option<[Routine; 2]> {
    Some(match kind {
        Activation::Gelu => [Routine::Gelu, Routine::GeluBackward],
        Activation::GeluTanh => [Routine::GeluTanh, Routine::GeluTanhBackward],
        Activation::Silu => [Routine::Silu, Routine::SiluBackward],
        _ => return None,
    })
}
