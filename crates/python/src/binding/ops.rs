//! Recording ops.

use meshloom::ir::Source;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyString};

use super::NotLowered;
use super::state::{launch, record};
use super::tensors::{PyView, wrap_views};
use crate::lower::{Argument, Call, Kind, Operator, parse_dtype};
use crate::storage::View;

#[pyfunction]
pub(super) fn begin_op(py: Python<'_>, file: &str, line: u32) -> PyResult<()> {
    record(py, |session| {
        session.begin_op(Source::new(file, line));
        Ok(())
    })
}

/// Launches the previous step, if an op on `views` starts the next.
pub(super) fn launch_if_due(py: Python<'_>, kind: Kind, views: &[&View]) -> PyResult<()> {
    if record(py, |session| Ok(session.must_launch_before(kind, views)))? {
        launch(py, |session| session.sync("the next forward pass"))?;
        // The launch has made the session forget this op.
        record(py, |session| Ok(session.must_launch_before(kind, views)))?;
    }
    Ok(())
}

#[pyclass(name = "Operator", module = "meshloom._core", frozen)]
pub(super) struct PyOperator(pub(super) Operator);

#[pymethods]
impl PyOperator {
    #[staticmethod]
    fn find(name: &str, argument_names: Vec<String>) -> Option<Self> {
        Operator::of_aten(name, argument_names).map(Self)
    }

    #[getter]
    fn is_layer(&self) -> bool {
        self.0.kind == Kind::Layer
    }

    fn record(
        &self,
        py: Python<'_>,
        arguments: Vec<Bound<'_, PyAny>>,
        default_dtype: &str,
        seed: u64,
    ) -> PyResult<(Vec<PyView>, Pullback)> {
        let arguments = arguments.iter().map(argument).collect::<PyResult<Vec<_>>>()?;
        let default_dtype = parse_dtype(default_dtype)?;
        let mut views = Vec::new();
        for argument in &arguments {
            argument.collect_tensors(&mut views);
        }
        launch_if_due(py, self.0.kind, &views)?;
        let lowered = record(py, |session| {
            let call = session.prepare(&self.0, &arguments, default_dtype, seed)?;
            Ok(match call.lower() {
                Ok(outputs) => Ok((session.store_results(self.0.kind, &views, outputs)?, call)),
                Err(error) => Err(error),
            })
        })?;
        let (results, call) = lowered.map_err(|error| NotLowered::new_err(error.0))?;
        Ok((results.into_iter().map(PyView).collect(), Pullback(call)))
    }
}

#[pyclass(module = "meshloom._core", frozen)]
pub(super) struct Pullback(Call);

#[pymethods]
impl Pullback {
    fn __call__(
        &self,
        py: Python<'_>,
        cotangents: Vec<Option<PyRef<'_, PyView>>>,
        wanted: Vec<bool>,
    ) -> PyResult<Vec<Option<PyView>>> {
        let cotangents: Vec<_> =
            cotangents.iter().map(|view| view.as_ref().map(|view| view.0.clone())).collect();
        record(py, |session| session.pull_back(&self.0, &cotangents, &wanted)).map(wrap_views)
    }
}

fn argument(object: &Bound<'_, PyAny>) -> PyResult<Argument<View>> {
    Ok(if object.is_none() {
        Argument::None
    } else if let Ok(view) = object.cast::<PyView>() {
        Argument::Tensor(view.get().0.clone())
    } else if let Ok(flag) = object.cast::<PyBool>() {
        Argument::Bool(flag.is_true())
    } else if object.is_instance_of::<PyInt>()
        && let Ok(number) = object.extract()
    {
        Argument::Int(number)
    } else if let Ok(number) = object.cast::<PyFloat>() {
        Argument::Float(number.value())
    } else if object.is_instance_of::<PyString>() {
        Argument::Text(object.extract()?)
    } else if let Ok(list) = object.cast::<PyList>() {
        Argument::List(list.iter().map(|item| argument(&item)).collect::<PyResult<_>>()?)
    } else {
        return Err(NotLowered::new_err(format!("no lowering takes the argument {object}")));
    })
}
