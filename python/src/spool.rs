//! [`qat::Spool`] for Python.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::to_batch;
use crate::error::{Kind, detached, raise};

/// Writes batches to a folder. It is empty once it has been finished.
#[pyclass]
pub struct Spool(Option<qat::Spool>);

fn finished() -> PyErr {
    raise(Kind::InvalidData, "the data has ended")
}

#[pymethods]
impl Spool {
    #[new]
    fn new(py: Python, model: PathBuf, folder: PathBuf) -> PyResult<Self> {
        detached(py, || qat::Spool::new(model, folder)).map(|spool| Self(Some(spool)))
    }

    fn input_names(&self) -> PyResult<Vec<String>> {
        Ok(self.0.as_ref().ok_or_else(finished)?.input_names())
    }

    /// Adds a batch, and returns the number of all samples so far.
    fn push(&mut self, arrays: &Bound<PyDict>) -> PyResult<usize> {
        let spool = self.0.as_mut().ok_or_else(finished)?;
        let batch = to_batch(arrays)?;
        detached(arrays.py(), || spool.push(&batch))?;
        Ok(spool.samples())
    }

    /// Returns the path of the data, and whether all samples have the same shapes.
    fn finish(&mut self, py: Python) -> PyResult<(PathBuf, bool)> {
        let spool = self.0.take().ok_or_else(finished)?;
        let is_uniform = spool.is_uniform();
        Ok((detached(py, || spool.finish())?, is_uniform))
    }
}
