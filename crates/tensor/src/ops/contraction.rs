//! Matrix products and convolutions. Sums are kept in at least `f32`.

use meshloom_ir::{Op, Padding, WindowDim};

use super::{Dims, common_shape, stretch};
use crate::Tensor;

/// How a convolution's window moves; the same in every spatial dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Convolution {
    /// The distance between windows.
    pub stride: usize,
    /// The zeros at each end.
    pub padding: u32,
    /// The distance between a window's elements.
    pub dilation: usize,
    /// The number of groups of channels that do not mix.
    pub groups: usize,
}

impl Convolution {
    /// One group, without dilation.
    pub fn new(stride: usize, padding: u32) -> Self {
        Self { stride, padding, dilation: 1, groups: 1 }
    }
}

/// Contractions.
impl Tensor {
    /// `[.., m, k]` times `[.., k, n]`, where the leading dimensions broadcast.
    #[must_use]
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Self {
        Self::apply("matmul", &[self, other], |b, x| {
            let (left, right) = (self.shape(), other.shape());
            match (left.len(), right.len()) {
                (0, _) | (_, 0) => Err("it is not defined on a scalar".into()),
                // No reshape joins the leading dimensions, so their shardings survive.
                (1, rank) | (_, rank @ (1 | 2)) => {
                    Ok(b.dot(x[0], x[1], &[], &[(left.len() - 1, rank.saturating_sub(2))]))
                }
                (l, r) => {
                    let batch = common_shape(&[&left[..l - 2], &right[..r - 2]])?;
                    let lhs = stretch(b, x[0], &[&batch, &left[l - 2..]].concat())?;
                    let rhs = stretch(b, x[1], &[&batch, &right[r - 2..]].concat())?;
                    let (n, pairs) =
                        (batch.len(), Vec::from_iter((0..batch.len()).map(|dim| (dim, dim))));
                    Ok(b.dot(lhs, rhs, &pairs, &[(n + 1, n)]))
                }
            }
        })
    }

    /// Sums the products over `own` dimensions, paired with `others` of `other`. The result has the
    /// remaining dimensions of this tensor, then those of `other`.
    #[must_use]
    #[track_caller]
    pub fn contract(&self, own: impl Dims, other: &Self, others: impl Dims) -> Self {
        Self::apply("contract", &[self, other], |b, x| {
            let (own, others) = (own.resolve_all(self.rank())?, others.resolve_all(other.rank())?);
            if own.len() != others.len() {
                return Err(format!("{own:?} and {others:?} do not pair up"));
            }
            Ok(b.dot(x[0], x[1], &[], &Vec::from_iter(own.into_iter().zip(others))))
        })
    }

    /// A product in Einstein's notation, such as `"bsd,edf->besf"`. Each letter appears at least
    /// twice, and at most once in a tensor.
    #[must_use]
    #[track_caller]
    pub fn einsum(&self, equation: &str, other: &Self) -> Self {
        Self::apply("einsum", &[self, other], |b, x| {
            let text = equation.replace(' ', "");
            let parts = text
                .split_once("->")
                .and_then(|(inputs, out)| Some((inputs.split_once(',')?, out)));
            let misfit = || format!("`{equation}` does not describe a product of these");
            let ((left, right), out) = parts.filter(|_| text.is_ascii()).ok_or_else(misfit)?;
            let pairs =
                left.char_indices().filter_map(|(i, letter)| Some((i, right.find(letter)?)));
            let (batch, summed): (Vec<_>, Vec<_>) =
                pairs.partition(|&(i, _)| out.contains(&left[i..=i]));
            let only = |own: &str, other: &str| own.replace(|letter| other.contains(letter), "");
            let batched: String = batch.iter().map(|&(i, _)| &left[i..=i]).collect();
            let made = batched + &only(left, right) + &only(right, left);
            let order: Option<Vec<_>> = out.chars().map(|letter| made.find(letter)).collect();
            let fits =
                (left.len(), right.len(), out.len()) == (self.rank(), other.rank(), made.len());
            let (order, product) =
                (order.filter(|_| fits).ok_or_else(misfit)?, b.dot(x[0], x[1], &batch, &summed));
            Ok(b.transpose(product, &order))
        })
    }

    /// Convolves `[batch, spatial.., channels]` with a kernel as PyTorch stores it,
    /// `[outputs, channels / groups, window..]`, and gives `[batch, spatial.., outputs]`.
    #[must_use]
    #[track_caller]
    pub fn conv(&self, kernel: &Self, settings: Convolution) -> Self {
        let Convolution { stride, padding, dilation, groups } = settings;
        Self::apply("conv", &[self, kernel], |b, x| {
            let (&[outputs, width, ref taps @ ..], &[ref places @ .., channels]) =
                (kernel.shape(), self.shape())
            else {
                return Err(
                    "it takes [batch, spatial.., channels] and [outputs, channels, window..]"
                        .into(),
                );
            };
            if groups == 0
                || Some(channels) != groups.checked_mul(width)
                || !outputs.is_multiple_of(groups)
            {
                return Err(format!("the channels do not make {groups} groups for this kernel"));
            }
            let input = b.reshape(x[0], &[places, &[groups, width]].concat());
            let weights = b.reshape(x[1], &[&[groups, outputs / groups, width], taps].concat());
            let weights =
                b.transpose(weights, &Vec::from_iter((3..3 + taps.len()).chain([0, 2, 1])));
            let padding = Padding::edges(padding.into(), padding.into());
            let window =
                taps.iter().map(|&size| WindowDim { size, stride, dilation, padding }).collect();
            let grouped = b.op(Op::Conv { window, dtype: self.dtype() }, &[input, weights]);
            let shape =
                [&b.shape(grouped)[..places.len().min(b.ty(grouped).rank())], &[outputs]].concat();
            Ok(b.reshape(grouped, &shape))
        })
    }
}
