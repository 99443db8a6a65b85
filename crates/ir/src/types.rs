//! Element types and tensor types.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The sizes of a tensor's dimensions.
pub type Shape = Vec<usize>;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum DType {
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    BF16,
    F32,
    F64,
}

impl DType {
    /// Every element type.
    pub const ALL: [Self; 13] = {
        use DType::*;
        [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64]
    };

    /// The bytes that one element takes. A bool is one byte, 0 or 1.
    pub fn bytes(self) -> usize {
        match self {
            Self::Bool | Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether it is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether it is a signed or unsigned integer type.
    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }

    /// Whether it is a signed integer type.
    pub fn is_signed(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// The type in which sums are kept: f32 for the 16-bit floats, else the type itself.
    pub fn accumulator(self) -> Self {
        if matches!(self, Self::F16 | Self::BF16) { Self::F32 } else { self }
    }

    /// The unsigned integer type of the same width.
    pub fn unsigned(self) -> Self {
        match self.bytes() {
            1 => Self::U8,
            2 => Self::U16,
            4 => Self::U32,
            _ => Self::U64,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// An element type and a static shape, written `f32[8,512]`.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Type {
    /// The type of the elements.
    pub dtype: DType,
    /// The sizes of the dimensions.
    pub shape: Shape,
}

impl Type {
    /// The most dimensions that a tensor may have.
    pub const MAX_RANK: usize = 32;
    /// The largest size of one dimension. Indices are `i32`.
    pub const MAX_DIM: usize = i32::MAX as usize;
    /// The most elements that a tensor may have, over all devices.
    pub const MAX_ELEMENTS: usize = 1 << 48;

    /// A tensor type.
    pub fn new(dtype: DType, shape: impl Into<Shape>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// A type without dimensions.
    pub fn scalar(dtype: DType) -> Self {
        Self::new(dtype, [])
    }

    /// The number of dimensions.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The bytes that the elements take.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.bytes()
    }

    /// The same elements in another shape.
    pub fn with_shape(&self, shape: impl Into<Shape>) -> Self {
        Self::new(self.dtype, shape)
    }

    /// The same shape with other elements.
    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self::new(dtype, self.shape.clone())
    }

    /// Refuses a type past the limits, before any arithmetic on it can overflow.
    pub fn check(&self) -> Result<()> {
        let elements = self.shape.iter().fold(1usize, |n, &size| n.saturating_mul(size.max(1)));
        let problem = if self.rank() > Self::MAX_RANK {
            format!("a tensor has {} dimensions; the limit is {}", self.rank(), Self::MAX_RANK)
        } else if self.shape.iter().any(|&size| size > Self::MAX_DIM) {
            format!("{self} has a dimension past the limit of {}", Self::MAX_DIM)
        } else if elements > Self::MAX_ELEMENTS {
            format!("{self} has more elements than the limit of 2^48")
        } else {
            return Ok(());
        };
        Err(Error::Type(problem))
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self.shape.iter().map(usize::to_string).collect();
        write!(f, "{}[{}]", self.dtype, sizes.join(","))
    }
}

impl fmt::Debug for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
