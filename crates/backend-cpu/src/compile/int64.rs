//! Rewrites arithmetic on `i64` and `u64` into arithmetic on its two 32-bit words, which loops can hold.
//!
//! PyTorch's indices, labels and positions are all `i64`. As words they fuse like any other op, and a
//! high word that nothing reads is dropped. Taking a word of a tensor in memory is only a strided view
//! ([`Word`]), and the words are put together ([`Join`]) only for an output or an op that is not
//! rewritten, such as a division. A graph may be split again after more has been added to it.

use std::sync::Arc;

use meshloom_ir::BinaryOp::{self, And, Mul, ShiftLeft, ShiftRightArithmetic, ShiftRightLogical};
use meshloom_ir::{
    Builder, CustomOp, DType, Direction, Extension, Graph, Node, Op, Result, Scalar, Type, UnaryOp,
    Value, ValueMap, ValueTable,
};

/// One word of each element of an `i64` tensor, as `u32`.
#[derive(Clone, Copy, Debug)]
pub(super) enum Word {
    Low,
    High,
}

/// The `i64` tensor of a low and a high word.
#[derive(Debug)]
pub(super) struct Join;

impl Word {
    /// Which word `op` takes, if it is one of these.
    pub(super) fn of(op: &Op) -> Option<Self> {
        let Op::Custom(Extension(op)) = op else { return None };
        [Self::Low, Self::High].into_iter().find(|word| word.name() == op.name())
    }
}

impl CustomOp for Word {
    fn name(&self) -> &str {
        match self {
            Self::Low => "cpu.low_word",
            Self::High => "cpu.high_word",
        }
    }

    fn decompose(&self, operands: &[Type]) -> Result<Graph> {
        Graph::build(operands, |b, x| {
            let shifted = b.with_scalar(ShiftRightLogical, x[0], 32 * *self as i32);
            vec![b.convert(shifted, DType::U32)]
        })
    }
}

impl Join {
    pub(super) fn is(op: &Op) -> bool {
        matches!(op, Op::Custom(Extension(op)) if op.name() == Self.name())
    }
}

impl CustomOp for Join {
    fn name(&self) -> &str {
        "cpu.join_words"
    }

    fn decompose(&self, operands: &[Type]) -> Result<Graph> {
        Graph::build(operands, |b, x| {
            let [low, high] = [x[0], x[1]].map(|word| b.convert(word, DType::I64));
            let high = b.with_scalar(ShiftLeft, high, 32);
            vec![b.or(low, high)]
        })
    }
}

/// An `i64` tensor as two of `u32`.
#[derive(Clone, Copy)]
struct Words {
    low: Value,
    high: Value,
}

/// What an op becomes.
enum Rewritten {
    Words(Words),
    /// A result of another type.
    Plain(Value),
}

/// Every `i64` value gets both forms. Pruning later drops the one that is not read.
pub(super) fn split_into_words(graph: &Graph) -> Result<Graph> {
    let is_wide = |value: Value| {
        matches!(graph.ty(value).dtype, DType::I64 | DType::U64) && graph.ty(value).elements() > 0
    };
    let mut b = Builder::new();
    let mut map = ValueMap::new(graph);
    let mut words = ValueTable::new(graph, None);
    map.bind(graph.inputs(), &b.inputs(graph.types(graph.inputs())));
    for &input in graph.inputs() {
        words[input] = is_wide(input).then(|| split(&mut b, map[input]));
    }
    for node in graph.nodes() {
        b.origin = node.origin.clone();
        let operands = map.all(&node.operands);
        let wide: Vec<Words> = node.operands.iter().filter_map(|&operand| words[operand]).collect();
        let is_filled =
            node.operands.iter().chain(&node.results).all(|&x| graph.ty(x).elements() > 0);
        let involves_wide = !wide.is_empty() || node.results.iter().copied().any(is_wide);
        let rewritten =
            if is_filled && involves_wide { rewrite(&mut b, node, &operands, &wide) } else { None };
        match rewritten {
            Some(Rewritten::Plain(value)) => map.bind(&node.results, &[value]),
            Some(Rewritten::Words(result)) => {
                // Movement is a view of either form.
                let whole = if is_movement(&node.op)
                    || matches!(node.op, Op::Constant(_) | Op::Bitcast(_))
                {
                    b.copy(node, &operands)[0]
                } else {
                    let join = Op::Custom(Extension(Arc::new(Join)));
                    let signed = b.op(join, &[result.low, result.high]);
                    b.bitcast(signed, graph.ty(node.results[0]).dtype)
                };
                map.bind(&node.results, &[whole]);
                words[node.results[0]] = Some(result);
            }
            None => {
                map.bind(&node.results, &b.copy(node, &operands));
                for &result in &node.results {
                    words[result] = is_wide(result).then(|| split(&mut b, map[result]));
                }
            }
        }
    }
    b.finish(map.all(graph.outputs()))
}

fn split(b: &mut Builder, whole: Value) -> Words {
    let [low, high] =
        [Word::Low, Word::High].map(|word| b.op(Op::Custom(Extension(Arc::new(word))), &[whole]));
    Words { low, high }
}

