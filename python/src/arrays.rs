//! Converts between Python's arrays and tensors.

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use qat::{Batch, Tensor};

use crate::error::{Kind, raise};

/// Copies anything that `onnx_qat._arrays.as_array` takes. An error calls it `name`.
pub fn to_tensor(name: &str, value: &Bound<PyAny>) -> PyResult<Tensor> {
    let describe = value.py().import("onnx_qat._arrays")?.getattr("as_bytes")?;
    let (dtype, shape, bytes): (String, Vec<usize>, PyReadonlyArray1<u8>) =
        describe.call1((name, value))?.extract()?;
    Tensor::from_bytes(&dtype, &shape, bytes.as_slice()?)
        .map_err(|error| raise(Kind::InvalidData, format!("the array '{name}': {error}")))
}

/// Copies a dictionary of arrays.
pub fn to_batch(arrays: &Bound<PyDict>) -> PyResult<Batch> {
    let mut batch = Batch::new();
    for (name, value) in arrays {
        let name = name.str()?.to_string();
        batch.insert(&name, to_tensor(&name, &value)?);
    }
    Ok(batch)
}

/// Copies a tensor into a numpy array.
pub fn to_array<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    PyArray1::from_slice(py, &tensor.to_bytes())
        .call_method1("view", (tensor.dtype(),))?
        .call_method1("reshape", (tensor.shape(),))
}

/// Copies tensors into a dictionary of numpy arrays.
pub fn to_dict<'py>(py: Python<'py>, batch: &Batch) -> PyResult<Bound<'py, PyDict>> {
    let arrays = PyDict::new(py);
    for (name, tensor) in batch.iter() {
        arrays.set_item(name, to_array(py, tensor)?)?;
    }
    Ok(arrays)
}
