//! The functions and classes of `meshloom._core`. `_core.pyi` has their types and says what they do.

mod checkpoints;
mod errors;
mod gradients;
mod host;
mod ops;
mod runtime;
mod sharding;
mod state;
mod tensors;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

pyo3::create_exception!(meshloom, Error, PyRuntimeError, "The base of Meshloom's exceptions.");
pyo3::create_exception!(meshloom, NotLowered, Error, "A lowering does not cover these arguments.");

impl From<crate::error::Error> for PyErr {
    fn from(error: crate::error::Error) -> Self {
        Error::new_err(error.0)
    }
}

#[pymodule]
mod _core {
    #[pymodule_export]
    use super::checkpoints::{PyCheckpoint, PyCheckpoints};
    #[pymodule_export]
    use super::errors::ErrorCatcher;
    #[pymodule_export]
    use super::gradients::{
        PyMoment, abandon_capture, backward, begin_capture, begin_engine, begin_pipeline,
        begin_update, end_capture, end_engine, end_pipeline, is_pipelined, obstacle, obstruct,
        recompute_since,
    };
    #[pymodule_export]
    use super::host::{download, local_shards, upload};
    #[pymodule_export]
    use super::ops::{Pullback, PyOperator, begin_op};
    #[pymodule_export]
    use super::runtime::{
        PyPlan, configure, devices, disable_spmd, is_spmd, metrics, plan, processes, sync, use_spmd,
    };
    #[pymodule_export]
    use super::sharding::{PyHome, PyMesh, mark, mark_like, mark_state, set_home, spec_of};
    #[pymodule_export]
    use super::state::{finish, is_started};
    #[pymodule_export]
    use super::tensors::{PyStorage, PyView, copy, write};
    #[pymodule_export]
    use super::{Error, NotLowered};
}
