use super::Checked;
use crate::{BinaryOp, DType, Type, UnaryOp};

pub(super) fn unary(op: UnaryOp, [x]: [&Type; 1]) -> Checked {
    require!(op.accepts(x.dtype), "it is not defined on {}", x.dtype);
    Ok(x.clone())
}

pub(super) fn binary(op: BinaryOp, [a, b]: [&Type; 2]) -> Checked {
    same(a, b)?;
    require!(op.accepts(a.dtype), "it is not defined on {}", a.dtype);
    Ok(a.clone())
}

pub(super) fn compare([a, b]: [&Type; 2]) -> Checked {
    same(a, b)?;
    Ok(a.with_dtype(DType::Bool))
}

pub(super) fn select([condition, yes, no]: [&Type; 3]) -> Checked {
    same(yes, no)?;
    let wanted = yes.with_dtype(DType::Bool);
    require!(*condition == wanted, "the condition must be {wanted}");
    Ok(yes.clone())
}

pub(super) fn bitcast(dtype: DType, [x]: [&Type; 1]) -> Checked {
    require!(dtype.bytes() == x.dtype.bytes(), "{dtype} has another width");
    require!(dtype != DType::Bool, "not all bytes are bools");
    Ok(x.with_dtype(dtype))
}

fn same(a: &Type, b: &Type) -> Checked<()> {
    require!(a.shape == b.shape, "the shapes differ");
    require!(a.dtype == b.dtype, "the element types differ");
    Ok(())
}
