//! Matrix products.
//!
//! PyTorch flattens `linear`, `matmul` and `einsum` into products of matrices, and some models do so by
//! hand. A dimension that merges the batch with the tokens or the heads cannot stay split over both. But
//! the flat operands are only views, so their bases still tell what was merged. The product is taken on
//! those dimensions, and PyTorch gets a flat view of it.

use meshloom::Tensor;

use super::{Argument, Call, Lowering, Output, Outputs, one};
use crate::error::Result;
use crate::storage::{Operand, record};

pub(super) fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "mm" => |call| one(Product::of(call, "self", "mat2", 2)?.into_output()),
        "bmm" => |call| one(Product::of(call, "self", "mat2", 3)?.into_output()),
        "addmm" => |call| with_addend(call, Product::of(call, "mat1", "mat2", 2)?),
        "baddbmm" => |call| with_addend(call, Product::of(call, "batch1", "batch2", 3)?),
        _ => return None,
    })
}

struct Product {
    value: Tensor,
    /// For each dimension that PyTorch sees, the sizes of those that the value has for it.
    sizes: Vec<Vec<usize>>,
}

impl Product {
    /// `[m, k]` times `[k, n]`, each after a batch dimension if the `rank` is 3.
    fn of(call: &Call, left: &str, right: &str, rank: usize) -> Result<Self> {
        call.require("out_dtype", !call.has("out_dtype"))?;
        let [lhs, rhs] = [call.operand(left)?, call.operand(right)?];
        call.require(left, lhs.rank() == rank && rhs.rank() == rank)?;
        let [row_dim, column_dim] = [rank - 2, rank - 1];
        call.require(right, lhs.shape()[column_dim] == rhs.shape()[row_dim])?;
        call.require(right, lhs.shape()[..row_dim] == rhs.shape()[..row_dim])?;

        let merged = |x: &Operand, dim| x.geometry.merged_sizes(dim, &x.base.geometry);
        let mut batch = Vec::new();
        if rank == 3 {
            batch = std::cmp::max_by_key(merged(rhs, 0), merged(lhs, 0), Vec::len);
        }
        let rows = merged(lhs, row_dim);
        let columns = merged(rhs, column_dim);
        let mut summed = merged(lhs, column_dim);
        if summed != merged(rhs, row_dim) {
            summed = vec![lhs.shape()[column_dim]];
        }

        let unmerged =
            |x: &Operand, sizes: [&[usize]; 3]| x.read_as(&x.geometry.split(&sizes[3 - rank..]));
        let lhs = unmerged(lhs, [&batch, &rows, &summed])?;
        let rhs = unmerged(rhs, [&batch, &summed, &columns])?;
        let paired: Vec<_> = (0..batch.len()).map(|dim| (dim, dim)).collect();
        let summed_pair = |dim| (batch.len() + rows.len() + dim, batch.len() + dim);
        let contracted: Vec<_> = (0..summed.len()).map(summed_pair).collect();
        let value =
            record(call.name(), &[&lhs, &rhs], |b, x| b.dot(x[0], x[1], &paired, &contracted))?;
        Ok(Self { value, sizes: [batch, rows, columns][3 - rank..].to_vec() })
    }

    fn shape(&self) -> Vec<usize> {
        self.sizes.iter().map(|sizes| sizes.iter().product()).collect()
    }

    fn into_output(self) -> Output {
        let shape = self.shape();
        Output::merged(self.value, &shape)
    }
}

/// `beta * self + alpha * product`.
fn with_addend(call: &Call, mut product: Product) -> Outputs {
    let scaled = |x: Tensor, name| -> Result<Tensor> {
        let is_one = matches!(call.get(name), Argument::Int(1));
        Ok(if is_one { x } else { x * call.number(name)?.float() })
    };
    let addend = call.operand("self")?;
    let expanded =
        addend.geometry.expanded(&product.shape()).ok_or("the addend does not broadcast")?;
    let sizes: Vec<_> = product.sizes.iter().map(Vec::as_slice).collect();
    product.value = scaled(product.value, "alpha")?;
    // With a `beta` of 0, not even a NaN in the addend counts.
    if call.number("beta")?.float() != 0.0 {
        product.value = product.value + scaled(addend.read_as(&expanded.split(&sizes))?, "beta")?;
    }
    one(product.into_output())
}
