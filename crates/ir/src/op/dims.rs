//! Attributes that say what an op does with each dimension.

use serde::{Deserialize, Serialize};

/// The paired dimensions of a contraction's two operands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DotDims {
    /// Pairs that appear once in the result.
    pub batch: Vec<(usize, usize)>,
    /// Pairs that are summed over.
    pub contract: Vec<(usize, usize)>,
}

impl DotDims {
    /// The unpaired dimensions of the first operand, whose rank is given.
    pub fn free_lhs(&self, rank: usize) -> Vec<usize> {
        (0..rank).filter(|&dim| self.pairs().all(|pair| pair.0 != dim)).collect()
    }

    /// The unpaired dimensions of the second operand, whose rank is given.
    pub fn free_rhs(&self, rank: usize) -> Vec<usize> {
        (0..rank).filter(|&dim| self.pairs().all(|pair| pair.1 != dim)).collect()
    }

    pub(crate) fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        self.batch.iter().chain(&self.contract).copied()
    }
}

/// How a gather or scatter addresses its tensor.
///
/// There is one index tensor for each indexed dimension, at least one, and all have one shape. The
/// gathered result has that shape, followed by the [`rest`](Self::rest) of the tensor's dimensions.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IndexDims {
    /// The dimension that each index tensor selects in.
    pub indexed: Vec<usize>,
    /// Pairs of a dimension of the tensor and one of the indices, which move in step.
    pub batch: Vec<(usize, usize)>,
}

impl IndexDims {
    /// The dimensions that are taken whole, of a tensor of the given rank.
    pub fn rest(&self, rank: usize) -> Vec<usize> {
        let batched = |dim| self.batch.iter().any(|pair| pair.0 == dim);
        (0..rank).filter(|&dim| !self.indexed.contains(&dim) && !batched(dim)).collect()
    }
}

/// The padding of one dimension. Negative edges cut elements off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Padding {
    /// Elements before the first.
    pub low: i64,
    /// Elements after the last.
    pub high: i64,
    /// Elements between neighbours.
    pub interior: usize,
}

impl Padding {
    /// Padding at the ends only.
    pub fn edges(low: i64, high: i64) -> Self {
        Self { low, high, interior: 0 }
    }

    /// The size that a dimension of `size` gets, which is negative if too much is cut off.
    pub fn padded(&self, size: usize) -> i128 {
        let holes = size.saturating_sub(1) as i128 * self.interior as i128;
        size as i128 + holes + i128::from(self.low) + i128::from(self.high)
    }
}

/// How a window slides along one dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WindowDim {
    /// The elements in a window.
    pub size: usize,
    /// The distance between windows.
    pub stride: usize,
    /// The distance between a window's elements.
    pub dilation: usize,
    /// What is put around and between the operand's elements first.
    pub padding: Padding,
}

impl WindowDim {
    /// A window of `size` at every position, without padding.
    pub fn new(size: usize) -> Self {
        Self { size, stride: 1, dilation: 1, padding: Padding::default() }
    }

    /// Whether each window is just the element at its own index.
    pub fn is_trivial(&self) -> bool {
        self.size == 1 && self.stride == 1 && self.padding == Padding::default()
    }

    /// The distance that one window covers.
    pub fn span(&self) -> usize {
        if self.size == 0 { 0 } else { (self.size - 1) * self.dilation + 1 }
    }

    /// The number of windows over a dimension of `size`.
    pub fn count(&self, size: usize) -> usize {
        let padded = self.padding.padded(size);
        let room = padded - self.span() as i128;
        if room < 0 || padded <= 0 { 0 } else { (room / self.stride as i128) as usize + 1 }
    }

    /// The index, in a dimension of `size`, of element `tap` of window `at`; none for padding.
    pub fn source(&self, at: usize, tap: usize, size: usize) -> Option<usize> {
        let place = (at * self.stride + tap * self.dilation) as i64 - self.padding.low;
        let place = usize::try_from(place).ok()?;
        let step = self.padding.interior + 1;
        (place.is_multiple_of(step) && place / step < size).then_some(place / step)
    }

    /// The indices, in a dimension of `size`, that window `at` holds, in ascending order. It takes
    /// at most `size` steps, however much padding the window covers.
    pub fn members(&self, at: usize, size: usize) -> impl Iterator<Item = usize> + use<> {
        let window = *self;
        (0..window.size.min(size)).filter_map(move |candidate| {
            if window.size <= size {
                window.source(at, candidate, size)
            } else {
                window.holds(at, candidate).then_some(candidate)
            }
        })
    }

    /// Whether some element of window `at` is the operand's element `index`.
    fn holds(&self, at: usize, index: usize) -> bool {
        let place = (index * (self.padding.interior + 1)) as i64 + self.padding.low;
        let Ok(distance) = usize::try_from(place - (at * self.stride) as i64) else {
            return false;
        };
        distance.is_multiple_of(self.dilation) && distance / self.dilation < self.size
    }

    /// Whether the windows range over far more places than they read elements, in a dimension of
    /// `size`. Nothing may then be built that has an element for each place.
    pub(crate) fn is_sparse(&self, size: usize) -> bool {
        // Ordinary padding, strides and dilations stay well below this factor.
        const MOST_PLACES_PER_ELEMENT: i128 = 16;
        let longest_step = self.stride.max(self.padding.interior + 1);
        let places = self.padding.padded(size).max(longest_step as i128);
        let elements = size as i128 + self.count(size) as i128 * self.size.min(size) as i128;
        places > MOST_PLACES_PER_ELEMENT * elements
    }
}
