use super::reduction::window_counts;
use super::{Checked, distinct, sizes};
use crate::{DType, DotDims, Type, WindowDim};

pub(super) fn dot(dims: &DotDims, dtype: DType, [a, b]: [&Type; 2]) -> Checked {
    element_types(a, b, dtype)?;
    distinct(dims.pairs().map(|pair| pair.0), a.rank())?;
    distinct(dims.pairs().map(|pair| pair.1), b.rank())?;
    for (i, j) in dims.pairs() {
        require!(a.shape[i] == b.shape[j], "dimensions {i} and {j} are paired, but differ in size");
    }
    let from_a = dims.batch.iter().map(|pair| pair.0).chain(dims.free_lhs(a.rank()));
    let shape: Vec<_> = sizes(a, from_a).chain(sizes(b, dims.free_rhs(b.rank()))).collect();
    Ok(Type::new(dtype, shape))
}

pub(super) fn conv(window: &[WindowDim], dtype: DType, [x, kernel]: [&Type; 2]) -> Checked {
    element_types(x, kernel, dtype)?;
    let n = window.len();
    require!(x.rank() == n + 3 && kernel.rank() == n + 3, "both need {} dimensions", n + 3);
    require!(x.shape[n + 1..] == kernel.shape[n..n + 2], "the groups or channels differ");
    let sized = window.iter().zip(&kernel.shape).all(|(window, &size)| window.size == size);
    require!(sized, "the window is not the kernel's size");
    let spatial = window_counts(window, &x.shape[1..=n])?;
    let features = [kernel.shape[n], kernel.shape[n + 2]];
    Ok(Type::new(dtype, [&x.shape[..1], &spatial, &features].concat()))
}

fn element_types(a: &Type, b: &Type, result: DType) -> Checked<()> {
    require!(a.dtype == b.dtype, "the element types differ");
    require!(a.dtype.is_float() == result.is_float(), "it cannot give {result}");
    Ok(())
}
