//! Ops that carry their decomposition. A backend may run a fused kernel, or expand them.

mod attention;
mod pointwise;
mod rows;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Builder, Graph, Node, Op, Real, Result, Type, Value, Values};

/// A composite op. It computes in its operands' accumulator type, and its statistics (`lse`,
/// `mean`, `rstd`, `picked`) and its sums over rows (`dk`, `dv`, `dscale`, `dshift`) stay in that.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant describes its own fields")]
#[non_exhaustive]
pub enum Composite {
    /// `(q[B,S,G,R,D], k[B,T,G,D], v[B,T,G,D], limits[S])` gives `(out[B,S,G,R,D], lse[B,S,G,R])`.
    ///
    /// Each of `G` key heads serves `R` query heads, and scores are multiplied by `scale`. Query `s`
    /// sees the keys below `limits[s]`, which says causal order, an offset and a valid length at
    /// once. If it sees none, `out` is 0 and `lse` is minus infinity. Keys that no query sees may
    /// hold anything.
    Attention { scale: Real },
    /// `(q, k, v, limits, out, lse, d_out)` gives `(dq, dk, dv)`.
    AttentionBackward { scale: Real },
    /// `(x[.., W], scale[W])`, and `shift[W]` if `centred`, gives `(y, mean[..], rstd[..])`: a layer
    /// norm, or else an RMS norm, whose mean is zero.
    Norm { epsilon: Real, centred: bool },
    /// `(x, scale, mean, rstd, dy)` gives `(dx, dscale, dshift)`.
    NormBackward { centred: bool },
    /// `(logits[.., V], targets[..], valid)` gives `(lse[..], picked[..])`, whose difference is the
    /// loss. Only the first `valid` columns count; `picked` is 0 for a target outside them.
    CrossEntropy,
    /// `(logits, targets, lse, d_lse, d_picked)` gives
    /// `exp(logits - lse) * d_lse + one_hot(targets) * d_picked`.
    CrossEntropyBackward,
    /// `(x)`, elementwise.
    Activation(Activation),
    /// `(x, dy)` gives `dx`, elementwise.
    ActivationBackward(Activation),
    /// `(key0, key1, counter0, counter1)` of u32 gives the exclusive or of the two words of
    /// Threefry-2x32 with 20 rounds, elementwise.
    Threefry,
}

/// A smooth gate of the form `x * gate(x)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Activation {
    /// The gate is the normal distribution function.
    Gelu,
    /// The gate is its approximation by `tanh`.
    GeluTanh,
    /// The gate is the logistic function.
    Silu,
}

impl Composite {
    /// Whether each element of the result depends only on the operands' elements at that index.
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Activation(_) | Self::ActivationBackward(_) | Self::Threefry)
    }

    /// Adds the plain ops that compute it from valid operands.
    pub fn decompose(&self, b: &mut Builder, operands: &[Value]) -> Values {
        let dtype = b.ty(operands[0]).dtype;
        let widen = |&value: &Value| b.convert(value, b.ty(value).dtype.accumulator());
        let x: Vec<_> = operands.iter().map(widen).collect();
        let mut results = match *self {
            Self::Attention { scale } => attention::forward(b, scale.0, &x),
            Self::AttentionBackward { scale } => attention::backward(b, scale.0, &x),
            Self::Norm { epsilon, centred } => rows::norm(b, epsilon.0, centred, &x),
            Self::NormBackward { centred } => rows::norm_backward(b, centred, &x),
            Self::CrossEntropy => return rows::cross_entropy(b, &x).into(),
            Self::CrossEntropyBackward => vec![rows::cross_entropy_backward(b, &x)],
            Self::Activation(kind) => vec![pointwise::activation(b, kind, x[0])],
            Self::ActivationBackward(kind) => vec![pointwise::activation_backward(b, kind, &x)],
            Self::Threefry => vec![pointwise::threefry(b, &x)],
        };
        results[0] = b.convert(results[0], dtype);
        results.into()
    }
}

/// An op from outside this crate, defined by the plain ops that compute it.
pub trait CustomOp: fmt::Debug + Send + Sync {
    /// Its name, for messages.
    fn name(&self) -> &str;

    /// The graph that computes it from operands of these types.
    fn decompose(&self, operands: &[Type]) -> Result<Graph>;
}

/// A shared [`CustomOp`]. Two are equal if they are the same object.
#[derive(Clone, Debug)]
pub struct Extension(pub Arc<dyn CustomOp>);

impl PartialEq for Extension {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Extension {}

impl Hash for Extension {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.name().hash(state);
    }
}

/// Replaces every custom op, and each composite that `keep` refuses, by its decomposition, in
/// regions too. `keep` gets the composite and its first operand's type.
pub fn decompose(graph: &Graph, keep: &dyn Fn(&Composite, &Type) -> bool) -> Result<Graph> {
    graph.rewrite(|b, node: &Node, x| match &node.op {
        Op::Composite(op) if !keep(op, b.ty(x[0])) => Ok(op.decompose(b, x)),
        Op::Custom(op) => {
            let body = decompose(&op.0.decompose(&b.types(x))?, keep)?;
            let inherit = |b: &mut Builder, inner: &Node, x: &[Value]| {
                b.origin = node.origin.clone();
                Ok(b.copy(inner, x))
            };
            b.inline_with(&body, x, inherit).map(Values::from)
        }
        op => {
            let regions = node.regions.iter().map(|region| decompose(region, keep).map(Arc::new));
            b.try_node(op.clone(), x, regions.collect::<Result<_>>()?)
        }
    })
}
