//! The backward pass, pipelines, recomputation and captures.

use meshloom::tensor::frontend::Moment;
use pyo3::prelude::*;

use super::ops::{PyOperator, launch_if_due};
use super::state::{launch, record};
use super::tensors::{PyView, unwrap_views, wrap_views};
use crate::backward::Root;
use crate::lower::Kind;

#[pyfunction]
pub(super) fn backward(
    py: Python<'_>,
    outputs: Vec<PyRef<'_, PyView>>,
    cotangents: Vec<PyRef<'_, PyView>>,
    leaves: Vec<PyRef<'_, PyView>>,
) -> PyResult<Option<Vec<Option<PyView>>>> {
    let pairs = unwrap_views(&outputs).into_iter().zip(unwrap_views(&cotangents));
    let roots: Vec<_> = pairs.map(|(output, cotangent)| Root { output, cotangent }).collect();
    let gradients = record(py, |session| session.backward(&roots, &unwrap_views(&leaves)))?;
    Ok(gradients.map(wrap_views))
}

#[pyfunction]
pub(super) fn obstruct(py: Python<'_>, what: &str) -> PyResult<()> {
    record(py, |session| {
        session.obstruct(what);
        Ok(())
    })
}

#[pyfunction]
pub(super) fn obstacle(py: Python<'_>) -> PyResult<Option<String>> {
    record(py, |session| Ok(session.tape.obstacle.clone()))
}

/// Gives whether the engine was running already.
#[pyfunction]
pub(super) fn begin_engine(py: Python<'_>) -> PyResult<bool> {
    record(py, |session| Ok(std::mem::replace(&mut session.is_in_engine, true)))
}

#[pyfunction]
pub(super) fn end_engine(py: Python<'_>, ends_pass: bool) -> PyResult<()> {
    record(py, |session| {
        session.is_in_engine = false;
        if ends_pass {
            session.end_backward();
        }
        Ok(())
    })
}

/// Gives a copy of each of `batch` that is all of its storage.
#[pyfunction]
pub(super) fn begin_pipeline(
    py: Python<'_>,
    batch: Vec<PyRef<'_, PyView>>,
) -> PyResult<Vec<PyView>> {
    if record(py, |session| Ok(session.is_due))? {
        launch(py, |session| session.sync("the next forward pass"))?;
    }
    record(py, |session| {
        let copies = batch.iter().map(|view| session.copy_of(&view.0));
        let copies = copies.collect::<Result<Vec<_>, _>>()?;
        session.begin_pipeline(&copies);
        Ok(copies.into_iter().map(PyView).collect())
    })
}

#[pyfunction]
pub(super) fn end_pipeline(py: Python<'_>) -> PyResult<()> {
    record(py, |session| session.end_pipeline())
}

#[pyclass(name = "Moment", module = "meshloom._core", frozen)]
pub(super) struct PyMoment(Moment);

#[pymethods]
impl PyMoment {
    #[new]
    fn now() -> Self {
        Self(Moment::now())
    }
}

#[pyfunction]
pub(super) fn recompute_since(py: Python<'_>, start: &PyMoment) -> PyResult<()> {
    record(py, |session| session.recompute_since(start.0))
}

#[pyfunction]
pub(super) fn begin_capture(
    py: Python<'_>,
    inputs: Vec<PyRef<'_, PyView>>,
) -> PyResult<Vec<PyView>> {
    let inputs = unwrap_views(&inputs);
    // Nothing can be launched during the capture.
    launch_if_due(py, Kind::Plain, &Vec::from_iter(&inputs))?;
    let stand_ins = record(py, |session| session.begin_capture(&inputs))?;
    Ok(stand_ins.into_iter().map(PyView).collect())
}

#[pyfunction]
pub(super) fn end_capture(py: Python<'_>, outputs: Vec<PyRef<'_, PyView>>) -> PyResult<PyOperator> {
    record(py, |session| session.end_capture(&unwrap_views(&outputs))).map(PyOperator)
}

#[pyfunction]
pub(super) fn abandon_capture(py: Python<'_>) -> PyResult<()> {
    record(py, |session| {
        session.abandon_capture();
        Ok(())
    })
}

#[pyfunction]
pub(super) fn is_pipelined(py: Python<'_>, output: &PyView) -> PyResult<bool> {
    record(py, |_| {
        Ok(output.0.storage.lock().home.as_ref().is_some_and(|home| home.pipelining.is_some()))
    })
}

#[pyfunction]
pub(super) fn begin_update(py: Python<'_>) -> PyResult<()> {
    record(py, |session| {
        session.end_backward();
        Ok(())
    })
}
