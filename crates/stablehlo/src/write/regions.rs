//! Ops with regions.

use meshloom_ir::{DType, Graph, Node, Op, Reducer, Type};

use super::ops::{binary_name, comparison, is_dilated, window_attributes};
use super::text::{Operand, Writer, array};
use crate::{Error, Result};

impl Writer {
    /// Reductions, windows and scatters. Sums of 16-bit floats are kept in f32.
    pub(super) fn combining(
        &mut self,
        node: &Node,
        x: &[Operand],
        mut types: Vec<Type>,
    ) -> Result<Vec<Operand>> {
        let (reducer, summed) = match node.op {
            Op::Reduce { reducer, .. } | Op::ReduceWindow { reducer, .. } => (Some(reducer), 0..1),
            Op::Scatter { combine, .. } => (combine, 0..2),
            _ => (Some(Reducer::Sum), 0..2),
        };
        let narrow = types[0].dtype;
        let mut x = x.to_vec();
        if matches!(reducer, Some(Reducer::Sum | Reducer::Product))
            && narrow != narrow.accumulator()
        {
            types[0].dtype = narrow.accumulator();
            for x in x[summed].iter_mut() {
                *x = self.convert(x, x.ty.dtype.accumulator());
            }
        }
        let dtype = types[0].dtype;
        let mut regions = vec![match node.regions.first() {
            Some(region) => self.graph_region(region)?,
            None => self.reducer(reducer, dtype)?,
        }];
        // A well-known reducer has no initial value among its operands. A scatter needs none.
        if let Some(reducer) = reducer
            && node.regions.is_empty()
            && !matches!(node.op, Op::Scatter { .. })
        {
            x.push(self.scalar(dtype, reducer.identity(dtype)));
        }
        let windows = |window: &[meshloom_ir::WindowDim]| {
            let sliding = window_attributes(window, ["base_dilations", "window_dilations"]);
            format!("window_dimensions = {}, {sliding}", array(window.iter().map(|dim| dim.size)))
        };
        let (name, attributes) = match &node.op {
            Op::Reduce { dims, .. } => ("reduce", format!("dimensions = {}", array(dims))),
            Op::ReduceWindow { window, .. } => ("reduce_window", windows(window)),
            Op::SelectAndScatter { window, select } if !is_dilated(window) => {
                let compare = |w: &mut Self, x: &[Operand]| {
                    Ok(vec![w.op("compare", x, &comparison(*select), Type::scalar(DType::Bool))])
                };
                regions.insert(0, self.region(&vec![Type::scalar(x[0].ty.dtype); 2], compare)?);
                ("select_and_scatter", windows(window))
            }
            Op::Scatter { dims, .. } => {
                let keys = [
                    "update_window_dims",
                    "inserted_window_dims",
                    "input_batching_dims",
                    "scatter_indices_batching_dims",
                    "scatter_dims_to_operand_dims",
                ];
                let (starts, numbers) = self.addressing(dims, keys, &x[0], &x[2..]);
                x = vec![x[0].clone(), starts, x[1].clone()];
                ("scatter", format!("scatter_dimension_numbers = #stablehlo.scatter<{numbers}>"))
            }
            _ => {
                return Err(Error::Write {
                    place: node.origin.source.clone(),
                    what: "the gradient of a dilated pooling window".into(),
                });
            }
        };
        let mut results = self.general(name, &x, &regions, &attributes, types);
        results[0] = self.convert(&results[0], narrow);
        Ok(results)
    }

    pub(super) fn control(
        &mut self,
        node: &Node,
        x: &[Operand],
        types: Vec<Type>,
    ) -> Result<Vec<Operand>> {
        // A branch takes no arguments, and reads the outer values instead.
        let region = |region: &std::sync::Arc<Graph>| match node.op {
            Op::Case => self.region(&[], |w, _| w.graph(region, &x[1..])),
            _ => self.graph_region(region),
        };
        let regions = node.regions.iter().map(region).collect::<Result<Vec<_>>>()?;
        Ok(match node.op {
            Op::Sort(dim) => self.general(
                "sort",
                x,
                &regions,
                &format!("dimension = {dim} : i64, is_stable = true"),
                types,
            ),
            Op::Case => self.general("case", &x[..1], &regions, "", types),
            _ => self.general("while", x, &regions, "", types),
        })
    }

    /// The region of a well-known reducer, or without one, that which keeps the second value.
    pub(super) fn reducer(&mut self, reducer: Option<Reducer>, dtype: DType) -> Result<String> {
        self.region(&vec![Type::scalar(dtype); 2], |w, x| match reducer.and_then(Reducer::binary) {
            Some(op) => Ok(vec![w.op(binary_name(op, dtype), x, "", Type::scalar(dtype))]),
            None => Ok(x[1..].to_vec()),
        })
    }

    /// The region that takes and gives what the graph `region` does.
    fn graph_region(&mut self, region: &Graph) -> Result<String> {
        self.region(&region.types(region.inputs()), |w, arguments| w.graph(region, arguments))
    }
}
