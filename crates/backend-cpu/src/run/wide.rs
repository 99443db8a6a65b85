//! Elementwise ops on 64-bit elements that cannot be done a word at a time: `f64` arithmetic,
//! division, and conversions to and from floats. Each is a task of its own.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use meshloom_ir::{BinaryOp, DType, Direction, Op, Reducer, UnaryOp};
use smallvec::SmallVec;

use super::number::{Number, with_number};
use super::{DeviceThreads, Frame};
use crate::plan::Task;

/// The elements that a routine gets at a time.
const CHUNK: usize = 256;

/// Fills its result from operands of as many elements.
type WideRoutine = fn(&[&[u8]], &mut [u8]);

/// Whether there is a routine for `op`, whose last operand has the element type `dtype`.
pub(crate) fn has_wide_routine(op: &Op, dtype: DType) -> bool {
    routine(op, dtype).is_some()
}

/// Each read is dense, or repeats one element.
pub(super) fn run(threads: &mut DeviceThreads<'_>, frame: Frame<'_>, task: &Task, op: &Op) {
    let dtype = task.reads[task.reads.len() - 1].dtype;
    let routine = routine(op, dtype).expect("the verifier has checked that there is a routine");
    let out = &task.writes[0];
    let elements = out.elements();
    let mut repeated = [[0u64; CHUNK]; 3];
    for (view, chunk) in task.reads.iter().zip(&mut repeated).filter(|(view, _)| !view.varies()) {
        let element: &[u8] = frame.read(&view.with_dims([]));
        for place in cast_slice_mut(chunk).chunks_exact_mut(element.len()).take(elements) {
            place.copy_from_slice(element);
        }
    }
    threads.share(elements.div_ceil(CHUNK), CHUNK, |_, chunks| {
        for chunk in chunks {
            let start = chunk * CHUNK;
            let end = elements.min(start + CHUNK);
            let mut operands = SmallVec::<[&[u8]; 3]>::new();
            for (view, repeated) in task.reads.iter().zip(&repeated) {
                let width = view.dtype.bytes();
                operands.push(if view.varies() {
                    &frame.read(view)[start * width..end * width]
                } else {
                    &cast_slice(repeated)[..(end - start) * width]
                });
            }
            let width = out.dtype.bytes();
            routine(&operands, frame.write(out, start * width..end * width));
        }
    });
}

/// The routine that applies a function of one element or of two.
macro_rules! map {
    (|$a:ident: $type:ty| $body:expr) => {
        |x, out| map2([x[0], x[0]], out, |$a: $type, _| $body)
    };
    (|$a:ident, $b:ident: $type:ty| $body:expr) => {
        |x, out| map2([x[0], x[1]], out, |$a: $type, $b: $type| $body)
    };
}

fn map2<T: Pod, R: Pod>([a, b]: [&[u8]; 2], out: &mut [u8], function: impl Fn(T, T) -> R) {
    let pairs = cast_slice(a).iter().zip(cast_slice(b));
    for (out, (&a, &b)) in cast_slice_mut(out).iter_mut().zip(pairs) {
        *out = function(a, b);
    }
}

fn select(x: &[&[u8]], out: &mut [u8]) {
    let choices = cast_slice::<u8, u64>(x[1]).iter().zip(cast_slice(x[2]));
    for ((out, &which), (&yes, &no)) in cast_slice_mut(out).iter_mut().zip(x[0]).zip(choices) {
        *out = if which != 0 { yes } else { no };
    }
}

fn routine(op: &Op, dtype: DType) -> Option<WideRoutine> {
    match (op, dtype) {
        (&Op::Convert(to), from) => convert(from, to),
        (Op::Select, DType::F64) => Some(select),
        (&Op::Compare(direction), DType::F64) => Some(compare(direction)),
        (&Op::Unary(op), DType::F64) => float_unary(op),
        (&Op::Binary(op), DType::F64) => float_binary(op),
        (Op::Unary(UnaryOp::Popcount), DType::I64 | DType::U64) => {
            Some(map!(|x: u64| u64::from(x.count_ones())))
        }
        (Op::Unary(UnaryOp::LeadingZeros), DType::I64 | DType::U64) => {
            Some(map!(|x: u64| u64::from(x.leading_zeros())))
        }
        (&Op::Binary(op), DType::I64 | DType::U64) => integer_binary(op, dtype),
        _ => None,
    }
}

