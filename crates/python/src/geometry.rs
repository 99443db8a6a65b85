//! Sizes, strides and an offset: how a PyTorch tensor lies in its storage.

/// Strides and the offset count elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub(crate) shape: Vec<usize>,
    pub(crate) strides: Vec<usize>,
    pub(crate) offset: usize,
}

impl Geometry {
    pub(crate) fn contiguous(shape: &[usize]) -> Self {
        Self::in_order(shape, &Vec::from_iter(0..shape.len()))
    }

    /// Without gaps, with the dimensions in `order` from the outermost to the innermost.
    pub(crate) fn in_order(shape: &[usize], order: &[usize]) -> Self {
        let mut strides = vec![0; shape.len()];
        let mut stride = 1;
        for &dim in order.iter().rev() {
            strides[dim] = stride;
            stride *= shape[dim].max(1);
        }
        Self { shape: shape.into(), strides, offset: 0 }
    }

    pub(crate) fn rank(&self) -> usize {
        self.shape.len()
    }

    pub(crate) fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// How many elements a storage needs for it.
    pub(crate) fn span(&self) -> usize {
        if self.elements() == 0 {
            return 0;
        }
        let reach = self.shape.iter().zip(&self.strides).map(|(size, stride)| (size - 1) * stride);
        self.offset + 1 + reach.sum::<usize>()
    }

    /// Whether both have the same element at each index. The stride of a size of 1 does not matter.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        let agrees = |dim: usize| self.shape[dim] == 1 || self.strides[dim] == other.strides[dim];
        self.shape == other.shape && self.offset == other.offset && (0..self.rank()).all(agrees)
    }

    /// Whether it covers the start of a storage, with each element once.
    pub(crate) fn is_dense(&self) -> bool {
        self.is_same(&Self::in_order(&self.shape, &self.order()))
    }

    /// The dimensions that step through memory, from the outermost to the innermost.
    pub(crate) fn moving_dims(&self) -> Vec<usize> {
        let moves = |&dim: &usize| self.shape[dim] > 1 && self.strides[dim] > 0;
        let mut dims: Vec<_> = (0..self.rank()).filter(moves).collect();
        dims.sort_by_key(|&dim| std::cmp::Reverse(self.strides[dim]));
        dims
    }

    /// All dimensions from the outermost to the innermost. Those that do not move keep their places.
    pub(crate) fn order(&self) -> Vec<usize> {
        let moving = self.moving_dims();
        let mut places = moving.clone();
        places.sort_unstable();
        let mut order = Vec::from_iter(0..self.rank());
        for (place, dim) in places.into_iter().zip(moving) {
            order[place] = dim;
        }
        order
    }

    /// Repeated to fill `shape`, with the last dimensions aligned, if it can be.
    pub(crate) fn expanded(&self, shape: &[usize]) -> Option<Self> {
        let added = shape.len().checked_sub(self.rank())?;
        let mut strides = vec![0; shape.len()];
        for (dim, &size) in self.shape.iter().enumerate() {
            if size == shape[added + dim] {
                strides[added + dim] = self.strides[dim];
            } else if size != 1 {
                return None;
            }
        }
        Some(Self { shape: shape.into(), strides, offset: self.offset })
    }

    /// With the size 1 in each dimension that only repeats.
    pub(crate) fn unexpanded(&self) -> Self {
        let mut shrunk = self.clone();
        for (size, &stride) in shrunk.shape.iter_mut().zip(&self.strides) {
            if stride == 0 {
                *size = (*size).min(1);
            }
        }
        shrunk
    }

    /// The sizes of the dimensions of `base` that dimension `dim` of this view has merged, such as
    /// `[batch, tokens]`. A dimension that merges none gives just its own size.
    pub(crate) fn merged_sizes(&self, dim: usize, base: &Self) -> Vec<usize> {
        let stride = self.strides[dim];
        let mut rest = self.shape[dim];
        let mut sizes = Vec::new();
        for base_dim in base.moving_dims() {
            let boundary = base.strides[base_dim];
            if stride > 0 && boundary > stride && boundary.is_multiple_of(stride) {
                let inner = boundary / stride;
                if inner < rest && rest.is_multiple_of(inner) {
                    sizes.push(rest / inner);
                    rest = inner;
                }
            }
        }
        sizes.push(rest);
        sizes
    }

    /// The same elements, with each dimension split into those of the given sizes.
    pub(crate) fn split(&self, sizes: &[&[usize]]) -> Self {
        let mut strides = Vec::new();
        for (parts, stride) in sizes.iter().zip(&self.strides) {
            strides.extend(Self::contiguous(parts).strides.iter().map(|step| step * stride));
        }
        Self { shape: sizes.concat(), strides, offset: self.offset }
    }
}
