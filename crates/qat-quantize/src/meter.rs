//! What the caller lends to quantizing, so that it can meet a budget.

use anyhow::Result;
use qat_graph::Model;
use qat_passes::analysis::AnalyzedModel;

/// The means to measure a candidate model as the user will.
pub struct Meter<'a> {
    /// The size of the float model's files.
    pub input_bytes: u64,
    /// Returns the size that a model's files would have.
    pub bytes: &'a dyn Fn(&Model) -> Result<u64>,
    /// Returns how many points of the user's metric a model loses against the float model.
    pub points_lost: &'a dyn Fn(&AnalyzedModel) -> Result<f64>,
    /// Whether to measure the other types that each weight could have, even without a budget.
    pub lists_widths: bool,
}
