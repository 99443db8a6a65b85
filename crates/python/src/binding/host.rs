//! Data on its way from the host and to it.
#![allow(unsafe_code, reason = "PyTorch offers a tensor's memory only by its address")]

use meshloom::Tensor;
use meshloom::ir::{Literal, Type};
use meshloom::runtime::{DataSource, Region, copy_overlap};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use super::state::{launch, record};
use super::tensors::{PyStorage, PyView};
use crate::geometry::Geometry;
use crate::lower::{Output, dtype_name, parse_dtype};

/// The elements of a contiguous tensor of PyTorch's on the CPU.
struct HostData {
    address: usize,
    ty: Type,
    _owner: Py<PyAny>,
}

impl DataSource for HostData {
    fn read(&self, region: &Region, out: &mut [u8]) -> meshloom::runtime::Result<()> {
        // SAFETY: `upload`'s caller passes the address of so many bytes, which the owner keeps alive
        // and nothing writes. A region is never empty, so neither are they.
        let bytes =
            unsafe { std::slice::from_raw_parts(self.address as *const u8, self.ty.bytes()) };
        let whole: Vec<_> = self.ty.shape.iter().map(|&size| 0..size).collect();
        copy_overlap((bytes, &whole), (out, region), region, self.ty.dtype.bytes());
        Ok(())
    }
}

/// Nothing is copied until a program says which device needs which part.
#[pyfunction]
pub(super) fn upload(
    py: Python<'_>,
    owner: Py<PyAny>,
    address: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
    dtype: &str,
) -> PyResult<PyView> {
    let ty = Type::new(parse_dtype(dtype)?, &shape[..]);
    let order = Geometry { shape, strides, offset: 0 }.order();
    record(py, |session| {
        let value = Tensor::deferred(ty.clone(), HostData { address, ty, _owner: owner });
        value.check()?;
        let Output { base, geometry, .. } = Output::in_order(value, &order);
        Ok(PyView(session.store(base, geometry)))
    })
}

/// Elements in row-major order.
#[derive(IntoPyObject)]
pub(super) struct Data<'py>(Bound<'py, PyByteArray>, Vec<usize>, &'static str);

impl<'py> Data<'py> {
    fn new(py: Python<'py>, data: &Literal) -> Self {
        Self(
            PyByteArray::new(py, data.bytes()),
            data.ty().shape.clone(),
            dtype_name(data.ty().dtype),
        )
    }
}

/// Gives the storage's value, and the order of its dimensions in PyTorch's memory.
#[pyfunction]
pub(super) fn download<'py>(
    py: Python<'py>,
    storage: &PyStorage,
    cause: String,
) -> PyResult<(Data<'py>, Vec<usize>)> {
    let storage = storage.0.clone();
    let (data, order) = launch(py, move |session| {
        let data = session.read(&storage, &cause)?;
        Ok((data, storage.lock().base.geometry.order()))
    })?;
    Ok((Data::new(py, &data), order))
}

#[pyfunction]
pub(super) fn local_shards<'py>(py: Python<'py>, view: &PyView) -> PyResult<Vec<Data<'py>>> {
    let view = view.0.clone();
    let shards = launch(py, move |session| {
        let whole = session.copy_of(&view)?;
        Ok(session.computed(&whole.storage, "`local_shards`")?.local_shards()?)
    })?;
    Ok(shards.iter().map(|shard| Data::new(py, &shard.data)).collect())
}
