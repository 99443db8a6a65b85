//! The names and sizes of a mesh's axes, without devices.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// The most devices that a mesh may have.
pub const MAX_DEVICES: usize = 1 << 16;

/// The axes of a mesh, major first. It reads and prints as `x=2,y=4`, or `2,4` without names.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MeshShape {
    // An unnamed axis goes by its index, which no name can equal.
    axes: Vec<(String, usize)>,
}

impl MeshShape {
    /// Axes with the given names and sizes.
    pub fn new(axes: impl IntoIterator<Item = (impl Into<String>, usize)>) -> Result<Self> {
        let axes: Vec<(String, usize)> = axes.into_iter().map(|(n, s)| (n.into(), s)).collect();
        for (index, (name, _)) in axes.iter().enumerate() {
            if !is_name(name) {
                return Err(Error::BadName(name.clone()));
            }
            if axes[..index].iter().any(|(earlier, _)| earlier == name) {
                return Err(Error::RepeatedName(name.clone()));
            }
        }
        Self::checked(axes)
    }

    /// Axes that are known only by their indices.
    pub fn unnamed(sizes: impl IntoIterator<Item = usize>) -> Result<Self> {
        Self::checked(sizes.into_iter().enumerate().map(|(i, n)| (i.to_string(), n)).collect())
    }

    /// The number of devices.
    pub fn size(&self) -> usize {
        self.axes.iter().map(|(_, size)| size).product()
    }

    /// Each axis's name and size. An unnamed axis has its index for a name.
    pub fn axes(&self) -> &[(String, usize)] {
        &self.axes
    }

    /// Whether the axes have names of their own.
    pub fn is_named(&self) -> bool {
        self.axes.iter().all(|(name, _)| is_name(name))
    }

    pub(crate) fn without(&self, index: usize) -> Self {
        let mut axes = self.axes.clone();
        axes.remove(index);
        if !self.is_named() {
            for (index, (name, _)) in axes.iter_mut().enumerate() {
                *name = index.to_string();
            }
        }
        Self { axes }
    }

    fn checked(axes: Vec<(String, usize)>) -> Result<Self> {
        if let Some((name, _)) = axes.iter().find(|(_, size)| *size == 0) {
            return Err(Error::EmptyAxis(name.clone()));
        }
        let devices = axes.iter().fold(1usize, |n, (_, size)| n.saturating_mul(*size));
        if devices > MAX_DEVICES { Err(Error::TooManyDevices) } else { Ok(Self { axes }) }
    }
}

fn is_name(name: &str) -> bool {
    let mut letters = name.chars();
    let starts_well = letters.next().is_some_and(|c| c.is_alphabetic() || c == '_');
    starts_well && letters.all(|c| c.is_alphanumeric() || c == '_') && !matches!(name, "_" | "None")
}

impl FromStr for MeshShape {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let syntax = |cause: String| Error::Syntax { text: text.into(), cause };
        let size = |word: &str| {
            word.trim().parse().map_err(|_| syntax(format!("`{}` is not a size", word.trim())))
        };
        if !text.contains('=') {
            return Self::unnamed(text.split(',').map(size).collect::<Result<Vec<_>>>()?);
        }
        let axis = |part: &str| match part.split_once('=') {
            Some((name, count)) => Ok((name.trim().to_owned(), size(count)?)),
            None => Err(syntax(format!("`{part}` lacks a name or a size"))),
        };
        Self::new(text.split(',').map(axis).collect::<Result<Vec<_>>>()?)
    }
}

impl fmt::Display for MeshShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axis = |(name, size): &(String, usize)| {
            if is_name(name) { format!("{name}={size}") } else { size.to_string() }
        };
        let axes: Vec<_> = self.axes.iter().map(axis).collect();
        f.write_str(&if axes.is_empty() { "1".into() } else { axes.join(",") })
    }
}
