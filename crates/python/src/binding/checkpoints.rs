//! Sharded checkpoints.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use meshloom::Tensor;
use meshloom::checkpoint::{Checkpoint, Checkpoints, Notes};
use pyo3::prelude::*;

use super::state::{launch, record};
use super::tensors::PyView;
use crate::lower::{Output, parse_dtype};

#[pyclass(name = "Checkpoints", module = "meshloom._core", frozen)]
pub(super) struct PyCheckpoints(Arc<Mutex<Checkpoints>>);

fn lock(checkpoints: &Mutex<Checkpoints>) -> MutexGuard<'_, Checkpoints> {
    checkpoints.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pymethods]
impl PyCheckpoints {
    #[new]
    fn new(folder: PathBuf, keep_last: Option<usize>) -> Self {
        let mut checkpoints = Checkpoints::new(folder).only_finite();
        if let Some(count) = keep_last {
            checkpoints = checkpoints.keep_last(count);
        }
        Self(Arc::new(Mutex::new(checkpoints)))
    }

    fn save(
        &self,
        py: Python<'_>,
        step: u64,
        views: BTreeMap<String, PyRef<'_, PyView>>,
        notes: Notes,
    ) -> PyResult<()> {
        let views: Vec<_> = views.into_iter().map(|(path, view)| (path, view.0.clone())).collect();
        let checkpoints = self.0.clone();
        launch(py, move |session| {
            let mut copies = BTreeMap::new();
            for (path, view) in views {
                copies.insert(path, session.copy_of(&view)?.storage);
            }
            session.sync("saving a checkpoint")?;
            let values = copies.into_iter().map(|(path, storage)| (path, storage.value()));
            Ok(lock(&checkpoints).save(step, &BTreeMap::from_iter(values), notes)?)
        })
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let checkpoints = self.0.clone();
        launch(py, move |_| Ok(lock(&checkpoints).wait()?))
    }

    fn latest(&self, py: Python<'_>) -> PyResult<Option<PyCheckpoint>> {
        let checkpoints = self.0.clone();
        launch(py, move |_| Ok(lock(&checkpoints).latest()?.map(PyCheckpoint)))
    }
}

#[pyclass(name = "Checkpoint", module = "meshloom._core", frozen)]
pub(super) struct PyCheckpoint(Checkpoint);

#[pymethods]
impl PyCheckpoint {
    #[getter]
    fn step(&self) -> u64 {
        self.0.step()
    }

    #[getter]
    fn notes(&self) -> Notes {
        self.0.notes().clone()
    }

    /// Takes each tensor's shape and element type. Each device later reads only its own parts.
    fn load(
        &self,
        py: Python<'_>,
        types: BTreeMap<String, (Vec<usize>, String)>,
    ) -> PyResult<BTreeMap<String, PyView>> {
        record(py, |session| {
            let mut template = BTreeMap::new();
            for (path, (shape, dtype)) in types {
                template.insert(path, Tensor::full(parse_dtype(&dtype)?, shape, 0));
            }
            let mut views = BTreeMap::new();
            for (path, value) in self.0.load(&template)? {
                let Output { base, geometry, .. } = value.into();
                views.insert(path, PyView(session.store(base, geometry)));
            }
            Ok(views)
        })
    }
}
