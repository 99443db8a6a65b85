//! Tensors in host memory, and single elements.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use bytemuck::pod_read_unaligned as read;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{DType, Error, Result, Shape, Type};

/// A row-major tensor in host memory. Clones share the data, and equality is bit for bit.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Literal {
    ty: Type,
    // Words rather than bytes, so that the data is aligned for every element type.
    words: Arc<Vec<u64>>,
}

impl Literal {
    /// A tensor of zeros. Like a `Vec`, it ends the process if memory runs out, so a size that
    /// comes from a user's program goes through [`try_zeros`](Self::try_zeros).
    pub fn zeros(ty: Type) -> Self {
        Self { words: Arc::new(vec![0; ty.bytes().div_ceil(8)]), ty }
    }

    /// A tensor of zeros, or an error if the type is past the limits or memory runs out.
    pub fn try_zeros(ty: Type) -> Result<Self> {
        ty.check()?;
        let bytes = ty.bytes();
        let words = bytemuck::try_zeroed_vec(bytes.div_ceil(8))
            .map_err(|()| Error::OutOfMemory { bytes })?;
        Ok(Self { words: Arc::new(words), ty })
    }

    /// A tensor of the given values.
    pub fn new<T: Element>(shape: impl Into<Shape>, values: &[T]) -> Result<Self> {
        Self::from_bytes(Type::new(T::DTYPE, shape), bytemuck::cast_slice(values))
    }

    /// A tensor of the given little-endian bytes.
    pub fn from_bytes(ty: Type, bytes: &[u8]) -> Result<Self> {
        ty.check()?;
        if bytes.len() != ty.bytes() {
            let wanted = ty.elements();
            let given = bytes.len() / ty.dtype.bytes();
            return Err(Error::Type(format!("{ty} has {wanted} elements, but {given} were given")));
        }
        let mut literal = Self::try_zeros(ty)?;
        literal.bytes_mut().copy_from_slice(bytes);
        if literal.ty.dtype == DType::Bool {
            for byte in literal.bytes_mut().iter_mut() {
                *byte = u8::from(*byte != 0);
            }
        }
        Ok(literal)
    }

    /// A tensor whose element at each row-major index is given by a function, and converted.
    pub fn from_fn<S: Into<Scalar>>(ty: Type, element: impl FnMut(usize) -> S) -> Self {
        Self::zeros(ty).filled(element)
    }

    /// Like [`from_fn`](Self::from_fn), with the errors of [`try_zeros`](Self::try_zeros).
    pub fn try_from_fn<S: Into<Scalar>>(ty: Type, element: impl FnMut(usize) -> S) -> Result<Self> {
        Ok(Self::try_zeros(ty)?.filled(element))
    }

    fn filled<S: Into<Scalar>>(mut self, mut element: impl FnMut(usize) -> S) -> Self {
        let dtype = self.ty.dtype;
        for (index, slot) in self.bytes_mut().chunks_exact_mut(dtype.bytes()).enumerate() {
            element(index).into().store(dtype, slot);
        }
        self
    }

    /// A tensor without dimensions.
    pub fn scalar(dtype: DType, value: impl Into<Scalar>) -> Self {
        let value = value.into();
        Self::from_fn(Type::scalar(dtype), |_| value)
    }

    /// Its type.
    pub fn ty(&self) -> &Type {
        &self.ty
    }

    /// The elements' bytes, aligned to 8.
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.ty.bytes()]
    }

    /// The elements' bytes, copied first if a clone shares them.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let words: &mut Vec<u64> = Arc::make_mut(&mut self.words);
        &mut bytemuck::cast_slice_mut(words)[..self.ty.bytes()]
    }

    /// The elements, if they are of type `T`.
    pub fn values<T: Element>(&self) -> Option<&[T]> {
        if self.ty.dtype != T::DTYPE {
            return None;
        }
        bytemuck::checked::try_cast_slice(self.bytes()).ok()
    }

    /// The element at a row-major index.
    pub fn get(&self, index: usize) -> Scalar {
        let width = self.ty.dtype.bytes();
        Scalar::load(self.ty.dtype, &self.bytes()[index * width..][..width])
    }

    /// The elements in row-major order.
    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        let dtype = self.ty.dtype;
        self.bytes().chunks_exact(dtype.bytes()).map(move |bytes| Scalar::load(dtype, bytes))
    }

    /// The same numbers as `dtype`, each as [`Scalar::convert`] gives it.
    #[must_use]
    pub fn convert(self, dtype: DType) -> Self {
        if self.ty().dtype == dtype {
            return self;
        }
        // Widening 16-bit weights is the usual case, and `half` does it with SIMD.
        let widened = match (self.values::<bf16>(), self.values::<f16>()) {
            (Some(values), _) if dtype == DType::F32 => values.to_f32_vec(),
            (_, Some(values)) if dtype == DType::F32 => values.to_f32_vec(),
            _ => return Self::from_fn(self.ty().with_dtype(dtype), |index| self.get(index)),
        };
        Self::new(self.ty().shape.clone(), &widened).expect("it has as many elements as before")
    }

    /// The elements, each converted to `f64`.
    pub fn to_f64s(&self) -> Vec<f64> {
        self.scalars().map(Scalar::float).collect()
    }

    /// The same bytes as another type of the same size.
    pub fn reinterpret(&self, ty: Type) -> Result<Self> {
        if ty.bytes() != self.ty.bytes() {
            return Err(Error::Type(format!("{} and {ty} differ in size", self.ty)));
        }
        Ok(Self { ty, words: self.words.clone() })
    }
}

