//! Attention with one upper bound for each query, the same in every row.
//!
//! These ops have no factor rule, so they become the general ones before anything is divided.

use super::{Attention, AttentionGradient, AttentionOperands};
use crate::composite::named;
use crate::{Builder, Composite, CustomOp, Graph, Real, Result, Type, Value};

#[derive(Debug)]
pub(crate) struct ShortForm {
    pub scale: Real,
}

impl CustomOp for ShortForm {
    fn name(&self) -> &str {
        "attention"
    }

    fn operand_names(&self) -> Vec<&str> {
        vec!["q", "k", "v", "limits"]
    }

    fn decompose(&self, operands: &[Type]) -> Result<Graph> {
        Graph::build(operands, |b, x| {
            let operands = general_operands(b, x);
            Composite::FusedAttention(Attention::new(self.scale.0)).add(b, &operands).into_vec()
        })
    }
}

#[derive(Debug)]
pub(crate) struct ShortFormGradient {
    pub scale: Real,
}

impl CustomOp for ShortFormGradient {
    fn name(&self) -> &str {
        "attention_backward"
    }

    fn operand_names(&self) -> Vec<&str> {
        vec!["q", "k", "v", "limits", "out", "lse", "d_out"]
    }

    fn decompose(&self, operands: &[Type]) -> Result<Graph> {
        Graph::build(operands, |b, x| {
            let &[_, _, _, _, out, lse, d_out] = named(x);
            let mut operands = general_operands(b, x);
            operands.extend([out, lse, d_out, b.full_like(lse, 0)]);
            let backward = AttentionGradient::new(Attention::new(self.scale.0), false);
            Composite::FusedAttentionGradient(backward).add(b, &operands).into_vec()
        })
    }
}

fn general_operands(b: &mut Builder, short: &[Value]) -> Vec<Value> {
    let &[query, key, value, limits] = named(short);
    let ends = b.broadcast(limits, &[1, b.ty(limits).elements()], &[1]);
    AttentionOperands::new(query, key, value, b.full_like(ends, 0), ends).into_vec()
}
