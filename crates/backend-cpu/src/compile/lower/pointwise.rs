//! Elementwise ops, reductions and copies as loops of an instruction or two.

use meshloom_ir::{
    Activation, BinaryOp, Composite, DType, Direction, Op, Reducer, Type, UnaryOp, WindowDim,
};
use meshloom_kernels::Routine;

use super::Lowering;
use crate::compile::loop_order::shared_order;
use crate::plan::{Instruction, Kernel, Loop, Store};
use crate::view::View;

/// Whether loops can hold elements of this type.
pub(crate) fn fits_word(dtype: DType) -> bool {
    matches!(dtype, DType::Bool | DType::I32 | DType::U32) || is_float(dtype)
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

    pub(super) fn pointwise(&mut self, op: &Op, x: &[View], ty: &Type) -> Option<View> {
        if !fits_word(ty.dtype) || !x.iter().all(|view| fits_word(view.dtype)) {
            return None;
        }
        let mut code = Code::loading(x.len());
        let value = code.op(op, x[0].dtype)?;
        let value = match ty.dtype {
            DType::BF16 => code.apply(Routine::RoundToBf16, &[value]),
            DType::F16 => code.apply(Routine::RoundToF16, &[value]),
            _ => value,
        };
        // Along a dimension that every operand repeats, the result repeats too.
        let varies = |dim: usize| x.iter().any(|view| view.strides[dim] != 0);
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
    is_float(dtype) && matches!(reducer, Reducer::Sum | Reducer::Max | Reducer::Min)
}

/// The instructions of a loop so far. The first values are the operands.
struct Code(Vec<Instruction>);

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

    fn apply(&mut self, routine: Routine, operands: &[usize]) -> usize {
        self.0.push(Instruction::Apply(routine, operands.into()));
        self.0.len() - 1
    }

    /// Applies `routine` to the first operand and a constant.
    fn with_word(&mut self, routine: Routine, word: u32) -> usize {
        self.0.push(Instruction::Word(word));
        self.apply(routine, &[0, self.0.len() - 1])
    }

    /// Adds the instructions of `op`, whose first operand is of type `dtype`.
    fn op(&mut self, op: &Op, dtype: DType) -> Option<usize> {
        let operands: Vec<_> = (0..self.0.len()).collect();
        let routine = match op {
            Op::Unary(UnaryOp::Not) => {
                return Some(
                    self.with_word(Routine::Xor, if dtype == DType::Bool { 1 } else { u32::MAX }),
                );
            }
            Op::Unary(op) if is_float(dtype) => unary(*op)?,
            Op::Binary(op) => binary(*op, dtype)?,
            Op::Compare(direction) => {
                let flip = matches!(direction, Direction::Gt | Direction::Ge);
                return Some(
                    self.apply(compare(*direction, dtype), if flip { &[1, 0] } else { &[0, 1] }),
                );
            }
            Op::Select => Routine::Select,
            Op::Convert(to) => match (dtype, *to) {
                (from, DType::Bool) => {
                    return Some(self.with_word(compare(Direction::Ne, from), 0));
                }
                (from, to) if is_float(from) == is_float(to) => return Some(0),
                (_, DType::I32) => Routine::FloatToSigned,
                (_, DType::U32) => return None,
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
        _ => return None,
    })
}

fn binary(op: BinaryOp, dtype: DType) -> Option<Routine> {
    if is_float(dtype) {
        return Some(match op {
            BinaryOp::Add => Routine::Add,
            BinaryOp::Sub => Routine::Subtract,
            BinaryOp::Mul => Routine::Multiply,
            BinaryOp::Div => Routine::Divide,
            BinaryOp::Pow => Routine::Power,
            BinaryOp::Max => Routine::Maximum,
            BinaryOp::Min => Routine::Minimum,
            _ => return None,
        });
    }
    Some(match (op, dtype) {
        (BinaryOp::Or, _) | (BinaryOp::Add | BinaryOp::Max, DType::Bool) => Routine::Or,
        (BinaryOp::And, _) | (BinaryOp::Mul | BinaryOp::Min, DType::Bool) => Routine::And,
        (BinaryOp::Xor, _) => Routine::Xor,
        (BinaryOp::Add, _) => Routine::IntegerAdd,
        (BinaryOp::Sub, _) => Routine::IntegerSubtract,
        (BinaryOp::Mul, _) => Routine::IntegerMultiply,
        (BinaryOp::Max, DType::I32) => Routine::SignedMaximum,
        (BinaryOp::Min, DType::I32) => Routine::SignedMinimum,
        (BinaryOp::ShiftLeft, _) => Routine::ShiftLeft,
        (BinaryOp::ShiftRightLogical, _) => Routine::ShiftRight,
        _ => return None,
    })
}

/// The routine for a comparison whose operands are exchanged if it asks for the greater.
fn compare(direction: Direction, dtype: DType) -> Routine {
    use Routine::*;
    let [equal, unequal, less, at_most] = match dtype {
        DType::I32 => [IntegerEqual, IntegerNotEqual, SignedLess, SignedLessOrEqual],
        DType::U32 | DType::Bool => {
            [IntegerEqual, IntegerNotEqual, UnsignedLess, UnsignedLessOrEqual]
        }
        _ => [Equal, NotEqual, Less, LessOrEqual],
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
