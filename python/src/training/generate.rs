//! Generates the artifacts.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use qat::ort::{OptimizerSettings, Request};
use qat::{Loss, ModelSource};

use super::state::State;
use crate::error::{Kind, detached, raise};

/// The losses in the order of `LossType`, which counts from 1.
const LOSSES: [Loss; 4] = [Loss::Mse, Loss::CrossEntropy, Loss::BceWithLogits, Loss::L1];

/// A serialized model, or the path of one.
#[derive(FromPyObject)]
enum Model {
    Bytes(PyBackedBytes),
    Path(PathBuf),
}

/// The training and eval graphs of a model, and its parameters.
#[pyclass(frozen)]
pub struct Generated(qat::ort::Generated);

#[pymethods]
impl Generated {
    #[new]
    fn new(
        py: Python,
        model: Model,
        requires_grad: Vec<String>,
        frozen_params: Vec<String>,
        loss: Option<usize>,
        loss_input_names: Vec<String>,
        additional_output_names: Vec<String>,
    ) -> PyResult<Self> {
        let loss_at = |number: usize| {
            let loss = LOSSES.get(number.wrapping_sub(1)).copied();
            loss.ok_or_else(|| raise(Kind::InvalidOption, format!("there is no loss {number}")))
        };
        let request = Request {
            requires_grad,
            frozen_params,
            loss: loss.map(loss_at).transpose()?,
            loss_input_names,
            additional_output_names,
        };
        let source = match &model {
            Model::Bytes(bytes) => ModelSource::Bytes(bytes),
            Model::Path(path) => ModelSource::Path(path),
        };
        detached(py, || qat::ort::Generated::new(source, request)).map(Self)
    }

    fn notices(&self) -> Vec<String> {
        self.0
            .notices
            .iter()
            .map(|text| qat_cli::escaped(text).to_string())
            .collect()
    }

    fn to_bytes(&self, py: Python) -> PyResult<(Vec<u8>, Vec<u8>)> {
        detached(py, || self.0.to_bytes())
    }

    fn state(&self) -> State {
        State(self.0.state())
    }

    fn save(
        &self,
        py: Python,
        folder: PathBuf,
        prefix: &str,
        optimizer: Option<&[u8]>,
        with_nominal: bool,
    ) -> PyResult<()> {
        detached(py, || self.0.save(&folder, prefix, optimizer, with_nominal))
    }
}

/// Returns a serialized optimizer graph.
#[pyfunction]
pub fn optimizer_model(
    py: Python,
    adamw: Option<(f32, f32, f32, f32, bool)>,
    max_norm: Option<f32>,
) -> PyResult<Vec<u8>> {
    detached(py, || OptimizerSettings { adamw, max_norm }.to_bytes())
}
