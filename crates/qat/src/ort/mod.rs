//! ONNX Runtime's training API on its own files, which the Python package presents.
//!
//! Internal to that package: this module has no stable API.

pub(crate) mod convert;
mod files;
mod module;
mod state;

use anyhow::{Result, ensure};
use qat_graph::Tensor;

pub use files::{Generated, OptimizerSettings, Request};
pub use module::{Module, Optimizer};
pub use state::State;

/// Refuses a parameter's stored moments, unless an optimizer that has `needed` ones can take them.
fn ensure_moments_suit(
    name: &str,
    weight: &Tensor,
    stored: &[Tensor],
    needed: usize,
) -> Result<()> {
    let fits =
        |moment: &Tensor| moment.dtype() == weight.dtype() && moment.shape() == weight.shape();
    ensure!(
        stored.iter().all(fits) && stored.len() >= needed,
        "the checkpoint's optimizer state for '{name}' does not suit this optimizer graph"
    );
    Ok(())
}

/// Returns a weight's moments as ONNX Runtime stores them. Its SGD has one that it never reads.
fn stored_moments(weight: &Tensor, moments: Vec<Tensor>) -> Vec<Tensor> {
    if moments.is_empty() {
        vec![Tensor::zeros(weight.dtype(), weight.shape())]
    } else {
        moments
    }
}
