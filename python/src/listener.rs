//! The front end of a job that Python has called.

use std::sync::{Arc, Mutex, PoisonError};

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use qat::MetricFunction;
use qat_cli::{Frontend, escaped};

use crate::arrays::to_dict;

/// The first exception that Python code has raised during a job. It cancels the job.
#[derive(Clone, Default)]
pub struct Raised(Arc<Mutex<Option<PyErr>>>);

impl Raised {
    /// Runs Python code, and keeps its exception.
    fn attempt<T>(&self, code: impl FnOnce(Python) -> PyResult<T>) -> Option<T> {
        let keep = |error| _ = self.lock().get_or_insert(error);
        Python::attach(code).map_err(keep).ok()
    }

    /// Returns the exception, if there was one.
    pub fn take(&self) -> Option<PyErr> {
        self.lock().take()
    }

    fn lock(&self) -> std::sync::MutexGuard<'_, Option<PyErr>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Passes what a job shows to an `onnx_qat._display.Display`, and calls the user's metric.
pub struct Listener {
    pub display: Py<PyAny>,
    pub metric: Option<Arc<Py<PyAny>>>,
    pub raised: Raised,
}

impl Listener {
    fn tell(&self, method: &str, arguments: impl for<'py> PyCallArgs<'py>) {
        (self.raised).attempt(|py| self.display.call_method1(py, method, arguments));
    }
}

impl Frontend for Listener {
    fn message(&self, text: &str) {
        self.tell("message", (escaped(text),));
    }

    fn notice(&self, text: &str) {
        self.tell("notice", (escaped(text),));
    }

    fn has_bar(&self) -> bool {
        let ask = |py: Python| self.display.getattr(py, "has_bar")?.is_truthy(py);
        self.raised.attempt(ask).unwrap_or(false)
    }

    fn show_bar(&self, position: u64, length: u64, status: &str) {
        self.tell("show_bar", (position, length, status.to_owned()));
    }

    fn clear_bar(&self) {
        self.tell("clear_bar", ());
    }

    fn is_cancelled(&self) -> bool {
        // Python runs its signal handlers only when it is asked to, and only on the main thread.
        self.raised.attempt(|py| py.check_signals());
        self.raised.lock().is_some()
    }

    fn metric(&self) -> Option<MetricFunction> {
        let function = self.metric.clone()?;
        let raised = self.raised.clone();
        Some(MetricFunction::new(move |outputs, data| {
            raised.attempt(|py| {
                let arguments = (to_dict(py, outputs)?, to_dict(py, data)?);
                function.call1(py, arguments)?.extract(py)
            })
        }))
    }
}