/// Rust's `as` has the semantics of a conversion, but for one to bool.
#[allow(clippy::unnecessary_cast, reason = "the types come in every pair, equal ones too")]
fn convert(from: DType, to: DType) -> Option<WideRoutine> {
    if from.accumulator() != from || to.accumulator() != to {
        return None;
    }
    if to == DType::Bool {
        return (from == DType::F64).then_some(map!(|x: f64| u8::from(x != 0.0)));
    }
    Some(with_number!(from, From => with_number!(to, To => map!(|x: From| x as To))))
}

fn compare(direction: Direction) -> WideRoutine {
    match direction {
        Direction::Eq => map!(|a, b: f64| u8::from(a == b)),
        Direction::Ne => map!(|a, b: f64| u8::from(a != b)),
        Direction::Lt => map!(|a, b: f64| u8::from(a < b)),
        Direction::Le => map!(|a, b: f64| u8::from(a <= b)),
        Direction::Gt => map!(|a, b: f64| u8::from(a > b)),
        Direction::Ge => map!(|a, b: f64| u8::from(a >= b)),
    }
}

fn float_unary(op: UnaryOp) -> Option<WideRoutine> {
    Some(match op {
        UnaryOp::Neg => map!(|x: f64| -x),
        UnaryOp::Abs => map!(|x: f64| x.abs()),
        UnaryOp::Sign => map!(|x: f64| if x == 0.0 { x } else { x.signum() }),
        UnaryOp::Floor => map!(|x: f64| x.floor()),
        UnaryOp::Ceil => map!(|x: f64| x.ceil()),
        UnaryOp::Round => map!(|x: f64| x.round()),
        UnaryOp::RoundEven => map!(|x: f64| x.round_ties_even()),
        UnaryOp::Sqrt => map!(|x: f64| x.sqrt()),
        UnaryOp::Rsqrt => map!(|x: f64| 1.0 / x.sqrt()),
        UnaryOp::Exp => map!(|x: f64| x.exp()),
        UnaryOp::Expm1 => map!(|x: f64| x.exp_m1()),
        UnaryOp::Log => map!(|x: f64| x.ln()),
        UnaryOp::Log1p => map!(|x: f64| x.ln_1p()),
        UnaryOp::Logistic => map!(|x: f64| 1.0 / (1.0 + (-x).exp())),
        UnaryOp::Sin => map!(|x: f64| x.sin()),
        UnaryOp::Cos => map!(|x: f64| x.cos()),
        UnaryOp::Tanh => map!(|x: f64| x.tanh()),
        _ => return None,
    })
}

fn float_binary(op: BinaryOp) -> Option<WideRoutine> {
    Some(match op {
        BinaryOp::Add => map!(|a, b: f64| a + b),
        BinaryOp::Sub => map!(|a, b: f64| a - b),
        BinaryOp::Mul => map!(|a, b: f64| a * b),
        BinaryOp::Div => map!(|a, b: f64| a / b),
        BinaryOp::Rem => map!(|a, b: f64| a % b),
        BinaryOp::Pow => map!(|a, b: f64| a.powf(b)),
        BinaryOp::Atan2 => map!(|a, b: f64| a.atan2(b)),
        BinaryOp::Max => map!(|a, b: f64| a.combine(Reducer::Max, b)),
        BinaryOp::Min => map!(|a, b: f64| a.combine(Reducer::Min, b)),
        _ => return None,
    })
}

fn integer_binary(op: BinaryOp, dtype: DType) -> Option<WideRoutine> {
    Some(match (op, dtype) {
        (BinaryOp::Div, DType::I64) => {
            map!(|a, b: i64| if b == 0 { -1 } else { a.wrapping_div(b) })
        }
        (BinaryOp::Rem, DType::I64) => map!(|a, b: i64| if b == 0 { a } else { a.wrapping_rem(b) }),
        (BinaryOp::Pow, DType::I64) => {
            map!(|a, b: i64| if b < 0 && a.unsigned_abs() != 1 {
                0
            } else {
                power(a as u64, b as u64)
            })
        }
        (BinaryOp::Div, _) => map!(|a, b: u64| a.checked_div(b).unwrap_or(u64::MAX)),
        (BinaryOp::Rem, _) => map!(|a, b: u64| a.checked_rem(b).unwrap_or(a)),
        (BinaryOp::Pow, _) => map!(|a, b: u64| power(a, b)),
        _ => return None,
    })
}

/// By repeated squaring. The standard library takes exponents of only 32 bits.
fn power(mut base: u64, mut exponent: u64) -> u64 {
    let mut result = 1u64;
    while exponent > 0 {
        if exponent & 1 == 1 {
            result = result.wrapping_mul(base);
        }
        base = base.wrapping_mul(base);
        exponent >>= 1;
    }
    result
}
