//! What the caller lends to quantizing, so that it can meet a budget.

use anyhow::Result;
use qat_graph::Model;
use qat_passes::analysis::AnalyzedModel;

/// What a float model's files tell beyond its graph.
#[derive(Clone, Copy, Default)]
pub struct Input {
    /// Their size.
    pub bytes: u64,
    /// Whether they are a folder for onnxruntime-genai, which runs weights in blocks beside float
    /// activations.
    pub is_for_genai: bool,
    /// Whether they are an encoder and its decoders, which the model joins.
    pub is_encoder_decoder: bool,
}

/// The means to measure a candidate model as the user will.
pub struct Meter<'a> {
    /// The float model's files.
    pub input: Input,
    /// Returns the size that a model's files would have.
    pub bytes: &'a dyn Fn(&Model) -> Result<u64>,
    /// Returns how many points of the user's metric a model loses against the float model.
    pub points_lost: &'a dyn Fn(&AnalyzedModel) -> Result<f64>,
    /// Whether to measure the other types that each weight could have, even without a budget.
    pub lists_widths: bool,
}
