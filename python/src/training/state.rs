//! The parameters, gradients and properties of a checkpoint.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::{to_array, to_batch, to_tensor};
use crate::error::detached;

/// The value of a property.
#[derive(FromPyObject, IntoPyObject)]
enum Property {
    Int(i64),
    Float(f32),
    Text(String),
}

/// A handle on a checkpoint's state.
#[pyclass(frozen)]
pub struct State(pub qat::ort::State);

#[pymethods]
impl State {
    #[new]
    fn new(trainable: &Bound<PyDict>, frozen: &Bound<PyDict>) -> PyResult<Self> {
        let listed = |arrays| {
            let batch = to_batch(arrays)?;
            PyResult::Ok(Vec::from_iter(
                batch
                    .iter()
                    .map(|(name, tensor)| (name.into(), tensor.clone())),
            ))
        };
        Ok(Self(qat::ort::State::of_parameters(
            listed(trainable)?,
            listed(frozen)?,
        )))
    }

    #[staticmethod]
    fn load(py: Python, path: PathBuf) -> PyResult<Self> {
        detached(py, || qat::ort::State::load(&path)).map(Self)
    }

    fn save(
        &self,
        py: Python,
        path: PathBuf,
        with_optimizer: bool,
        is_nominal: bool,
    ) -> PyResult<()> {
        detached(py, || self.0.save(&path, with_optimizer, is_nominal))
    }

    fn parameters(&self, py: Python) -> Vec<(String, bool)> {
        py.detach(|| self.0.parameters())
    }

    /// Returns a copy of a parameter's values, or of its gradient.
    fn get<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        is_gradient: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let read = if is_gradient {
            qat::ort::State::gradient
        } else {
            qat::ort::State::parameter
        };
        to_array(py, &detached(py, || read(&self.0, name))?)
    }

    /// Replaces what `get` returns.
    fn set(&self, name: &str, is_gradient: bool, array: &Bound<PyAny>) -> PyResult<()> {
        let write = if is_gradient {
            qat::ort::State::set_gradient
        } else {
            qat::ort::State::set_parameter
        };
        let tensor = to_tensor(name, array)?;
        detached(array.py(), || write(&self.0, name, &tensor))
    }

    fn step(&self, py: Python) -> u64 {
        py.detach(|| self.0.shared().step())
    }

    fn properties(&self, py: Python) -> Vec<(String, Property)> {
        py.detach(|| {
            let state = self.0.shared();
            let with_value = |name: String| match state.property(&name)? {
                qat::Property::Int(value) => Some((name, Property::Int(value))),
                qat::Property::Float(value) => Some((name, Property::Float(value as f32))),
                qat::Property::Text(value) => Some((name, Property::Text(value))),
                _ => None,
            };
            state
                .property_names()
                .into_iter()
                .filter_map(with_value)
                .collect()
        })
    }

    fn set_property(&self, py: Python, name: &str, value: Property) {
        let value: qat::Property = match value {
            Property::Int(value) => value.into(),
            Property::Float(value) => value.into(),
            Property::Text(value) => value.into(),
        };
        py.detach(|| self.0.shared().set_property(name, value));
    }
}