impl fmt::Debug for Literal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown: Vec<_> = self.scalars().take(32).map(|x| x.to_string()).collect();
        let more = if self.ty.elements() > shown.len() { ", ..." } else { "" };
        write!(f, "{} [{}{more}]", self.ty, shown.join(", "))
    }
}

/// One element, wide enough for any element type. Bools are the integers 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Scalar {
    /// An integer or a bool.
    Int(i128),
    /// A floating-point number.
    Float(f64),
}

impl Scalar {
    /// The value as a float.
    pub fn float(self) -> f64 {
        match self {
            Self::Int(n) => n as f64,
            Self::Float(x) => x,
        }
    }

    /// The value as an integer, rounded towards zero.
    pub fn int(self) -> i128 {
        match self {
            Self::Int(n) => n,
            Self::Float(x) => x as i128,
        }
    }

    /// The value that `dtype` would hold: integers wrap, and floats round or saturate.
    pub fn convert(self, dtype: DType) -> Self {
        let slot = &mut [0; 8][..dtype.bytes()];
        self.store(dtype, slot);
        Self::load(dtype, slot)
    }

    fn load(dtype: DType, bytes: &[u8]) -> Self {
        match dtype {
            DType::Bool | DType::U8 => read::<u8>(bytes).into(),
            DType::I8 => read::<i8>(bytes).into(),
            DType::I16 => read::<i16>(bytes).into(),
            DType::I32 => read::<i32>(bytes).into(),
            DType::I64 => read::<i64>(bytes).into(),
            DType::U16 => read::<u16>(bytes).into(),
            DType::U32 => read::<u32>(bytes).into(),
            DType::U64 => read::<u64>(bytes).into(),
            DType::F16 => read::<f16>(bytes).into(),
            DType::BF16 => read::<bf16>(bytes).into(),
            DType::F32 => read::<f32>(bytes).into(),
            DType::F64 => read::<f64>(bytes).into(),
        }
    }

    fn store(self, dtype: DType, slot: &mut [u8]) {
        macro_rules! cast {
            ($to:ty) => {
                match self {
                    Self::Int(n) => n as $to,
                    Self::Float(x) => x as $to,
                }
                .to_le_bytes()
            };
        }
        match dtype {
            DType::Bool => slot[0] = u8::from(self.float() != 0.0),
            DType::I8 => slot.copy_from_slice(&cast!(i8)),
            DType::I16 => slot.copy_from_slice(&cast!(i16)),
            DType::I32 => slot.copy_from_slice(&cast!(i32)),
            DType::I64 => slot.copy_from_slice(&cast!(i64)),
            DType::U8 => slot.copy_from_slice(&cast!(u8)),
            DType::U16 => slot.copy_from_slice(&cast!(u16)),
            DType::U32 => slot.copy_from_slice(&cast!(u32)),
            DType::U64 => slot.copy_from_slice(&cast!(u64)),
            DType::F16 => slot.copy_from_slice(&f16::from_f32(self.float() as f32).to_le_bytes()),
            DType::BF16 => slot.copy_from_slice(&bf16::from_f32(self.float() as f32).to_le_bytes()),
            DType::F32 => slot.copy_from_slice(&cast!(f32)),
            DType::F64 => slot.copy_from_slice(&cast!(f64)),
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(n) => write!(f, "{n}"),
            Self::Float(x) => write!(f, "{x:?}"),
        }
    }
}

impl From<usize> for Scalar {
    fn from(value: usize) -> Self {
        Self::Int(value as i128)
    }
}

/// A Rust type that is also a tensor's element type.
pub trait Element: bytemuck::NoUninit + bytemuck::CheckedBitPattern + Into<Scalar> {
    /// The element type that it stands for.
    const DTYPE: DType;
}

macro_rules! elements {
    ($variant:ident: $($rust:ty => $dtype:ident),*) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }

        impl From<$rust> for Scalar {
            fn from(value: $rust) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

elements!(Int: bool => Bool, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
elements!(Int: u8 => U8, u16 => U16, u32 => U32, u64 => U64);
elements!(Float: f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);

/// A float as an op's attribute, compared and hashed bit for bit.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Real(pub f64);

impl PartialEq for Real {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl Eq for Real {}

impl Hash for Real {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}
