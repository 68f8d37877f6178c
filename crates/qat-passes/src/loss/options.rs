//! The choice of a loss, and of the values that it reads.

use crate::graph_analysis::OutputKind;
use crate::normalize::Scope;

/// What a loss computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LossKind {
    /// The cross-entropy of logits and integer labels.
    #[default]
    CrossEntropy,
    /// The mean squared difference from a target.
    Mse,
    /// The mean absolute difference from a target.
    L1,
    /// The binary cross-entropy of logits and targets from 0 to 1.
    BceWithLogits,
    /// The CTC loss of logits for each frame, and a row of labels for each sample.
    Ctc,
    /// The distance from the float model's outputs, with no labels.
    Distill,
    /// A loss that the model computes itself.
    Own,
    /// A loss that the caller computes. The caller gives the gradients of the outputs.
    External,
}

impl LossKind {
    /// Whether the loss takes labels or targets from the data.
    pub fn reads_labels(self) -> bool {
        !matches!(self, Self::Distill | Self::Own | Self::External)
    }

    /// Whether the loss reads logits, and so looks past a last Softmax or Sigmoid.
    pub(crate) fn reads_logits(self) -> bool {
        matches!(self, Self::CrossEntropy | Self::BceWithLogits | Self::Ctc)
    }

    /// Returns the name of the input with the labels or targets, if the loss reads one value.
    pub fn expected_name(self) -> &'static str {
        if matches!(self, Self::CrossEntropy | Self::Ctc) {
            "labels"
        } else {
            "target"
        }
    }
}

/// The loss to add to a model.
#[derive(Clone, Debug, Default)]
pub struct LossOptions {
    /// What the loss computes.
    pub kind: LossKind,
    /// The label losses of some of the values in `on`, in place of `kind`. It is empty unless the
    /// values differ in their losses.
    pub kinds: Vec<(String, LossKind)>,
    /// The axis that holds the classes, in place of the one that the graph shows.
    pub class_axis: Option<i64>,
    /// The class that stands for no letter in the CTC loss.
    pub ctc_blank: u32,
    /// The values that the loss reads. Without any, it reads the first output.
    pub on: Vec<String>,
    /// How some outputs are imitated, whatever the graph says; `None` for not at all.
    pub distill: Vec<(String, Option<OutputKind>)>,
    /// How much each class counts, as in [`Weighting::classes`](super::Weighting::classes).
    pub class_weights: Vec<f32>,
    /// The inputs that become constants, as in [`Scope::fixed_inputs`].
    pub fixed_inputs: Vec<(String, String)>,
}

impl LossOptions {
    /// Returns the loss for one of the values that are read.
    pub fn kind_for(&self, value: &str) -> LossKind {
        let own = self.kinds.iter().rfind(|(name, _)| name == value);
        own.map_or(self.kind, |(_, kind)| *kind)
    }

    /// Returns the part of a model that this loss needs.
    pub fn scope(&self) -> Scope {
        Scope {
            fixed_inputs: self.fixed_inputs.clone(),
            ends: self.on.clone(),
            is_whole: false,
        }
    }
}

/// The message for class weights beside outputs that differ in their losses.
pub const MIXED_LOSSES: &str = "`class_weights` needs the same loss for all outputs; weight the \
     samples with an array 'sample_weight' instead";

/// The message for class weights beside a loss that has no classes.
pub const NO_CLASSES: &str = "`class_weights` is for the losses cross-entropy and bce-with-logits";
