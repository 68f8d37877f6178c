//! The module and the optimizer.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use qat::{Device, DeviceOptions};

use super::state::State;
use crate::arrays::{to_array, to_tensor};
use crate::error::detached;

/// Runs a training and an eval graph. Calls from several threads take turns.
#[pyclass(frozen)]
pub struct Module {
    inner: Mutex<qat::ort::Module>,
    #[pyo3(get)]
    input_names: Vec<String>,
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pymethods]
impl Module {
    #[new]
    fn new(
        py: Python,
        training: PathBuf,
        state: &State,
        eval: Option<PathBuf>,
        device: &str,
        threads: Option<usize>,
    ) -> PyResult<Self> {
        detached(py, || {
            let mut options = DeviceOptions::default();
            options.kind = device.parse()?;
            options.threads = threads;
            let device = Device::new(&options)?;
            let module = qat::ort::Module::new(&training, &state.0, eval.as_deref(), &device)?;
            Ok(Self {
                input_names: module.input_names().into(),
                inner: module.into(),
            })
        })
    }

    fn output_names(&self, py: Python, is_training: bool) -> Vec<String> {
        py.detach(|| lock(&self.inner).output_names(is_training))
    }

    fn step<'py>(
        &self,
        py: Python<'py>,
        arrays: Vec<Bound<PyAny>>,
        is_training: bool,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let convert = |(index, array)| {
            to_tensor(
                self.input_names.get(index).map_or("", String::as_str),
                array,
            )
        };
        let inputs = arrays
            .iter()
            .enumerate()
            .map(convert)
            .collect::<PyResult<_>>()?;
        let outputs = detached(py, || lock(&self.inner).step(inputs, is_training))?;
        outputs.iter().map(|tensor| to_array(py, tensor)).collect()
    }

    fn lazy_reset_grad(&self, py: Python) {
        py.detach(|| lock(&self.inner).lazy_reset_grad());
    }

    fn parameters_size(&self, py: Python, trainable_only: bool) -> usize {
        py.detach(|| lock(&self.inner).parameters_size(trainable_only))
    }

    fn contiguous_parameters<'py>(
        &self,
        py: Python<'py>,
        trainable_only: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        to_array(
            py,
            &detached(py, || {
                lock(&self.inner).contiguous_parameters(trainable_only)
            })?,
        )
    }

    fn copy_buffer_to_parameters(
        &self,
        buffer: &Bound<PyAny>,
        trainable_only: bool,
    ) -> PyResult<()> {
        let tensor = to_tensor("buffer", buffer)?;
        detached(buffer.py(), || {
            lock(&self.inner).copy_buffer_to_parameters(&tensor, trainable_only)
        })
    }

    fn export(&self, py: Python, path: PathBuf, outputs: Vec<String>) -> PyResult<()> {
        detached(py, || lock(&self.inner).export(&path, &outputs))
    }
}

/// Updates the parameters of a module's state.
#[pyclass(frozen)]
pub struct Optimizer {
    inner: Mutex<qat::ort::Optimizer>,
    module: Py<Module>,
}

#[pymethods]
impl Optimizer {
    #[new]
    fn new(py: Python, path: PathBuf, module: Py<Module>) -> PyResult<Self> {
        let optimizer = detached(py, || {
            qat::ort::Optimizer::new(&path, &mut lock(&module.get().inner))
        })?;
        Ok(Self {
            inner: optimizer.into(),
            module,
        })
    }

    fn step(&self, py: Python, learning_rate: f32) -> PyResult<()> {
        detached(py, || {
            lock(&self.inner).step(&mut lock(&self.module.get().inner), learning_rate)
        })
    }
}

/// Returns the rate of a linear schedule with warm-up, after so many updates.
#[pyfunction]
pub fn linear_rate(peak: f32, warmup_steps: u64, total_steps: u64, completed: u64) -> f32 {
    let schedule = qat::Scheduler::new(qat::Schedule::Linear, peak, total_steps);
    schedule.with_warmup(warmup_steps).rate_at(completed)
}
