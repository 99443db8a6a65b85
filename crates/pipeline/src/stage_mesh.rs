//! The sub-mesh of one rank, and how axes of the whole mesh look on it.

use std::sync::Arc;

use meshloom_ir::{Graph, Op};
use meshloom_mesh::{Axes, Axis, Mesh};
use meshloom_sharding::{Constraint, Placement, Sharding};

use crate::{Error, Result};

pub(crate) struct StageMesh<'a> {
    pub(crate) whole: &'a Mesh,
    /// The index of the pipeline's axis.
    index: Option<usize>,
    axis: Axis,
}

impl<'a> StageMesh<'a> {
    pub(crate) fn new(whole: &'a Mesh, axis: Option<&str>) -> Result<Self> {
        let index = axis.map(|name| whole.find_axis(name)).transpose()?;
        Ok(Self { whole, index, axis: index.map_or(Axis::new(1, 1), |index| whole.axis(index)) })
    }

    pub(crate) fn ranks(&self) -> usize {
        self.axis.size()
    }

    pub(crate) fn of_rank(&self, rank: usize) -> Mesh {
        self.index.map_or_else(|| self.whole.clone(), |index| self.whole.sub_mesh(index, rank))
    }

    pub(crate) fn constraint(&self, constraint: &Constraint) -> Result<Constraint> {
        let dims = constraint
            .dims
            .iter()
            .map(|axes| axes.as_ref().map(|axes| self.axes(axes)).transpose());
        Ok(Constraint { dims: dims.collect::<Result<_>>()? })
    }

    /// The whole mesh's axes for a placement on one rank's devices.
    pub(crate) fn lift(&self, placement: &Placement) -> Option<Sharding> {
        let local = (0..self.ranks()).find_map(|rank| placement.on(&self.of_rank(rank)))?;
        let border = [Axis::new(self.axis.stride(), 1)];
        let mut dims = Vec::new();
        for axes in &local.dims {
            // An axis of the sub-mesh may lie on both sides of the pipeline's axis. The part outside
            // it steps over all ranks.
            let mut lifted = Axes::default();
            for piece in axes.iter().flat_map(|axis| axis.pieces(&border)) {
                let is_outside = piece.stride() >= self.axis.stride();
                let stride =
                    if is_outside { piece.stride() * self.ranks() } else { piece.stride() };
                lifted.push(Axis::new(stride, piece.size()));
            }
            dims.push(lifted);
        }
        Some(Sharding::new(dims))
    }

    /// Restates every axis that the graph names.
    pub(crate) fn localize(&self, graph: &Graph) -> Result<Graph> {
        graph.rewrite(|b, node, x| {
            let mut op = node.op.clone();
            match &mut op {
                Op::Constrain(constraint) => *constraint = self.constraint(constraint)?,
                Op::Collective { axes, .. } | Op::AxisIndex(axes) => *axes = self.axes(axes)?,
                Op::Manual { inputs, outputs } => {
                    for sharding in inputs.iter_mut().chain(outputs) {
                        for axes in sharding.dims.iter_mut().chain([&mut sharding.pending]) {
                            *axes = self.axes(axes)?;
                        }
                    }
                }
                _ => {}
            }
            let regions = node.regions.iter().map(|region| self.localize(region).map(Arc::new));
            Ok(b.try_node(op, x, regions.collect::<Result<_>>()?)?)
        })
    }

    /// The same axes on one rank's sub-mesh.
    fn axes(&self, axes: &Axes) -> Result<Axes> {
        if let Some(index) = self.index
            && axes.overlaps(self.axis)
        {
            let name = self.whole.axis_name(index);
            return Err(Error::Cut(format!(
                "the stages lie along `{name}`, so no tensor can be split over it"
            )));
        }
        let without_ranks = |axis: &Axis| {
            let is_outside = axis.stride() >= self.axis.period();
            let stride = if is_outside { axis.stride() / self.ranks() } else { axis.stride() };
            Axis::new(stride, axis.size())
        };
        Ok(axes.iter().map(without_ranks).collect())
    }
}
