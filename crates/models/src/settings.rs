//! Checks on the fields of typed configurations, for `#[serde(deserialize_with)]`.

use serde::de::{Error, Unexpected};
use serde::{Deserialize, Deserializer};

/// The largest size, and the most layers, that a configuration may ask for.
const MAX_SIZE: u64 = 1 << 24;
const MAX_LAYERS: u64 = 1 << 10;

/// A width or a count. `T` is `usize`, or `Option<usize>` for one whose default depends on others.
pub(crate) fn size<'de, D: Deserializer<'de>, T: From<usize>>(field: D) -> Result<T, D::Error> {
    count_up_to(MAX_SIZE, field).map(T::from)
}

/// A number of layers.
pub(crate) fn layers<'de, D: Deserializer<'de>, T: From<usize>>(field: D) -> Result<T, D::Error> {
    count_up_to(MAX_LAYERS, field).map(T::from)
}

/// A rate of dropout, or an epsilon.
pub(crate) fn fraction<'de, D: Deserializer<'de>>(field: D) -> Result<f64, D::Error> {
    let value = f64::deserialize(field)?;
    if !(0.0..1.0).contains(&value) {
        return Err(Error::invalid_value(Unexpected::Float(value), &"a number from 0 to below 1"));
    }
    Ok(value)
}

/// A number above zero.
pub(crate) fn positive<'de, D: Deserializer<'de>, T: From<f64>>(field: D) -> Result<T, D::Error> {
    let value = f64::deserialize(field)?;
    if value <= 0.0 {
        return Err(Error::invalid_value(Unexpected::Float(value), &"a positive number"));
    }
    Ok(value.into())
}

fn count_up_to<'de, D: Deserializer<'de>>(most: u64, field: D) -> Result<usize, D::Error> {
    let count = u64::deserialize(field)?;
    if !(1..=most).contains(&count) {
        let expected = format!("a number from 1 to {most}");
        return Err(Error::invalid_value(Unexpected::Unsigned(count), &expected.as_str()));
    }
    Ok(count as usize)
}
