//! An op that is defined in one place, by one trait. The built-in composites are defined so too.

mod expand;
mod with_gradient;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

pub use self::expand::{decompose, expand};
pub use self::with_gradient::WithGradient;
use crate::{Builder, Einsum, Graph, Op, Result, Type, Value};

/// The definition of an op: all that the passes and the backends know of it.
///
/// Only the name and the decomposition are required, and every default is sound:
///
/// | Without | The op |
/// |---|---|
/// | a [factor rule](Self::factor_rule) | is replaced by its decomposition before it is divided |
/// | a [gradient](Self::gradient) | has its decomposition's |
/// | [FLOPs](Self::flops) | costs what its decomposition does |
/// | a [key](Self::key) | is equal only to itself |
///
/// With a factor rule it reaches the backend whole, on shards. The backend may claim it for a
/// kernel, and otherwise [expands](expand) it.
///
/// ```
/// use std::sync::Arc;
///
/// use meshloom_ir::{Builder, CustomOp, DType, Einsum, Extension, Graph, Op, Result, Type};
///
/// #[derive(Debug)]
/// struct SumOfSquares;
///
/// impl CustomOp for SumOfSquares {
///     fn name(&self) -> &str {
///         "sum_of_squares"
///     }
///
///     fn decompose(&self, operands: &[Type]) -> Result<Graph> {
///         Graph::build(operands, |b, x| {
///             let squares = b.mul(x[0], x[0]);
///             vec![b.sum(squares, &[1])]
///         })
///     }
///
///     fn factor_rule(&self, _: &[Type]) -> Option<Einsum> {
///         Some(Einsum::new("rc -> r").parallel("r").sum("c"))
///     }
/// }
///
/// let mut b = Builder::new();
/// let x = b.input(Type::new(DType::F32, [4, 8]));
/// let y = b.op(Op::Custom(Extension(Arc::new(SumOfSquares))), &[x]);
/// assert_eq!(b.finish([y])?.shape(y), [4]);
/// # Ok::<(), meshloom_ir::Error>(())
/// ```
pub trait CustomOp: fmt::Debug + Send + Sync {
    /// Its name, for messages, for the text form, and for a backend that claims it.
    fn name(&self) -> &str;

    /// The graph that computes it from operands of these types, which may be those of shards.
    fn decompose(&self, operands: &[Type]) -> Result<Graph>;

    /// What its operands are called. If there are names, an op with another number of operands is
    /// refused before any other method sees it.
    fn operand_names(&self) -> Vec<&str> {
        Vec::new()
    }

    /// The types of its results, or what is wrong with its operands. Every pass asks this, so an
    /// op with a large decomposition should answer without building it.
    fn result_types(&self, operands: &[Type]) -> Result<Vec<Type>> {
        let body = self.decompose(operands)?;
        Ok(body.types(body.outputs()))
    }

    /// Along which dimensions it may be divided among devices and microbatches, and how the parts'
    /// results are merged. The rule must hold for the op's gradient too.
    fn factor_rule(&self, _operands: &[Type]) -> Option<Einsum> {
        None
    }

    /// Adds the ops of its backward pass, and returns a cotangent or zero (`None`) for each operand.
    /// A 16-bit operand may get an `f32` cotangent. `Ok(None)` leaves it to the decomposition.
    fn gradient(&self, _b: &mut Builder, _call: &Call<'_>) -> Result<Option<Cotangents>> {
        Ok(None)
    }

    /// The floating-point operations of its contractions, for the cost model.
    fn flops(&self, operands: &[Type]) -> f64 {
        // Operands that cannot be decomposed were refused when the node was added.
        self.decompose(operands).map_or(0.0, |body| body.flops())
    }

    /// Its attributes as text. Ops with the same name and key must do the same: they are merged in
    /// a graph, share compiled programs, and are printed and parsed by these two.
    fn key(&self) -> Option<String> {
        None
    }
}

/// For each of some values, its cotangent, or `None` for zero.
pub type Cotangents = Vec<Option<Value>>;

/// One use of an op, as the backward pass meets it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// What the op read.
    pub operands: &'a [Value],
    /// What it gave.
    pub results: &'a [Value],
    /// The cotangents of its results.
    pub cotangents: &'a [Option<Value>],
    /// Which operands need a cotangent. One that is given for another is dropped.
    pub wanted: &'a [bool],
}

impl<'a> Call<'a> {
    /// A call from its parts.
    pub fn new(
        operands: &'a [Value],
        results: &'a [Value],
        cotangents: &'a [Option<Value>],
        wanted: &'a [bool],
    ) -> Self {
        Self { operands, results, cotangents, wanted }
    }

    /// The cotangent of a result, as zeros if it has none.
    pub fn cotangent(&self, b: &mut Builder, result: usize) -> Value {
        self.cotangents[result].unwrap_or_else(|| b.full_like(self.results[result], 0))
    }
}

/// A shared [`CustomOp`]. Two are equal if they are one object, or have one name and one key.
#[derive(Clone, Debug)]
pub struct Extension(pub Arc<dyn CustomOp>);

impl PartialEq for Extension {
    fn eq(&self, other: &Self) -> bool {
        let same_key = || self.0.key().is_some_and(|key| Some(key) == other.0.key());
        Arc::ptr_eq(&self.0, &other.0) || (self.0.name() == other.0.name() && same_key())
    }
}

impl Eq for Extension {}

impl Hash for Extension {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.name().hash(state);
    }
}

impl Op {
    /// The definition of a composite or a custom op. Any other op is a plain one, and has none.
    pub fn definition(&self) -> Option<Arc<dyn CustomOp>> {
        match self {
            Self::Composite(op) => Some(op.definition()),
            Self::Custom(op) => Some(op.0.clone()),
            _ => None,
        }
    }
}
