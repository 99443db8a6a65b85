//! Data that is read a block at a time, so that each device gets only its own part.

use std::convert::Infallible;
use std::ops::Range;

use meshloom_ir::Literal;

use crate::Result;

/// A block of a tensor: a range of indices in each dimension.
pub type Region = [Range<usize>];

/// The elements of a tensor that need not be in memory: a file, an initialiser, a data set.
pub trait DataSource: Send + Sync {
    /// Writes the elements of `region`, which is never empty, to `out`: row-major, without gaps.
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()>;
}

impl<F: Fn(&Region, &mut [u8]) -> Result<()> + Send + Sync> DataSource for F {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        self(region, out)
    }
}

impl DataSource for Literal {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let whole: Vec<_> = self.ty().shape.iter().map(|&size| 0..size).collect();
        copy_overlap((self.bytes(), &whole), (out, region), region, self.ty().dtype.bytes());
        Ok(())
    }
}

/// Calls `visit(from, to, length)` for each run of `part`'s elements that is contiguous both in
/// the row-major block `source` and in the row-major block `target`, which both contain `part`.
/// Offsets and lengths count elements.
pub fn for_each_run<E>(
    source: &Region,
    target: &Region,
    part: &Region,
    mut visit: impl FnMut(usize, usize, usize) -> Result<(), E>,
) -> Result<(), E> {
    let is_whole = |dim: usize| part[dim] == source[dim] && part[dim] == target[dim];
    let outer = (0..part.len()).rfind(|&dim| !is_whole(dim)).unwrap_or(0);
    let count = |dims: &Region| dims.iter().map(|range| range.len()).product::<usize>();
    let runs = count(&part[..outer]);
    let length = count(&part[outer..]);
    let mut index: Vec<_> = part.iter().map(|range| range.start).collect();
    for _ in 0..if length == 0 { 0 } else { runs } {
        let offset = |block: &Region| {
            block.iter().zip(&index).fold(0, |n, (r, i)| n * r.len() + i - r.start)
        };
        visit(offset(source), offset(target), length)?;
        for dim in (0..outer).rev() {
            index[dim] += 1;
            if index[dim] < part[dim].end {
                break;
            }
            index[dim] = part[dim].start;
        }
    }
    Ok(())
}

/// Copies the elements, of `width` bytes, that lie in `within` and in both row-major blocks.
/// Returns how many there were.
pub fn copy_overlap(
    from: (&[u8], &Region),
    to: (&mut [u8], &Region),
    within: &Region,
    width: usize,
) -> usize {
    let part = overlap(&overlap(from.1, to.1), within);
    let Ok(()) = for_each_run(from.1, to.1, &part, |source, target, length| {
        to.0[target * width..][..length * width]
            .copy_from_slice(&from.0[source * width..][..length * width]);
        Ok::<_, Infallible>(())
    });
    elements(&part)
}

pub(crate) fn overlap(a: &Region, b: &Region) -> Vec<Range<usize>> {
    a.iter().zip(b).map(|(a, b)| a.start.max(b.start)..a.end.min(b.end)).collect()
}

pub(crate) fn elements(region: &Region) -> usize {
    region.iter().map(|range| range.len()).product()
}
