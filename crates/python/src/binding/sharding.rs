//! Meshes, marks, and where programs run.

use std::collections::BTreeMap;
use std::sync::Arc;

use meshloom::mesh::MeshShape;
use meshloom::pipeline::{Pipelining, Timetable, schedule_named};
use meshloom::{Layout, Mesh, Spec, Tensor, Tree};
use pyo3::prelude::*;

use super::state::record;
use super::tensors::{PyStorage, PyView};
use crate::error::{Error, Result};
use crate::storage::{Home, Mark};

#[pyclass(name = "Mesh", module = "meshloom._core", frozen)]
pub(super) struct PyMesh(pub(super) Mesh);

#[pymethods]
impl PyMesh {
    #[new]
    fn new(
        py: Python<'_>,
        ids: Vec<usize>,
        sizes: Vec<usize>,
        names: Option<Vec<String>>,
    ) -> PyResult<Self> {
        record(py, |session| {
            let shape = match names {
                Some(names) if names.len() != sizes.len() => {
                    return Err(
                        format!("the names {names:?} do not fit the shape {sizes:?}").into()
                    );
                }
                Some(names) => MeshShape::new(names.into_iter().zip(sizes))?,
                None => MeshShape::unnamed(sizes)?,
            };
            let count = ids.iter().max().map_or(1, |last| last.saturating_add(1));
            let devices = session.runtime.devices(count)?;
            Ok(Self(Mesh::with_shape(ids.iter().map(|&id| devices[id]), shape)?))
        })
    }

    /// The spec of each tensor under `rules`, or else split over `fsdp` along its largest dimension.
    fn specs_for(
        &self,
        py: Python<'_>,
        shapes: BTreeMap<String, Vec<usize>>,
        rules: Vec<(String, String)>,
        fsdp: Option<String>,
    ) -> PyResult<BTreeMap<String, String>> {
        record(py, |_| {
            let mut layout = fsdp.map_or_else(Layout::new, |axis| Layout::new().fsdp(axis));
            for (pattern, spec) in rules {
                layout = layout.rule(pattern, spec.parse()?);
            }
            // These are never allocated.
            let tensors = shapes.into_iter().map(|(path, shape)| (path, Tensor::zeros(shape)));
            let placed = BTreeMap::from_iter(tensors).shard(&self.0, &layout)?;
            let spec = |tensor: Tensor| Some(tensor.placement()?.spec().to_string());
            Ok(placed
                .into_iter()
                .filter_map(|(path, tensor)| Some((path, spec(tensor)?)))
                .collect())
        })
    }
}

#[pyclass(name = "Home", module = "meshloom._core", frozen)]
pub(super) struct PyHome(Arc<Home>);

#[pymethods]
impl PyHome {
    #[staticmethod]
    fn auto(mesh: &PyMesh) -> Self {
        Self(Arc::new(Home { mesh: mesh.0.clone(), is_auto: true, pipelining: None }))
    }

    #[staticmethod]
    fn pipeline(
        mesh: &PyMesh,
        cuts: Vec<String>,
        microbatches: usize,
        schedule: &str,
    ) -> PyResult<Self> {
        let mesh = mesh.0.clone();
        let pipelining = Some(pipelining(&mesh, cuts, microbatches, schedule)?);
        Ok(Self(Arc::new(Home { mesh, is_auto: false, pipelining })))
    }
}

fn pipelining(
    mesh: &Mesh,
    cuts: Vec<String>,
    microbatches: usize,
    schedule: &str,
) -> Result<Pipelining> {
    const AXIS: &str = "stage";
    let ranks = mesh.named_axis(AXIS).ok().map(|axis| axis.size());
    if ranks.is_none() && !cuts.is_empty() {
        return Err(format!("cuts need a mesh axis named `{AXIS}`").into());
    }
    let mut pipelining = Pipelining::default();
    pipelining.axis = ranks.map(|_| AXIS.into());
    pipelining.cuts = cuts;
    pipelining.microbatches = microbatches;
    pipelining.schedule = schedule_named(schedule)?;
    Timetable::new(&*pipelining.schedule, ranks.unwrap_or(1), microbatches)?;
    Ok(pipelining)
}

/// Auto-sharding and a pipeline on the same devices combine, in either order.
#[pyfunction]
pub(super) fn set_home(
    py: Python<'_>,
    storages: Vec<PyRef<'_, PyStorage>>,
    home: &PyHome,
) -> PyResult<()> {
    record(py, |_| {
        for storage in storages {
            let mut contents = storage.0.lock();
            let mut new = Home::clone(&home.0);
            if let Some(old) = &contents.home
                && old.mesh.devices() == new.mesh.devices()
            {
                new.is_auto |= old.is_auto;
                new.pipelining = new.pipelining.or(old.pipelining.clone());
            }
            contents.home = Some(Arc::new(new));
        }
        Ok(())
    })
}

fn parse_mark(mesh: &PyMesh, spec: &str) -> PyResult<Mark> {
    Ok(Mark { mesh: mesh.0.clone(), spec: spec.parse::<Spec>().map_err(Error::from)? })
}

#[pyfunction]
pub(super) fn mark(py: Python<'_>, view: &PyView, mesh: &PyMesh, spec: &str) -> PyResult<()> {
    let mark = parse_mark(mesh, spec)?;
    record(py, |session| session.mark(&view.0, mark))
}

/// Splits a parameter's future optimizer state over `axis` too, as ZeRO-1 does.
#[pyfunction]
pub(super) fn mark_state(
    py: Python<'_>,
    parameter: &PyView,
    mesh: &PyMesh,
    axis: &str,
) -> PyResult<()> {
    record(py, |_| {
        let mut contents = parameter.0.storage.lock();
        let shape = &parameter.0.geometry.shape;
        let given = contents.mark.as_ref().map(|mark| mark.spec.resolve(&mark.mesh, shape.len()));
        let mut sharding = match given {
            Some(constraint) => constraint?.closed(),
            None => meshloom::sharding::Sharding::replicated(shape.len()),
        };
        let axis = mesh.0.named_axis(axis)?;
        let shards = sharding.padded_shape(shape);
        if let Some(largest) = (0..shape.len()).rev().max_by_key(|&dim| shards[dim])
            && !sharding.split_axes().any(|used| used.overlaps(axis))
        {
            sharding.dims[largest].push(axis);
        }
        contents.state_mark =
            Some(Mark { mesh: mesh.0.clone(), spec: Spec::describe(&sharding, &mesh.0) });
        Ok(())
    })
}

/// Lays out an optimizer's `state` as that of `parameter` is to be.
#[pyfunction]
pub(super) fn mark_like(py: Python<'_>, state: &PyView, parameter: &PyView) -> PyResult<()> {
    record(py, |session| session.mark_as_state_of(&state.0, &parameter.0))
}

#[pyfunction]
pub(super) fn spec_of(py: Python<'_>, view: &PyView) -> PyResult<Option<String>> {
    record(py, |_| {
        let contents = view.0.storage.lock();
        if !view.0.geometry.is_same(&contents.base.geometry) {
            return Ok(None);
        }
        let data = contents.previous.as_ref().unwrap_or(&contents.base.value);
        let marked = contents.mark.as_ref().map(|mark| mark.spec.clone());
        Ok(data.placement().map(|at| at.spec()).or(marked).map(|spec| spec.to_string()))
    })
}
