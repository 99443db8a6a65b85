use meshloom_ir::{Builder, Composite, Op, Phase};

use super::Step;
use crate::Result;
use crate::tape::{Cotangents, Tape};

/// A composite's own backward op, where one covers the cotangents, and else its decomposition's.
pub(super) fn pull_back(b: &mut Builder, op: &Composite, step: &Step) -> Result<Cotangents> {
    let (x, y, dy) = (&step.x, &step.y, step.dy(b));
    let only_first = step.cotangents[1..].iter().all(Option::is_none);
    let (backward, operands) = match *op {
        Composite::Attention { scale } if only_first => {
            (Composite::AttentionBackward { scale }, [&x[..], y, &[dy]].concat())
        }
        Composite::Norm { centred, .. } if only_first => {
            (Composite::NormBackward { centred }, vec![x[0], x[1], y[1], y[2], dy])
        }
        Composite::CrossEntropy if counts_every_column(b, step) => (
            Composite::CrossEntropyBackward,
            vec![x[0], x[1], y[0], dy, step.cotangent_or_zero(b, 1)],
        ),
        Composite::Activation(kind) => (Composite::ActivationBackward(kind), vec![x[0], dy]),
        _ => return through_decomposition(b, op, step),
    };
    Ok(b.try_node(Op::Composite(backward), &operands, Vec::new())?.into_iter().map(Some).collect())
}

fn counts_every_column(b: &Builder, step: &Step) -> bool {
    let columns = b.shape(step.x[0]).last().copied().unwrap_or_default();
    b.splat(step.x[2]).is_some_and(|valid| valid.int() >= columns as i128)
}

fn through_decomposition(b: &mut Builder, op: &Composite, step: &Step) -> Result<Cotangents> {
    let mut plain = Builder::at(b.origin.clone());
    let inputs = plain.inputs(b.types(&step.x));
    let results = op.decompose(&mut plain, &inputs);
    let plain = plain.finish(results)?;
    Tape::record(b, &plain, &step.x, &step.wanted, Some(Phase::Recompute))?
        .pull_back(b, &step.cotangents)
}
