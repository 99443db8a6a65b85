use super::{Checked, owned};
use crate::{CustomOp, Error, Rule, Type};

/// The results of a built-in composite.
pub(super) fn composite(op: &dyn CustomOp, operands: &[&Type]) -> Checked<Vec<Type>> {
    let names = op.operand_names();
    require!(names.is_empty() || names.len() == operands.len(), "it takes ({})", names.join(", "));
    op.result_types(&owned(operands)).map_err(|error| match error {
        // The node's own error will name the op that the user wrote, and not one of its parts.
        Error::Op { problem, .. } => problem,
        other => other.to_string(),
    })
}

/// The results of a user's op, whose factor rule must fit them.
pub(super) fn custom(op: &dyn CustomOp, operands: &[&Type]) -> Checked<Vec<Type>> {
    let results = composite(op, operands)?;
    let operands = owned(operands);
    if let Some(einsum) = op.factor_rule(&operands) {
        Rule::from_einsum(&einsum, &operands, &results)
            .map_err(|problem| format!("its factor rule is wrong: {problem}"))?;
    }
    Ok(results)
}
