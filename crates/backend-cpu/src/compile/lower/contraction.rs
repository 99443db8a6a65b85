//! Contractions and convolutions as batches of matrix products.

use meshloom_ir::{DotDims, Scalar, Type, WindowDim};

use super::Lowering;
use crate::plan::Kernel;
use crate::view::{Dims, View};

impl Lowering<'_> {
    /// With a `limit`, an `i32` scalar, the sum stops at that index of its one dimension.
    pub(super) fn dot(
        &mut self,
        a: &View,
        b: &View,
        dims: &DotDims,
        limit: Option<View>,
        out: &View,
    ) {
        let (a_batch, b_batch): (Vec<_>, Vec<_>) = dims.batch.iter().copied().unzip();
        let mut contract = dims.contract.clone();
        contract
            .sort_by_key(|&(left, right)| std::cmp::Reverse(a.strides[left].min(b.strides[right])));
        let (a_inner, b_inner): (Vec<_>, Vec<_>) = contract.into_iter().unzip();
        let rows = dims.free_lhs(a.rank());
        let cols = dims.free_rhs(b.rank());
        let a = self.matrices(a, [&a_batch, &rows, &a_inner]);
        let b = self.matrices(b, [&b_batch, &b_inner, &cols]);

        let batch = dims.batch.len();
        let shape = [&a.shape[..=batch], &b.shape[batch + 1..]].concat();
        let limit = limit.map(|limit| self.stored(&limit));
        let product = Kernel::Dot { epilogue: false, limited: limit.is_some() };
        let reads = |a, b| [a, b].into_iter().chain(limit).collect();
        match out.reshaped(&shape) {
            Some(c) if c.has_dense_rows() => self.push(product, reads(a, b), vec![c]),
            Some(c) if flipped(&c).has_dense_rows() => {
                self.push(product, reads(flipped(&b), flipped(&a)), vec![flipped(&c)]);
            }
            _ => {
                let dense = self.fresh(&out.ty());
                self.push(product, reads(a, b), vec![View::dense(dense.slot, out.dtype, &shape)]);
                self.copy(&dense, out);
            }
        }
    }

    /// Multiplies the kernel with a view of every window of `x`.
    pub(super) fn conv(
        &mut self,
        x: &View,
        kernel: &View,
        window: &[WindowDim],
        ty: &Type,
    ) -> Option<View> {
        let spatial = window.len();
        let group = spatial + 1;
        let channel = spatial + 2;
        let patches = self.windows(x, 1, window, Scalar::Int(0))?;
        // [N, S'.., G, K.., C], so that a patch's elements are in the kernel's order.
        let order: Vec<_> =
            (0..channel).chain(channel + 1..patches.rank()).chain([channel]).collect();
        let taps = (0..spatial).map(|tap| (channel + tap, tap));
        let dims = DotDims {
            batch: vec![(group, spatial)],
            contract: taps.chain([(channel + spatial, spatial + 1)]).collect(),
        };
        let out = self.fresh(ty);
        let groups_first: Vec<_> = [group].into_iter().chain(0..group).chain([channel]).collect();
        self.dot(&patches.permuted(&order), kernel, &dims, None, &out.permuted(&groups_first));
        Some(out)
    }

    /// `view` as `[batch.., rows, cols]`, copied if its strides cannot say that.
    fn matrices(&mut self, view: &View, [batch, rows, cols]: [&[usize]; 3]) -> View {
        let size = |dims: &[usize]| dims.iter().map(|&dim| view.shape[dim]).product();
        let finest = |dims: &[usize]| {
            dims.iter()
                .map(|&dim| view.strides[dim].unsigned_abs())
                .filter(|&stride| stride > 0)
                .min()
        };
        // A copy, if one is needed, keeps the finest dimension innermost.
        let flip = finest(rows).zip(finest(cols)).is_some_and(|(rows, cols)| rows < cols);
        let (major, minor) = if flip { (cols, rows) } else { (rows, cols) };
        let shape: Dims =
            batch.iter().map(|&dim| view.shape[dim]).chain([size(major), size(minor)]).collect();
        let ordered = view.permuted(&[batch, major, minor].concat());
        let ordered =
            if ordered.runs_forward() { self.stored(&ordered) } else { self.copied(&ordered) };
        let matrices = self.reshaped(&ordered, &shape);
        if flip { flipped(&matrices) } else { matrices }
    }
}

/// The view with its last two dimensions exchanged.
fn flipped(view: &View) -> View {
    let (mut view, last) = (view.clone(), view.rank() - 1);
    view.shape.swap(last - 1, last);
    view.strides.swap(last - 1, last);
    view
}
