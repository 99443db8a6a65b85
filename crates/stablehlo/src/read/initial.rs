//! The initial value of a reduction by a custom function.
//!
//! The IR takes the function's identity: every device starts from it, and fills its padding with
//! it. StableHLO's initial value need not be one, and a function need not have one. So each element
//! gets a flag that says whether it counts, and the function is wrapped to skip those that do not.
//! Any value with the flag off is then an identity.

use std::sync::Arc;

use meshloom_ir::{Builder, DType, Direction, Graph, Literal, Op, Padding, Type, Value};

use super::Parsed;
use super::ops::Call;

/// Adds the `Reduce` or `ReduceWindow` that is `op`, so that its initial values count once in each
/// result. `operands` are the tensors, and then an initial value for each.
pub(super) fn applied_once(
    call: &mut Call<'_, '_>,
    op: Op,
    operands: &[Value],
    function: Arc<Graph>,
) -> Parsed<Vec<Value>> {
    // This also checks the operands and the function, on which all that follows relies.
    let plain = call.node(op.clone(), operands, vec![function.clone()])?;
    let (tensors, initials) = operands.split_at(plain.len());
    if may_repeat(call.b, &function, initials) {
        return Ok(plain);
    }
    let (mut flagged, start) = match &op {
        Op::Reduce { dims, .. } if dims.is_empty() => return Ok(plain),
        // Several devices share one result, so the initial value has to be among the elements.
        Op::Reduce { dims, .. } => {
            (prepended(call.b, tensors, initials, dims), Start::FirstElement)
        }
        // One device computes a whole window, and only its padding must not count.
        _ => {
            let all = call.b.ty(tensors[0]).with_dtype(DType::Bool);
            ([tensors, &[call.b.full(all, 1)]].concat(), Start::Total)
        }
    };
    flagged.extend(initials);
    flagged.push(call.b.scalar(DType::Bool, 0));
    let wrapped = skipping(call.b, &function, start).map_err(|error| call.ir_fault(error))?;
    let mut results = call.node(op, &flagged, vec![Arc::new(wrapped)])?;
    results.truncate(tensors.len());
    Ok(results)
}

/// Where a flagged reduction has its initial value.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    /// In front of the elements. The total that a device starts from does not count.
    FirstElement,
    /// In the total that a device starts from.
    Total,
}

/// Whether the initial values are constants that may be applied any number of times, as those of
/// an argmax may. Such a reduction needs no flags.
///
/// For an associative and commutative function, `f(s, s) = s` proves it. The other probes catch a
/// function that is not commutative, such as one that keeps its second argument.
fn may_repeat(b: &Builder, function: &Graph, initials: &[Value]) -> bool {
    let constant = |&value: &Value| Some(Literal::scalar(b.ty(value).dtype, b.splat(value)?));
    let Some(start) = initials.iter().map(constant).collect::<Option<Vec<_>>>() else {
        return false;
    };
    let is_unchanged = |total: &[Literal]| {
        meshloom_eval::run(function, &[total, &start].concat()).is_ok_and(|next| next == total)
    };
    let filled = |number: i32| -> Vec<_> {
        start.iter().map(|like| Literal::scalar(like.ty().dtype, number)).collect()
    };
    is_unchanged(&start) && is_unchanged(&filled(0)) && is_unchanged(&filled(1))
}

/// The tensors with a slice of their initial values in front, and then the flags. Of that slice,
/// one element counts towards each result.
fn prepended(b: &mut Builder, tensors: &[Value], initials: &[Value], dims: &[usize]) -> Vec<Value> {
    let mut padding = vec![Padding::default(); b.ty(tensors[0]).rank()];
    padding[dims[0]].low = 1;
    let mut padded = Vec::new();
    for (&tensor, &initial) in tensors.iter().zip(initials) {
        padded.push(b.op(Op::Pad(padding.clone()), &[tensor, initial]));
    }
    let shape = b.shape(padded[0]).to_vec();
    let mut is_corner = b.full(Type::new(DType::Bool, shape.clone()), 1);
    for &dim in dims {
        let index = b.iota(&shape, dim);
        let is_first = b.compare_scalar(Direction::Eq, index, 0);
        is_corner = b.mask(is_first, is_corner, 0);
    }
    let index = b.iota(&shape, dims[0]);
    let is_element = b.compare_scalar(Direction::Gt, index, 0);
    padded.push(b.or(is_element, is_corner));
    padded
}

/// `function` on values that each end in a flag, skipping the side whose flag is off.
fn skipping(outer: &Builder, function: &Graph, start: Start) -> meshloom_ir::Result<Graph> {
    let mut b = Builder::at(outer.origin.clone());
    let types = function.types(function.outputs());
    let totals = b.inputs(types.clone());
    let total_counts = b.input(Type::scalar(DType::Bool));
    let elements = b.inputs(types);
    let element_counts = b.input(Type::scalar(DType::Bool));

    let combined = b.inline(function, &[&totals[..], &elements].concat());
    let mut results = Vec::new();
    for (place, mut next) in combined.into_iter().enumerate() {
        if start == Start::FirstElement {
            next = b.select(total_counts, next, elements[place]);
        }
        results.push(b.select(element_counts, next, totals[place]));
    }
    results.push(b.or(total_counts, element_counts));
    b.finish(results)
}
