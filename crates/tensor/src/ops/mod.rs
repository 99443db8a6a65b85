//! The ops, by family. Each checks and normalises its arguments, so that the IR stays simple.

mod contraction;
mod convolution;
mod einsum;
mod elementwise;
mod fused;
mod indexing;
mod movement;
mod reduction;

use std::ops::{Range, RangeFull};

use meshloom_ir::{Builder, Value};

pub use self::convolution::Convolution;
pub use self::elementwise::Operand;
pub(crate) use self::indexing::as_index;
use crate::tensor::Checked;

/// The index of a dimension. A negative one counts from the end.
pub trait Dim: Copy {
    /// The index from the start, among `rank` dimensions, or why there is none.
    fn resolve(self, rank: usize) -> Result<usize, String>;
}

/// Some dimensions: one, an array or slice of them, a range, or `..` for all.
pub trait Dims {
    /// The indices from the start, among `rank` dimensions, or why there are none.
    fn resolve_all(self, rank: usize) -> Result<Vec<usize>, String>;
}

impl Dim for usize {
    fn resolve(self, rank: usize) -> Checked<usize> {
        if self < rank {
            Ok(self)
        } else {
            Err(format!("there is no dimension {self} among {rank}"))
        }
    }
}

impl Dim for i32 {
    fn resolve(self, rank: usize) -> Checked<usize> {
        let index =
            if self < 0 { rank.checked_add_signed(self as isize) } else { Some(self as usize) };
        index
            .filter(|&dim| dim < rank)
            .ok_or_else(|| format!("there is no dimension {self} among {rank}"))
    }
}

impl<D: Dim> Dims for D {
    fn resolve_all(self, rank: usize) -> Checked<Vec<usize>> {
        [self].resolve_all(rank)
    }
}

impl<D: Dim, const N: usize> Dims for [D; N] {
    fn resolve_all(self, rank: usize) -> Checked<Vec<usize>> {
        self[..].resolve_all(rank)
    }
}

impl<D: Dim> Dims for &[D] {
    fn resolve_all(self, rank: usize) -> Checked<Vec<usize>> {
        self.iter().map(|dim| dim.resolve(rank)).collect()
    }
}

impl Dims for Range<usize> {
    fn resolve_all(self, rank: usize) -> Checked<Vec<usize>> {
        self.map(|dim| dim.resolve(rank)).collect()
    }
}

impl Dims for RangeFull {
    fn resolve_all(self, rank: usize) -> Checked<Vec<usize>> {
        Ok((0..rank).collect())
    }
}

/// Repeats `x` to fill `shape`, with the last dimensions aligned.
pub(crate) fn stretch(b: &mut Builder, x: Value, shape: &[usize]) -> Checked {
    let given = b.shape(x);
    let mut aligned = given.iter().rev().zip(shape.iter().rev());
    if given.len() > shape.len() || aligned.any(|(&from, &to)| from != 1 && from != to) {
        return Err(format!("{given:?} does not broadcast to {shape:?}"));
    }
    let dims = Vec::from_iter(shape.len() - given.len()..shape.len());
    Ok(b.broadcast(x, shape, &dims))
}

/// The shape that all of `shapes` broadcast to, by NumPy's rules.
fn common_shape(shapes: &[&[usize]]) -> Checked<Vec<usize>> {
    let mut common = vec![1; shapes.iter().map(|shape| shape.len()).max().unwrap_or(0)];
    for shape in shapes {
        for (so_far, &size) in common.iter_mut().rev().zip(shape.iter().rev()) {
            if *so_far == 1 {
                *so_far = size;
            } else if size != 1 && size != *so_far {
                return Err(format!("the sizes {so_far} and {size} do not broadcast"));
            }
        }
    }
    Ok(common)
}

fn broadcast_together(b: &mut Builder, x: &[Value]) -> Checked<Vec<Value>> {
    let shape = common_shape(&Vec::from_iter(x.iter().map(|&value| b.shape(value))))?;
    x.iter().map(|&value| stretch(b, value, &shape)).collect()
}
