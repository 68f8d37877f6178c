//! The format of `qat_manifest.json`, which docs/artifacts.md describes.
//!
//! The names and the order of these fields and variants are the bytes of the file, and the file is
//! part of the hash that ties a checkpoint to its artifacts. Each type mirrors one of the passes,
//! whose documentation says what the fields mean. A new field needs a line in
//! [`migrations`](crate::migrations).

use serde::{Deserialize, Serialize};

/// The whole file, after its `format_version`.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredManifest {
    pub(super) source_has_external_data: bool,
    pub(super) revision: u32,
    pub(super) loss: StoredLoss,
    pub(super) heads: Vec<StoredHead>,
    pub(super) optimizer: StoredOptimizer,
    pub(super) data_inputs: Vec<String>,
    pub(super) extra_outputs: Vec<String>,
    pub(super) parameters: Vec<String>,
    pub(super) quantizers: Vec<StoredQuantizer>,
    pub(super) ties: StoredTies,
    pub(super) reduced_range: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) ort_frozen: Option<Vec<String>>,
    pub(super) scope: StoredScope,
    pub(super) class_weights: Vec<f32>,
    pub(super) balances_classes: bool,
    pub(super) notices: Vec<String>,
}

/// The kind of loss that the graphs compute.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum StoredLoss {
    CrossEntropy,
    Mse,
    L1,
    BceWithLogits,
    Distill,
    Own,
    External,
    Ctc,
}

/// An output that the loss reads.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredHead {
    pub(super) output: String,
    pub(super) expected: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) own_loss: Option<StoredLoss>,
    pub(super) class_axis: Option<usize>,
    pub(super) logits_of: Option<String>,
    pub(super) float_output: Option<String>,
    pub(super) profile: Option<StoredProfile>,
    pub(super) class_count: Option<usize>,
    pub(super) predicts_next_token: bool,
    pub(super) term_weights: Option<String>,
}

/// How an output is compared with the float model's.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredProfile {
    pub(super) meaning: StoredMeaning,
    pub(super) axis: Option<usize>,
    pub(super) score_channels: Vec<usize>,
    pub(super) mask: Option<String>,
}

/// What the numbers of an output stand for.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum StoredMeaning {
    Classes,
    Chances,
    Embedding,
    Numbers,
    ClassesOrNumbers,
    Detections,
}

/// The update rule of the optimizer graph.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum StoredOptimizer {
    AdamW,
    Sgd,
}

/// One FakeQuant, and where in the source it came from.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredQuantizer {
    pub(super) tensor: String,
    pub(super) origin: StoredOrigin,
    pub(super) output: String,
    pub(super) spec: StoredSpec,
    pub(super) scale: String,
    pub(super) scale_copies: Vec<String>,
    pub(super) zero_point: String,
    pub(super) zero_point_created: bool,
}

/// What kind of tensor a quantizer reads in the source.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum StoredOrigin {
    Activation,
    FloatWeight,
    IntegerWeight,
}

/// The levels and the granularity of a quantizer.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredSpec {
    pub(super) dtype: StoredDType,
    pub(super) min: f32,
    pub(super) max: f32,
    pub(super) axis: Option<usize>,
    pub(super) block_size: usize,
}

/// An element type.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum StoredDType {
    Float32,
    Float16,
    BFloat16,
    Float64,
    Int2,
    UInt2,
    Int4,
    UInt4,
    Int8,
    UInt8,
    Int16,
    UInt16,
    Int32,
    UInt32,
    Int64,
    UInt64,
    Bool,
    Float8E4M3FN,
    Float8E4M3FNUZ,
    Float8E5M2,
    Float8E5M2FNUZ,
    Other(i32),
}

/// The scales and zero points that follow from others.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredTies {
    pub(super) scale_copies: Vec<(String, String)>,
    pub(super) biases: Vec<StoredBiasTie>,
    pub(super) zero_points: Vec<StoredZeroPoint>,
}

/// A bias whose scale is the product of an input's and a weight's.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredBiasTie {
    pub(super) dequantized: String,
    pub(super) reader: String,
    pub(super) input_scale: String,
    pub(super) weight_scale: String,
    pub(super) factor: f32,
}

/// The zero point of the quantizers that share a learned scale.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredZeroPoint {
    pub(super) scale: String,
    pub(super) copies: Vec<String>,
}

/// The part of the model that the graphs cover.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredScope {
    pub(super) fixed_inputs: Vec<(String, String)>,
    pub(super) ends: Vec<String>,
}
