use super::{Checked, owned};
use crate::{Composite, DType, Type};

/// The leading operands decide what all operands and results must be.
pub(super) fn results(op: &Composite, operands: &[&Type]) -> Checked<Vec<Type>> {
    let Some(&x) = operands.first() else { return Err("it takes a tensor".into()) };
    require!(x.dtype.is_float() || *op == Composite::Threefry, "it takes floats");
    require!(x.rank() > 0 || op.is_elementwise(), "it is not defined on a scalar");
    let (rows, last) = x.shape.split_at(x.rank().saturating_sub(1));
    let (stat, row) = (&Type::new(x.dtype.accumulator(), rows), &x.with_shape(last));
    let (ids, count) = (&Type::new(DType::I32, rows), &Type::scalar(DType::I32));
    let fit = |takes: &[&Type], gives: &[&Type]| {
        require!(operands == takes, "the operands must be {takes:?}");
        Ok(owned(gives))
    };
    match op {
        Composite::Activation(_) => fit(&[x], &[x]),
        Composite::ActivationBackward(_) => fit(&[x, x], &[x]),
        Composite::Threefry => fit(&[&x.with_dtype(DType::U32); 4], &[x]),
        Composite::Norm { centred: true, .. } => fit(&[x, row, row], &[x, stat, stat]),
        Composite::Norm { centred: false, .. } => fit(&[x, row], &[x, stat, stat]),
        Composite::NormBackward { .. } => {
            let total = &row.with_dtype(stat.dtype);
            fit(&[x, row, stat, stat, x], &[x, total, total])
        }
        Composite::CrossEntropy => fit(&[x, ids, count], &[stat, stat]),
        Composite::CrossEntropyBackward => fit(&[x, ids, stat, stat, stat], &[x]),
        Composite::Attention { .. } | Composite::AttentionBackward { .. } => {
            let keys = operands.get(1).and_then(|k| k.shape.get(1));
            let (&[batch, queries, groups, _, size], Some(&keys)) = (&x.shape[..], keys) else {
                return Err("it takes q[B,S,G,R,D] and k[B,T,G,D]".into());
            };
            let (k, limits) =
                (&x.with_shape([batch, keys, groups, size]), &ids.with_shape([queries]));
            if matches!(op, Composite::Attention { .. }) {
                return fit(&[x, k, k, limits], &[x, stat]);
            }
            let total = &k.with_dtype(stat.dtype);
            fit(&[x, k, k, limits, x, stat, x], &[x, total, total])
        }
    }
}
