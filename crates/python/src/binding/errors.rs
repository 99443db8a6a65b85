//! Keeps an exception in the backward pass from aborting the process.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;

/// A function that gives a constant, and can be called while an exception is set.
///
/// When a hook raises, PyTorch unwinds with the exception still set, and a destructor on the way asks
/// the device's guard for its type. A Python function would fail then, which in a destructor is fatal.
/// This takes the exception away instead, and keeps it until the engine has returned.
#[pyclass(module = "meshloom._core", frozen)]
pub(super) struct ErrorCatcher {
    result: Py<PyAny>,
    caught: Mutex<Option<PyErr>>,
}

#[pymethods]
impl ErrorCatcher {
    #[new]
    fn new(result: Py<PyAny>) -> Self {
        Self { result, caught: Mutex::new(None) }
    }

    fn __call__(&self, py: Python<'_>) -> Py<PyAny> {
        if let Some(error) = PyErr::take(py) {
            *self.caught.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
        }
        self.result.clone_ref(py)
    }

    fn raise_caught(&self) -> PyResult<()> {
        self.caught.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }
}