fn is_movement(op: &Op) -> bool {
    use Op::*;
    matches!(
        op,
        Broadcast { .. }
            | Reshape(_)
            | Transpose(_)
            | Slice { .. }
            | Reverse(_)
            | Pad(_)
            | Concat(_)
    )
}

/// `wide` has the words of those `operands` that are `i64`.
fn rewrite(b: &mut Builder, node: &Node, operands: &[Value], wide: &[Words]) -> Option<Rewritten> {
    let is_signed = operands.first().is_some_and(|&x| b.ty(x).dtype.is_signed());
    let words = match (&node.op, wide) {
        (op, _) if Join::is(op) => Words { low: operands[0], high: operands[1] },
        (op, &[x]) if let Some(word) = Word::of(op) => {
            return Some(Rewritten::Plain([x.low, x.high][word as usize]));
        }
        (Op::Bitcast(DType::I64 | DType::U64), &[x]) => x,
        (Op::Constant(data), _) if data.ty().rank() == 0 => {
            let bits = data.get(0).int() as u64;
            let [low, high] = [bits as u32, (bits >> 32) as u32].map(|x| b.scalar(DType::U32, x));
            Words { low, high }
        }
        (&Op::Iota { ref ty, dim }, _) => {
            let low = b.op(Op::Iota { ty: ty.with_dtype(DType::U32), dim }, &[]);
            Words { low, high: b.full_like(low, 0) }
        }
        (Op::Convert(_), []) => widen(b, operands[0])?,
        (&Op::Convert(dtype), &[x]) => return narrow(b, x, dtype),
        (&Op::Compare(direction), &[x, y]) => {
            return Some(Rewritten::Plain(compare(b, direction, is_signed, x, y)));
        }
        (Op::Select, &[yes, no]) => select(b, operands[0], yes, no),
        (&Op::Binary(op), &[x, y]) => binary(b, op, is_signed, x, y)?,
        (&Op::Unary(op), &[x]) => unary(b, op, is_signed, x)?,
        (op, _) if is_movement(op) => {
            let moved = each_word(b, op, wide);
            Words { high: keeping_constant(b, wide, moved.high), ..moved }
        }
        _ => return None,
    };
    Some(Rewritten::Words(words))
}

/// An op that treats the two words alike.
fn each_word(b: &mut Builder, op: &Op, operands: &[Words]) -> Words {
    let low = b.op(op.clone(), &Vec::from_iter(operands.iter().map(|x| x.low)));
    let high = b.op(op.clone(), &Vec::from_iter(operands.iter().map(|x| x.high)));
    Words { low, high }
}

/// The number that fills the high words of all `operands`, if there is one. For indices it is 0.
fn constant_high_word(b: &Builder, operands: &[Words]) -> Option<Scalar> {
    let first = b.splat(operands[0].high)?;
    operands.iter().all(|x| b.splat(x.high) == Some(first)).then_some(first)
}

/// `high`, which picks among the high words of `operands`: as a constant, if they are one.
fn keeping_constant(b: &mut Builder, operands: &[Words], high: Value) -> Value {
    constant_high_word(b, operands).map_or(high, |word| b.full_like(high, word))
}

fn widen(b: &mut Builder, x: Value) -> Option<Words> {
    let dtype = b.ty(x).dtype;
    if dtype.is_float() {
        return None;
    }
    let low = b.convert(x, DType::U32);
    let high = if dtype.is_signed() { sign_of(b, low) } else { b.full_like(low, 0) };
    Some(Words { low, high })
}

/// All ones where the top bit of `word` is set, and zero elsewhere.
fn sign_of(b: &mut Builder, word: Value) -> Value {
    b.with_scalar(ShiftRightArithmetic, word, 31)
}

fn narrow(b: &mut Builder, x: Words, dtype: DType) -> Option<Rewritten> {
    let source = match dtype {
        DType::I64 | DType::U64 => return Some(Rewritten::Words(x)),
        DType::Bool => b.or(x.low, x.high),
        _ if dtype.is_integer() || b.splat(x.high) == Some(Scalar::Int(0)) => x.low,
        _ => return None,
    };
    Some(Rewritten::Plain(b.convert(source, dtype)))
}

/// The high words decide, unless they are equal.
fn compare(b: &mut Builder, direction: Direction, is_signed: bool, x: Words, y: Words) -> Value {
    let by_low = b.compare(direction, x.low, y.low);
    if constant_high_word(b, &[x, y]).is_some() {
        return by_low;
    }
    let dtype = if is_signed { DType::I32 } else { DType::U32 };
    let [x_high, y_high] = [x.high, y.high].map(|word| b.convert(word, dtype));
    let is_tie = b.compare(Direction::Eq, x_high, y_high);
    let by_high = b.compare(direction, x_high, y_high);
    b.select(is_tie, by_low, by_high)
}

fn select(b: &mut Builder, condition: Value, yes: Words, no: Words) -> Words {
    let high = b.select(condition, yes.high, no.high);
    Words { low: b.select(condition, yes.low, no.low), high: keeping_constant(b, &[yes, no], high) }
}

