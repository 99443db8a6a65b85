use meshloom_ir::{Builder, Call, CustomOp, Error as GraphError, Phase};

use super::Visit;
use crate::Result;
use crate::expand::differentiated;
use crate::tape::{Cotangents, Tape};

/// The gradient that an op's definition gives, and else its decomposition's.
pub(super) fn pull_back(b: &mut Builder, op: &dyn CustomOp, visit: &Visit) -> Result<Cotangents> {
    let types = b.types(&visit.x);
    let refuse = |problem: String| GraphError::Op {
        place: visit.node.origin.source.clone(),
        op: op.name().into(),
        operands: types.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ").into(),
        problem: format!("its gradient is wrong: {problem}"),
    };
    let call = Call::new(&visit.x, &visit.y, &visit.cotangents, &visit.wanted);
    let Some(found) = op.gradient(b, &call).map_err(|error| refuse(error.to_string()))? else {
        // The decomposition's inner values were never kept, so it runs again.
        let mut here = Builder::at(b.origin.clone());
        let inputs = here.inputs(types.clone());
        let outputs = here.inline_here(&op.decompose(&types)?, &inputs);
        let body = differentiated(&here.finish(outputs)?)?;
        let tape = Tape::record(b, &body, &visit.x, &visit.wanted, Some(Phase::Recompute))?;
        return tape.pull_back(b, &visit.cotangents);
    };
    b.check()?;
    if found.len() != types.len() {
        return Err(refuse(format!("it has {} entries, not {}", found.len(), types.len())).into());
    }
    for ((cotangent, ty), &wanted) in found.iter().zip(&types).zip(&visit.wanted) {
        if wanted
            && let Some(given) = cotangent.map(|cotangent| b.ty(cotangent))
            && (given.shape != ty.shape || !given.dtype.is_float())
        {
            return Err(refuse(format!("it gives {given} for an operand of {ty}")).into());
        }
    }
    Ok(found)
}
