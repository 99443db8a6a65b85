//! An op of a user's, whole in this file.

use meshloom::ir::{Einsum, Merge, Type};
use meshloom::prelude::*;
use meshloom::tensor::{Backward, TensorOp};

/// The log-sum-exp of a linear layer's logits, for each row of `x`.
#[derive(Debug)]
pub(crate) struct HeadLse {
    pub(crate) temperature: f64,
}

impl HeadLse {
    fn logits(&self, operands: &[Tensor]) -> Tensor {
        let [x, weight, bias] = operands else { unreachable!("the operands have names") };
        (x.einsum("rk,ck->rc", weight) + bias) / self.temperature
    }
}

impl TensorOp for HeadLse {
    fn name(&self) -> &str {
        "head_lse"
    }

    fn operand_names(&self) -> Vec<&str> {
        vec!["x", "weight", "bias"]
    }

    fn forward(&self, operands: &[Tensor]) -> Vec<Tensor> {
        vec![self.logits(operands).exp().sum(1).log()]
    }

    fn factor_rule(&self, _: &[Type]) -> Option<Einsum> {
        let rule = Einsum::new("x:rk weight:ck bias:c -> lse:r")
            .parallel("r")
            .merge("c")
            .merged_by("lse", Merge::LogSumExp)
            .padding("bias", f64::NEG_INFINITY);
        Some(rule)
    }

    fn backward(&self, call: &Backward<'_>) -> Option<Vec<Option<Tensor>>> {
        let [x, weight, _] = call.operands else { unreachable!("the operands have names") };
        let softmax = (self.logits(call.operands) - call.results[0].unsqueeze(1)).exp();
        let d_logits = softmax * call.cotangents[0].unsqueeze(1) / self.temperature;
        let d_x = d_logits.einsum("rc,ck->rk", weight);
        let d_weight = d_logits.einsum("rc,rk->ck", x);
        Some(vec![Some(d_x), Some(d_weight), Some(d_logits.sum(0))])
    }
}
