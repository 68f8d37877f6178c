//! The native module of the Python package `onnx_qat`. It only translates: the work is done by the
//! `qat` crate, and the options are those of the commands.

mod arrays;
mod call;
mod error;
mod keywords;
mod listener;
mod spool;
mod training;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: qat_cli::Allocator = qat_cli::Allocator;

/// Runs the command `qat`, and returns its exit code.
#[pyfunction]
fn main(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| qat_cli::main(arguments))
}

/// Runs the command `qat-gen`, and returns its exit code.
#[pyfunction]
fn generate_main(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| qat_cli::generate_main(arguments))
}

/// Names the library of the installed onnxruntime.
#[pyfunction]
fn suggest_onnxruntime(path: PathBuf) {
    qat::Engine::OnnxRuntime.suggest_library(path);
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{generate_main, main, suggest_onnxruntime};
    #[pymodule_export]
    use crate::training::{
        generate::{Generated, optimizer_model},
        module::{Module, Optimizer, linear_rate},
        state::State,
    };
    #[pymodule_export]
    use crate::{
        call::Call,
        keywords::{describe_options, reworded},
        spool::Spool,
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
