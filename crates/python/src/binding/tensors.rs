//! Storages and views.

use std::sync::Arc;

use pyo3::prelude::*;

use super::state::record;
use crate::geometry::Geometry;
use crate::lower::{dtype_name, parse_dtype};
use crate::session::Session;
use crate::storage::{Flow, Storage, View};

#[pyclass(name = "Storage", module = "meshloom._core", frozen)]
pub(super) struct PyStorage(pub(super) Arc<Storage>);

#[pymethods]
impl PyStorage {
    #[getter]
    fn name(&self, py: Python<'_>) -> PyResult<Option<String>> {
        record(py, |_| Ok(self.0.lock().name.as_deref().map(Into::into)))
    }

    #[getter]
    fn is_tracked(&self, py: Python<'_>) -> PyResult<bool> {
        record(py, |_| Ok(self.0.lock().is_tracked))
    }

    #[getter]
    fn writes(&self, py: Python<'_>) -> PyResult<usize> {
        record(py, |_| Ok(self.0.lock().writes))
    }

    fn rename(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        record(py, |session| {
            session.name(&self.0, name);
            Ok(())
        })
    }

    fn untrack(&self, py: Python<'_>) -> PyResult<()> {
        record(py, |_| {
            Session::untrack(&self.0);
            Ok(())
        })
    }
}

#[pyclass(name = "View", module = "meshloom._core", frozen)]
pub(super) struct PyView(pub(super) View);

#[pymethods]
impl PyView {
    #[new]
    fn new(
        storage: &PyStorage,
        shape: Vec<usize>,
        strides: Vec<usize>,
        offset: usize,
        dtype: &str,
        flow: usize,
    ) -> PyResult<Self> {
        let flows = [Flow::Stopped, Flow::Leaf, Flow::Inner, Flow::AsTracked];
        let flow =
            *flows.get(flow).ok_or_else(|| super::Error::new_err("there is no such flow"))?;
        let geometry = Geometry { shape, strides, offset };
        Ok(Self(View { storage: storage.0.clone(), geometry, dtype: parse_dtype(dtype)?, flow }))
    }

    #[getter]
    fn storage(&self) -> PyStorage {
        PyStorage(self.0.storage.clone())
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.0.geometry.shape.clone()
    }

    #[getter]
    fn strides(&self) -> Vec<usize> {
        self.0.geometry.strides.clone()
    }

    #[getter]
    fn offset(&self) -> usize {
        self.0.geometry.offset
    }

    #[getter]
    fn span(&self) -> usize {
        self.0.geometry.span()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        dtype_name(self.0.dtype)
    }
}

pub(super) fn unwrap_views(views: &[PyRef<'_, PyView>]) -> Vec<View> {
    views.iter().map(|view| view.0.clone()).collect()
}

pub(super) fn wrap_views(views: Vec<Option<View>>) -> Vec<Option<PyView>> {
    views.into_iter().map(|view| view.map(PyView)).collect()
}

#[pyfunction]
pub(super) fn copy(py: Python<'_>, view: &PyView) -> PyResult<PyView> {
    super::ops::launch_if_due(py, crate::lower::Kind::Plain, &[&view.0])?;
    record(py, |session| session.copy_of(&view.0)).map(PyView)
}

#[pyfunction]
pub(super) fn write(py: Python<'_>, target: &PyView, source: &PyView) -> PyResult<()> {
    super::ops::launch_if_due(py, crate::lower::Kind::Plain, &[&source.0])?;
    record(py, |session| session.write(&target.0, &source.0))
}
