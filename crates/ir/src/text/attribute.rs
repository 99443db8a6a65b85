//! Writes attributes whose types do not know serde, through stand-ins that do.

use meshloom_mesh::{Axes, Axis};
use meshloom_sharding::{Constraint, Sharding};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::parse::parse_type;
use crate::{Literal, Scalar};

pub(crate) fn serialize<T: Attribute, S: Serializer>(value: &T, to: S) -> Result<S::Ok, S::Error> {
    value.to_plain().serialize(to)
}

pub(crate) fn deserialize<'de, T: Attribute, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    let plain = T::Plain::deserialize(from)?;
    T::from_plain(plain).ok_or_else(|| D::Error::custom("the attribute is not valid"))
}

pub(crate) trait Attribute: Sized {
    type Plain: Serialize + DeserializeOwned;
    fn to_plain(&self) -> Self::Plain;
    fn from_plain(plain: Self::Plain) -> Option<Self>;
}

impl<T: Attribute> Attribute for Vec<T> {
    type Plain = Vec<T::Plain>;

    fn to_plain(&self) -> Self::Plain {
        self.iter().map(T::to_plain).collect()
    }

    fn from_plain(plain: Self::Plain) -> Option<Self> {
        plain.into_iter().map(T::from_plain).collect()
    }
}

/// Each axis is its size and its stride.
impl Attribute for Axes {
    type Plain = Vec<(u32, u32)>;

    fn to_plain(&self) -> Self::Plain {
        self.iter().map(|axis| (axis.size() as u32, axis.stride() as u32)).collect()
    }

    fn from_plain(plain: Self::Plain) -> Option<Self> {
        plain.iter().try_fold(1u32, |devices, axis| devices.checked_mul(axis.0.max(1)))?;
        Some(plain.iter().map(|&(size, stride)| Axis::new(stride as _, size as _)).collect())
    }
}

impl Attribute for Sharding {
    type Plain = (<Vec<Axes> as Attribute>::Plain, <Axes as Attribute>::Plain);

    fn to_plain(&self) -> Self::Plain {
        (self.dims.to_plain(), self.pending.to_plain())
    }

    fn from_plain((dims, pending): Self::Plain) -> Option<Self> {
        Some(Self { dims: Vec::from_plain(dims)?, pending: Axes::from_plain(pending)? })
    }
}

impl Attribute for Constraint {
    type Plain = Vec<Option<<Axes as Attribute>::Plain>>;

    fn to_plain(&self) -> Self::Plain {
        self.dims.iter().map(|axes| axes.as_ref().map(Axes::to_plain)).collect()
    }

    fn from_plain(plain: Self::Plain) -> Option<Self> {
        let dim =
            |axes: Option<_>| axes.map_or(Some(None), |axes| Axes::from_plain(axes).map(Some));
        Some(Self { dims: plain.into_iter().map(dim).collect::<Option<_>>()? })
    }
}

/// The type and then the elements, separated by spaces.
impl Attribute for Literal {
    type Plain = String;

    fn to_plain(&self) -> String {
        self.scalars().fold(self.ty().to_string(), |text, element| text + &format!(" {element}"))
    }

    fn from_plain(plain: String) -> Option<Self> {
        let mut words = plain.split(' ');
        let ty = parse_type(words.next()?)?;
        let element = |word: &str| match ty.dtype.is_float() {
            true => word.parse().ok().map(Scalar::Float),
            false => word.parse().ok().map(Scalar::Int),
        };
        let elements: Vec<_> = words.map(element).collect::<Option<_>>()?;
        (elements.len() == ty.elements()).then(|| Self::from_fn(ty, |index| elements[index]))
    }
}
