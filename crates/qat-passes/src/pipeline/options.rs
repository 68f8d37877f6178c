//! The options of generating training artifacts.

use std::collections::HashSet;

use crate::analysis::AnalyzedModel;
use crate::loss::LossOptions;
use crate::optimizer::OptimizerOptions;

/// What trains, against which loss, and with which optimizer.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The loss, and the values that it reads.
    pub loss: LossOptions,
    /// The optimizer and its settings.
    pub optimizer: OptimizerOptions,
    /// Whether the quantizers' scales train.
    pub learn_scales: bool,
    /// Whether the quantizers' zero points train. This needs `learn_scales`.
    pub learn_zero_points: bool,
    /// The float model. Master weights start from its weights, and distillation imitates it.
    pub float_model: Option<AnalyzedModel>,
    /// Whether the model is known to come from the float model, so that a weight that matches none
    /// there is no cause for a notice.
    pub is_from_float_model: bool,
    /// The names of scales that stay fixed, even with `learn_scales`.
    pub fixed_scales: HashSet<String>,
    /// The share of distillation in each term of a label loss, from 0 to 1.
    pub distill_weight: f32,
    /// Patterns for the names of tensors that train.
    pub train: Vec<String>,
    /// Patterns for the names of tensors that do not train.
    pub freeze: Vec<String>,
    /// Values that the training and eval graphs also return.
    pub extra_outputs: Vec<String>,
    /// Whether training normalizes by each batch's statistics, and returns the running ones as
    /// `<name>_next`.
    pub trains_batch_norm: bool,
    /// Whether the zeros of pruned weights train like other elements.
    pub train_zeros: bool,
    /// Whether the last quantizer too passes no gradient to a clamped value, as in ONNX Runtime's
    /// training.
    pub blocks_all_clamped_gradients: bool,
}
