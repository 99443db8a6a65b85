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
        let further = |own: Axis| {
            Axis::new(
                own.stride() * if own.stride() >= self.axis.stride() { self.ranks() } else { 1 },
                own.size(),
            )
        };
        Some(Sharding::new(
            local
                .dims
                .iter()
                .map(|axes| axes.iter().flat_map(|own| own.pieces(&border)).map(further).collect()),
        ))
    }

    /// Restates every axis that the graph names.
    pub(crate) fn localize(&self, graph: &Graph) -> Result<Graph> {
        graph.rewrite(|b, node, x| {
            let mut op = node.op.clone();
            match &mut op {
                Op::Constrain(constraint) => *constraint = self.constraint(constraint)?,
                Op::Collective { axes, .. } | Op::AxisIndex(axes) => *axes = self.axes(axes)?,
                Op::Manual { inputs, outputs } => {
                    for axes in inputs
                        .iter_mut()
                        .chain(outputs)
                        .flat_map(|own| own.dims.iter_mut().chain([&mut own.pending]))
                    {
                        *axes = self.axes(axes)?;
                    }
                }
                _ => {}
            }
            let regions = node.regions.iter().map(|region| self.localize(region).map(Arc::new));
            Ok(b.try_node(op, x, regions.collect::<Result<_>>()?)?)
        })
    }

    fn axes(&self, axes: &Axes) -> Result<Axes> {
        if let (Some(index), true) = (self.index, axes.overlaps(self.axis)) {
            let name = self.whole.axis_name(index);
            return Err(Error::Cut(format!(
                "the stages lie along `{name}`, so no tensor can be split over it"
            )));
        }
        let closer = |own: &Axis| {
            own.stride() / if own.stride() >= self.axis.period() { self.ranks() } else { 1 }
        };
        Ok(axes.iter().map(|own| Axis::new(closer(own), own.size())).collect())
    }
}
