//! Attention for one head of keys, a block of queries at a time.
//!
//! Scores are held with one row for each key and one column for each query of the block. Softmax
//! then needs no sums across a vector, and the scores feed the next product without packing. As in
//! FlashAttention, the backward pass computes the scores again from the log-sum-exp.

mod backward;
mod block;
mod forward;
mod lanes;
mod one_query;
mod prefix;

#[expect(deprecated)]
pub use self::prefix::Attention;
use crate::scratch::Scratch;
use crate::{Matrix, MatrixMut};

thread_local!(static WORK: Scratch = const { Scratch::new(Vec::new()) });

/// One head of keys and values, and how queries attend to it.
///
/// Several heads of queries may share it. Working memory is linear in the number of keys, and tiles
/// of keys that no query of a block sees are skipped. Queries, keys, values, the output and its
/// gradient may be read from any [`Element`](crate::Element). The methods panic if shapes disagree.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct FusedAttention<'a> {
    /// One row for each key.
    pub keys: Matrix<'a>,
    /// One row for each key.
    pub values: Matrix<'a>,
    /// For each query, the first key that it sees.
    pub starts: &'a [i32],
    /// For each query, the first key that it no longer sees.
    pub ends: &'a [i32],
    /// The factor of the products.
    pub scale: f32,
    /// With a cap `c`, a scaled product `x` becomes `c * tanh(x / c)`.
    pub soft_cap: Option<f32>,
}

impl<'a> FusedAttention<'a> {
    /// Attention without a cap. Bounds are clamped to the keys.
    pub fn new(
        keys: Matrix<'a>,
        values: Matrix<'a>,
        starts: &'a [i32],
        ends: &'a [i32],
        scale: f32,
    ) -> Self {
        Self { keys, values, starts, ends, scale, soft_cap: None }
    }
}

/// Which weights of one head are dropped: those for which MurmurHash3's finalizer, of the exclusive
/// or of the query's and the key's seed, is below the threshold.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the type's description covers them")]
pub struct Dropout<'a> {
    pub query_seeds: &'a [u32],
    pub key_seeds: &'a [u32],
    pub threshold: u32,
    /// The factor of the weights that are kept.
    pub factor: f32,
}

/// What one head of queries adds to plain attention.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct HeadOptions<'a> {
    /// A contiguous row for each query, which is added to its scores. Minus infinity hides a key.
    pub bias: Option<Matrix<'a>>,
    /// Which weights are dropped.
    pub dropout: Option<Dropout<'a>>,
}

/// A head of queries, and where its results go.
#[derive(Debug)]
pub struct Queries<'a> {
    /// One row for each query.
    pub queries: Matrix<'a>,
    /// The weighted values: zero for a query that sees nothing.
    pub out: MatrixMut<'a>,
    /// A column of the log-sum-exp of each query's scores.
    pub lse: MatrixMut<'a>,
}

/// A head of queries with its forward results, and where its gradient goes.
#[derive(Debug)]
pub struct QueryGradients<'a> {
    /// One row for each query.
    pub queries: Matrix<'a>,
    /// [`Queries::out`].
    pub out: Matrix<'a>,
    /// [`Queries::lse`].
    pub lse: Matrix<'a>,
    /// The gradient of `out`.
    pub d_out: Matrix<'a>,
    /// The gradient of `queries`.
    pub d_queries: MatrixMut<'a>,
}

/// One head in the forward pass.
#[derive(Debug)]
#[non_exhaustive]
pub struct ForwardHead<'a> {
    /// Its queries and results.
    pub rows: Queries<'a>,
    /// Its bias and dropout.
    pub options: HeadOptions<'a>,
}

impl<'a> From<Queries<'a>> for ForwardHead<'a> {
    fn from(rows: Queries<'a>) -> Self {
        Self { rows, options: HeadOptions::default() }
    }
}

/// One head in the backward pass.
#[derive(Debug)]
#[non_exhaustive]
pub struct BackwardHead<'a> {
    /// Its queries, results and gradients.
    pub rows: QueryGradients<'a>,
    /// As in the forward pass.
    pub options: HeadOptions<'a>,
    /// A column of the gradient of `lse`, unless that is zero.
    pub d_lse: Option<Matrix<'a>>,
    /// What the bias's gradient is added to: a row for each query, or one row for all.
    pub d_bias: Option<MatrixMut<'a>>,
}

impl<'a> From<QueryGradients<'a>> for BackwardHead<'a> {
    fn from(rows: QueryGradients<'a>) -> Self {
        Self { rows, options: HeadOptions::default(), d_lse: None, d_bias: None }
    }
}
