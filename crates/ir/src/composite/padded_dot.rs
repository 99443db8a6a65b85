//! A contraction of shards whose contracted dimension ends in padding.
//!
//! The partitioner emits it where a sum is split unevenly. A backend may just stop the sum early.

use super::{expect_type, named};
use crate::{CustomOp, DType, Direction, DotDims, Error, Graph, Op, Result, Source, Type, infer};

#[derive(Debug)]
pub(super) struct PaddedDot {
    pub(super) dims: DotDims,
    pub(super) dtype: DType,
}

impl PaddedDot {
    fn whole(&self) -> Op {
        Op::Dot { dims: self.dims.clone(), dtype: self.dtype }
    }
}

impl CustomOp for PaddedDot {
    fn name(&self) -> &str {
        "padded_dot"
    }

    fn operand_names(&self) -> Vec<&str> {
        vec!["lhs", "rhs", "valid"]
    }

    fn result_types(&self, operands: &[Type]) -> Result<Vec<Type>> {
        let [lhs, rhs, valid] = named(operands);
        expect_type("valid", valid, &Type::scalar(DType::I32))?;
        if self.dims.contract.len() != 1 {
            return Err(Error::Type("it contracts exactly one pair of dimensions".into()));
        }
        infer(&self.whole(), &[lhs, rhs], &[], &Source::default())
    }

    fn decompose(&self, operands: &[Type]) -> Result<Graph> {
        self.result_types(operands)?;
        let (lhs_dim, rhs_dim) = self.dims.contract[0];
        Graph::build(operands, |b, operands| {
            let &[lhs, rhs, valid] = named(operands);
            let depth = [b.shape(lhs)[lhs_dim]];
            let index = b.iota(&depth, 0);
            let valid = b.broadcast(valid, &depth, &[]);
            let is_real = b.compare(Direction::Lt, index, valid);
            // Both sides are zeroed, since padding may hold NaN.
            let factors = [(lhs, lhs_dim), (rhs, rhs_dim)].map(|(factor, dim)| {
                let keep = b.broadcast_like(is_real, factor, &[dim]);
                b.mask(keep, factor, 0)
            });
            vec![b.op(self.whole(), &factors)]
        })
    }
}
