//! The instructions of ops on bools and on integers of up to 32 bits.
//!
//! A narrow integer is computed as a whole word, and [wrapped](Code::wrapped) after each op.

use meshloom_ir::{BinaryOp, DType, Reducer, UnaryOp};
use meshloom_kernels::Routine;

use super::pointwise::Code;

/// The values of a loop that are the op's operands.
const FIRST: usize = 0;
const SECOND: usize = 1;

impl Code {
    pub(super) fn integer_unary(&mut self, op: UnaryOp, dtype: DType) -> Option<usize> {
        let minus_one = u32::MAX;
        Some(match op {
            UnaryOp::Not if dtype == DType::Bool => self.with_word(Routine::Xor, FIRST, 1),
            UnaryOp::Not => self.with_word(Routine::Xor, FIRST, u32::MAX),
            UnaryOp::Neg => self.with_word(Routine::IntegerMultiply, FIRST, minus_one),
            UnaryOp::Abs if dtype.is_signed() => {
                let negated = self.with_word(Routine::IntegerMultiply, FIRST, minus_one);
                self.apply(Routine::SignedMaximum, &[FIRST, negated])
            }
            UnaryOp::Abs => FIRST,
            UnaryOp::Sign if dtype.is_signed() => {
                let raised = self.with_word(Routine::SignedMaximum, FIRST, minus_one);
                self.with_word(Routine::SignedMinimum, raised, 1)
            }
            UnaryOp::Sign => self.with_word(Routine::UnsignedMinimum, FIRST, 1),
            UnaryOp::Popcount => {
                let bits = self.zero_extended(FIRST, dtype);
                self.apply(Routine::Popcount, &[bits])
            }
            UnaryOp::LeadingZeros => {
                let bits = self.zero_extended(FIRST, dtype);
                let zeros = self.apply(Routine::LeadingZeros, &[bits]);
                self.with_word(Routine::IntegerSubtract, zeros, spare_bits(dtype))
            }
            _ => return None,
        })
    }

    pub(super) fn integer_binary(&mut self, op: BinaryOp, dtype: DType) -> Option<usize> {
        use Routine::*;
        let by_sign = |signed, unsigned| if dtype.is_signed() { signed } else { unsigned };
        let routine = match op {
            BinaryOp::Add if dtype == DType::Bool => Or,
            BinaryOp::Add => IntegerAdd,
            BinaryOp::Sub => IntegerSubtract,
            BinaryOp::Mul => IntegerMultiply,
            BinaryOp::Div => by_sign(SignedDivide, UnsignedDivide),
            BinaryOp::Rem => by_sign(SignedRemainder, UnsignedRemainder),
            BinaryOp::Pow => by_sign(SignedPower, UnsignedPower),
            BinaryOp::Max => by_sign(SignedMaximum, UnsignedMaximum),
            BinaryOp::Min => by_sign(SignedMinimum, UnsignedMinimum),
            BinaryOp::And => And,
            BinaryOp::Or => Or,
            BinaryOp::Xor => Xor,
            BinaryOp::ShiftLeft => ShiftLeft,
            BinaryOp::ShiftRightLogical => ShiftRight,
            BinaryOp::ShiftRightArithmetic => SignedShiftRight,
            BinaryOp::Atan2 => return None,
        };
        let first = match routine {
            ShiftRight => self.zero_extended(FIRST, dtype),
            SignedShiftRight => self.sign_extended(FIRST, dtype),
            _ => FIRST,
        };
        Some(self.apply(routine, &[first, SECOND]))
    }

    /// Truncates the operand, and saturates at the limits of `dtype`.
    pub(super) fn float_to_integer(&mut self, dtype: DType) -> usize {
        if dtype == DType::U32 {
            return self.apply(Routine::FloatToUnsigned, &[FIRST]);
        }
        let word = self.apply(Routine::FloatToSigned, &[FIRST]);
        if dtype == DType::I32 {
            return word;
        }
        let lowest = Reducer::Max.identity(dtype).int() as u32;
        let highest = Reducer::Min.identity(dtype).int() as u32;
        let raised = self.with_word(Routine::SignedMaximum, word, lowest);
        self.with_word(Routine::SignedMinimum, raised, highest)
    }

    /// The word as it would be after being stored as `dtype` and loaded again.
    pub(super) fn wrapped(&mut self, value: usize, dtype: DType) -> usize {
        if dtype.is_signed() {
            self.sign_extended(value, dtype)
        } else {
            self.zero_extended(value, dtype)
        }
    }

    fn zero_extended(&mut self, value: usize, dtype: DType) -> usize {
        match spare_bits(dtype) {
            0 => value,
            spare => self.with_word(Routine::And, value, u32::MAX >> spare),
        }
    }

    fn sign_extended(&mut self, value: usize, dtype: DType) -> usize {
        match spare_bits(dtype) {
            0 => value,
            spare => {
                let raised = self.with_word(Routine::ShiftLeft, value, spare);
                self.with_word(Routine::SignedShiftRight, raised, spare)
            }
        }
    }
}

/// The bits of a word that an element does not fill.
fn spare_bits(dtype: DType) -> u32 {
    u32::BITS - 8 * dtype.bytes() as u32
}
