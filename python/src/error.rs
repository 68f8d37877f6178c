//! Turns errors and panics into the exceptions of `onnx_qat.errors`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::prelude::*;
pub use qat::ErrorKind as Kind;

/// Returns the exception for an error of this kind.
pub fn raise(kind: Kind, message: impl ToString) -> PyErr {
    exception(&format!("{kind:?}"), message.to_string())
}

fn exception(kind: &str, message: String) -> PyErr {
    Python::attach(|py| {
        let errors = py.import("onnx_qat.errors")?;
        Ok(PyErr::from_value(
            errors.call_method1("_of_kind", (kind, message))?,
        ))
    })
    .unwrap_or_else(|error: PyErr| error)
}

/// Does some work while other Python threads may run.
pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> qat::Result<T> + Send) -> PyResult<T> {
    without_panic(py, work)?.map_err(|error| raise(error.kind(), error))
}

/// Does what [`detached`] does, for work that has errors of its own.
pub fn without_panic<T: Send>(py: Python, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    py.detach(|| catch_unwind(AssertUnwindSafe(work)))
        .map_err(|panic| {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            let text = formatted.or(panic.downcast_ref::<&str>().copied());
            let message = format!("this is a fault in qat: {}", text.unwrap_or("a panic"));
            exception("Panic", message)
        })
}