fn unary(b: &mut Builder, op: UnaryOp, is_signed: bool, x: Words) -> Option<Words> {
    let zero = b.full_like(x.low, 0);
    let sign = if is_signed { sign_of(b, x.high) } else { zero };
    match op {
        UnaryOp::Not => Some(each_word(b, &Op::Unary(op), &[x])),
        UnaryOp::Neg => binary(b, BinaryOp::Sub, is_signed, Words { low: zero, high: zero }, x),
        UnaryOp::Abs => {
            // A negative number is inverted, and then loses -1.
            let signs = Words { low: sign, high: sign };
            let inverted = each_word(b, &Op::Binary(BinaryOp::Xor), &[x, signs]);
            binary(b, BinaryOp::Sub, is_signed, inverted, signs)
        }
        UnaryOp::Sign => {
            let any_bits = b.or(x.low, x.high);
            let size = b.with_scalar(BinaryOp::Min, any_bits, 1);
            Some(Words { low: b.or(sign, size), high: sign })
        }
        _ => None,
    }
}

fn binary(b: &mut Builder, op: BinaryOp, is_signed: bool, x: Words, y: Words) -> Option<Words> {
    Some(match op {
        And | BinaryOp::Or | BinaryOp::Xor => each_word(b, &Op::Binary(op), &[x, y]),
        BinaryOp::Max | BinaryOp::Min => {
            let direction = if op == BinaryOp::Max { Direction::Ge } else { Direction::Le };
            let takes_x = compare(b, direction, is_signed, x, y);
            select(b, takes_x, x, y)
        }
        BinaryOp::Add | BinaryOp::Sub => {
            let Words { low, high } = each_word(b, &Op::Binary(op), &[x, y]);
            // The low word has wrapped if it moved the wrong way.
            let wrong_way = if op == BinaryOp::Add { Direction::Lt } else { Direction::Gt };
            let carries = b.compare(wrong_way, low, x.low);
            let carry = b.convert(carries, DType::U32);
            Words { low, high: b.binary(op, high, carry) }
        }
        Mul => {
            let crossed = [b.mul(x.low, y.high), b.mul(x.high, y.low)];
            let high = overflow_of_product(b, x.low, y.low);
            let high = crossed.into_iter().fold(high, |sum, term| b.add(sum, term));
            Words { low: b.mul(x.low, y.low), high }
        }
        ShiftLeft => {
            let [low, high] = shift(b, op, [x.low, x.high], y);
            Words { low, high }
        }
        ShiftRightLogical => {
            let [high, low] = shift(b, op, [x.high, x.low], y);
            Words { low, high }
        }
        ShiftRightArithmetic => {
            // A negative number is inverted before and after, so that ones come in for zeros.
            let sign = sign_of(b, x.high);
            let signs = Words { low: sign, high: sign };
            let inverted = each_word(b, &Op::Binary(BinaryOp::Xor), &[x, signs]);
            let shifted = binary(b, ShiftRightLogical, is_signed, inverted, y)?;
            each_word(b, &Op::Binary(BinaryOp::Xor), &[shifted, signs])
        }
        _ => return None,
    })
}

/// A logical shift, in which bits leave the word `from` and enter the word `to`.
fn shift(b: &mut Builder, op: BinaryOp, [from, to]: [Value; 2], amount: Words) -> [Value; 2] {
    let back = if op == ShiftLeft { ShiftRightLogical } else { ShiftLeft };
    let is_short = b.compare_scalar(Direction::Eq, amount.high, 0);
    let bits = b.mask(is_short, amount.low, 64);
    // Of these two distances one is negative, which as a shift leaves nothing; or both are zero.
    let word = b.full_like(bits, 32);
    let short_of_word = b.sub(word, bits);
    let past_word = b.sub(bits, word);
    let partly_across = b.binary(back, from, short_of_word);
    let wholly_across = b.binary(op, from, past_word);
    let across = b.or(partly_across, wholly_across);
    let staying = b.binary(op, to, bits);
    [b.binary(op, from, bits), b.or(staying, across)]
}

/// The high word of the product of two words, by long multiplication of their 16-bit halves.
fn overflow_of_product(b: &mut Builder, x: Value, y: Value) -> Value {
    let halves = |b: &mut Builder, word| {
        [b.with_scalar(And, word, 0xffff), b.with_scalar(ShiftRightLogical, word, 16)]
    };
    let multiply_add = |b: &mut Builder, x, y, addend| {
        let product = b.mul(x, y);
        b.add(product, addend)
    };
    let [x_low, x_high] = halves(b, x);
    let [y_low, y_high] = halves(b, y);
    let lowest = b.mul(x_low, y_low);
    let [_, carry] = halves(b, lowest);
    let first = multiply_add(b, x_high, y_low, carry);
    let [first_low, first_high] = halves(b, first);
    let second = multiply_add(b, x_low, y_high, first_low);
    let [_, second_high] = halves(b, second);
    let highest = multiply_add(b, x_high, y_high, first_high);
    b.add(highest, second_high)
}
