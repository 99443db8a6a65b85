//! Partition specs: shardings as users write them, by the names of axes.

use std::fmt;
use std::str::FromStr;

use meshloom_mesh::{Axes, Axis, Mesh};

use crate::{Constraint, Error, Result, Sharding};

/// Builds a [`Spec`], one entry a dimension: `_` (whole), `?` (the compiler chooses), an axis's
/// name or index, or a tuple of axes, major first.
///
/// ```
/// let spec = meshloom_sharding::spec![("data", "fsdp"), _, ?, 1];
/// assert_eq!(spec.to_string(), "((data,fsdp),_,?,1)");
/// ```
#[macro_export]
macro_rules! spec {
    (@entry _) => { $crate::Entry::whole() };
    (@entry ?) => { $crate::Entry::Open };
    (@entry ($($axis:expr),* $(,)?)) => { $crate::Entry::Axes(::std::vec![$($axis.to_string()),*]) };
    (@entry $axis:expr) => { $crate::Entry::Axes(::std::vec![$axis.to_string()]) };
    ($($entry:tt),* $(,)?) => { $crate::Spec::new([$($crate::spec!(@entry $entry)),*]) };
}

/// How to split each dimension of a tensor. It reads and prints as a Python tuple: `((x,y),None)`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Spec(Vec<Entry>);

/// What a [`Spec`] asks of one dimension.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Entry {
    /// The compiler chooses.
    Open,
    /// The names or indices of the axes that split it, major first. With none it stays whole.
    Axes(Vec<String>),
}

impl Entry {
    /// A dimension that is not split.
    pub fn whole() -> Self {
        Self::Axes(Vec::new())
    }
}

impl Spec {
    /// A spec with one entry a dimension.
    pub fn new(entries: impl IntoIterator<Item = Entry>) -> Self {
        Self(entries.into_iter().collect())
    }

    /// The spec that keeps all of `rank` dimensions whole.
    pub fn replicated(rank: usize) -> Self {
        Self(vec![Entry::whole(); rank])
    }

    /// The spec that resolves to `sharding`'s splits on `mesh`.
    pub fn describe(sharding: &Sharding, mesh: &Mesh) -> Self {
        Self::new(sharding.dims.iter().map(|axes| Entry::Axes(mesh.axis_names(axes))))
    }

    /// The entries, one a dimension.
    pub fn entries(&self) -> &[Entry] {
        &self.0
    }

    /// Looks the axes up in `mesh`, for a tensor of `rank` dimensions.
    pub fn resolve(&self, mesh: &Mesh, rank: usize) -> Result<Constraint> {
        if self.0.len() != rank {
            return Err(Error::Rank { spec: self.to_string(), entries: self.0.len(), rank });
        }
        let mut used_axes: Vec<Axis> = Vec::new();
        // Axes of size 1 overlap nothing, so repeats of those show only in their indices.
        let mut used_indices = Vec::new();
        let mut dims = Vec::new();
        for entry in &self.0 {
            let Entry::Axes(names) = entry else {
                dims.push(None);
                continue;
            };
            let mut axes = Axes::default();
            for name in names {
                let axis = mesh.named_axis(name)?;
                let index = mesh.find_axis(name).ok();
                let is_repeated = used_axes.iter().any(|used| used.overlaps(axis))
                    || index.is_some_and(|index| used_indices.contains(&index));
                if is_repeated {
                    return Err(Error::RepeatedAxis { spec: self.to_string(), axis: name.clone() });
                }
                used_axes.push(axis);
                used_indices.extend(index);
                axes.push(axis);
            }
            dims.push(Some(axes));
        }
        Ok(Constraint { dims })
    }
}

impl FromStr for Spec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let entries = || tuple(text)?.into_iter().map(entry).collect::<Result<_, String>>();
        entries().map(Self).map_err(|cause| Error::Syntax { text: text.into(), cause })
    }
}

fn entry(text: &str) -> Result<Entry, String> {
    Ok(match text {
        "None" | "_" => Entry::whole(),
        "?" => Entry::Open,
        _ if text.starts_with('(') => {
            Entry::Axes(tuple(text)?.into_iter().map(axis).collect::<Result<_, _>>()?)
        }
        _ => Entry::Axes(vec![axis(text)?]),
    })
}

fn axis(text: &str) -> Result<String, String> {
    let unquote = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    let name = unquote('\'').or_else(|| unquote('"')).unwrap_or(text);
    let is_word = name.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | ':'));
    if is_word && !matches!(name, "" | "_" | "None") {
        Ok(name.into())
    } else {
        Err(format!("`{text}` is not the name or index of an axis"))
    }
}

/// The items of `(a, (b, c), d,)`.
fn tuple(text: &str) -> Result<Vec<&str>, String> {
    let inner = text.trim().strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
    let inner = inner.ok_or_else(|| format!("`{text}` is not in parentheses"))?;
    let mut depth = 0isize;
    let is_separator = |c| {
        depth += isize::from(c == '(') - isize::from(c == ')');
        c == ',' && depth == 0
    };
    let mut items: Vec<_> = inner.split(is_separator).map(str::trim).collect();
    items.pop_if(|last| last.is_empty());
    Ok(items)
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({})", self.0.iter().map(Entry::to_string).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Open => f.write_str("?"),
            Self::Axes(names) => match &names[..] {
                [] => f.write_str("_"),
                [name] => f.write_str(name),
                _ => write!(f, "({})", names.join(",")),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use meshloom_mesh::Device;

    use super::*;

    #[test]
    fn python_spellings_are_read() {
        let read = |text: &str| text.parse::<Spec>();
        assert_eq!(read("( 'x', None, )"), Ok(spec!["x", _]));
        assert_eq!(read("((x,\"y\"),?,0)"), Ok(spec![("x", "y"), ?, 0]));
        assert_eq!(read("()"), Ok(spec![]));
        for bad in ["", "x", "(x", "(x))", "(,)", "(x,,y)", "(((x)))", "(-1)", "((x,None))"] {
            assert!(matches!(read(bad), Err(Error::Syntax { .. })), "{bad}");
        }
    }

    #[test]
    fn an_axis_serves_once() {
        let devices = (0..4).map(|id| Device::new("cpu", id));
        let mesh = Mesh::new(devices, [("x", 4), ("y", 1)]).unwrap();
        for spec in [spec!["x", 0], spec!["y", "y"], spec!["x:1:2", "x"]] {
            assert!(matches!(spec.resolve(&mesh, 2), Err(Error::RepeatedAxis { .. })), "{spec}");
        }
        let halves = spec!["x:2:2", "x:1:2"];
        assert_eq!(Spec::describe(&halves.resolve(&mesh, 2).unwrap().closed(), &mesh), halves);
    }
}
